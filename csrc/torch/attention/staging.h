// Gives fused kernels [batch, seq, heads, dim] tensors that they can address.
#pragma once

#include "common/glue.h"

namespace turbofan {

inline tfan_attn_tensor view_of(const Tensor &t) {
    if (!t.defined()) return {};
    const auto stride = [&](int dim) { return t.size(dim) > 1 ? t.stride(dim) : 8; };
    return {data_of(t), stride(0), stride(1), stride(2)};
}

// Hands out each tensor itself, or where its strides, alignment or head dim rule that out, a dense
// stand-in that lives as long as this object does.
class Staging {
  public:
    explicit Staging(const tfan_device &device) : device_(device) {}

    [[nodiscard]] int64_t padded_dim(const Tensor &t) const {
        return tfan_attn_padded_dim(t.size(3), &device_);
    }

    Tensor input(const Tensor &t) {
        if (is_addressable(t)) return t;
        const Tensor &copy = inputs_.emplace_back(padded_like(t));
        copy.narrow(3, 0, t.size(3)).copy_(t);
        copy.slice(3, t.size(3)).zero_();
        return copy;
    }

    Tensor result(const Tensor &t) {
        if (!t.defined() || is_addressable(t)) return t;
        return results_.emplace_back(t, padded_like(t)).second;
    }

    void deliver_results() const {
        for (const auto &[target, stand_in] : results_)
            target.copy_(stand_in.narrow(3, 0, target.size(3)));
    }

  private:
    const tfan_device &device_;
    std::vector<Tensor> inputs_;
    std::vector<std::pair<Tensor, Tensor>> results_;

    [[nodiscard]] Tensor padded_like(const Tensor &t) const {
        return at::empty({t.size(0), t.size(1), t.size(2), padded_dim(t)}, t.options());
    }

    [[nodiscard]] bool is_addressable(const Tensor &t) const {
        const tfan_attn_tensor view = view_of(t);
        return padded_dim(t) == t.size(3) && (t.stride(3) == 1 || t.size(3) == 1) &&
               tfan_attn_layout_ok(&view, &device_);
    }
};

} // namespace turbofan
