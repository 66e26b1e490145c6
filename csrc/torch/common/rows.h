// Tensors of any rank and strides as tfan_rows over their last dimension.
#pragma once

#include "glue.h"

namespace turbofan {

// How a set of tensors of one shape is walked: leading dimensions that are contiguous with each
// other in all of them are merged into at most three coordinates.
class RowLayout {
  public:
    tfan_row_shape shape{};

    // Replaces by a copy each operand that cannot be described as it is. Absent ones are skipped;
    // the first is present.
    explicit RowLayout(std::initializer_list<Tensor *> operands) {
        for (Tensor *t : operands)
            if (t->defined() && t->stride(-1) != 1 && t->size(-1) > 1) *t = with_dense_rows(*t);
        if (merge_dimensions(operands)) return;
        for (Tensor *t : operands)
            if (t->defined()) *t = t->contiguous();
        merge_dimensions(operands);
    }

    [[nodiscard]] tfan_rows rows(const Tensor &t) const {
        if (!t.defined()) return {};
        tfan_rows result{data_of(t), dtype_of(t), {}};
        for (int i = 0; i < coordinates_; i++) result.stride[i] = t.stride(innermost_dim_[i]);
        return result;
    }

  private:
    int coordinates_ = 0;
    std::array<int64_t, 3> innermost_dim_{};

    // Leading dimensions that were expanded stay so.
    static Tensor with_dense_rows(const Tensor &t) {
        Tensor distinct = t;
        for (int64_t dim = 0; dim + 1 < t.dim(); dim++)
            if (t.stride(dim) == 0 && t.size(dim) > 1) distinct = distinct.narrow(dim, 0, 1);
        return distinct.contiguous().expand(t.sizes());
    }

    bool merge_dimensions(std::initializer_list<Tensor *> operands) {
        const at::IntArrayRef sizes = (*operands.begin())->sizes();
        shape = {c10::multiply_integers(sizes.slice(0, sizes.size() - 1)), sizes.back(), {}};
        coordinates_ = 0;
        if (shape.rows == 0 || shape.cols == 0) return true;

        std::array<int64_t, 3> extent{};
        for (auto dim = static_cast<int64_t>(sizes.size()) - 2; dim >= 0; dim--) {
            if (sizes[dim] == 1) continue;
            const int last = coordinates_ - 1;
            const auto continues = [&](const Tensor *t) {
                return !t->defined() ||
                       t->stride(dim) == t->stride(innermost_dim_[last]) * extent[last];
            };
            if (last >= 0 && std::all_of(operands.begin(), operands.end(), continues)) {
                extent[last] *= sizes[dim];
            } else if (coordinates_ == 3 || (last >= 0 && shape.rows > INT32_MAX)) {
                return false;
            } else {
                innermost_dim_[coordinates_] = dim;
                extent[coordinates_++] = sizes[dim];
            }
        }
        for (int i = 0; i + 1 < coordinates_; i++) shape.fold[i] = extent[i];
        return true;
    }
};

// `t` is dense, or absent.
inline tfan_vector vector_of(const Tensor &t) {
    return t.defined() ? tfan_vector{data_of(t), dtype_of(t)} : tfan_vector{};
}

inline void check_has_rows(const char *name, const Tensor &t) {
    TORCH_CHECK_VALUE(t.dim() > 0, name, " has no dimensions; it must have at least one");
}

// The same device, dtype and shape.
inline void check_like(const char *name, const Tensor &t, const char *x_name, const Tensor &x) {
    check_same_dtype(name, t, x_name, x);
    check_shape(name, t, x.sym_sizes(), "like the input");
}

} // namespace turbofan
