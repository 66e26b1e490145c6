// Checks of an operator's arguments. They also run on fake tensors with symbolic sizes. Where one
// takes `first`, the tensor must also be on that one's device.
#pragma once

#include <ATen/core/Tensor.h>

#include "turbofan.h"

namespace turbofan {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;

// A condition on sizes that depend on data is taken as true, and asserted when the graph runs.
inline bool holds(const c10::SymBool &condition) {
    return condition.expect_true(__FILE__, __LINE__);
}

inline void check_on_device(const char *name, const Tensor &t, const char *first_name,
                            const Tensor &first) {
    TORCH_CHECK_TYPE(t.defined(), name, " is None; it must be a tensor");
    TORCH_CHECK_VALUE(t.device() == first.device(), name, " is on ", t.device(), "; it must be on ",
                      first.device(), ", like ", first_name);
}

inline std::string dtype_name(at::ScalarType type) {
    return "torch." + std::string(c10::getDtypeNames(type).first);
}

inline void check_floating(const char *name, const Tensor &t, const char *first_name,
                           const Tensor &first) {
    check_on_device(name, t, first_name, first);
    const at::ScalarType type = t.scalar_type();
    TORCH_CHECK_TYPE(type == at::kFloat || type == at::kBFloat16 || type == at::kHalf, name, " is ",
                     dtype_name(type), "; it must be float32, bfloat16 or float16");
}

inline void check_dtype(const char *name, const Tensor &t, at::ScalarType type,
                        const char *first_name, const Tensor &first, const char *advice = "") {
    check_on_device(name, t, first_name, first);
    TORCH_CHECK_TYPE(t.scalar_type() == type, name, " is ", dtype_name(t.scalar_type()),
                     "; it must be ", dtype_name(type), advice);
}

inline void check_same_dtype(const char *name, const Tensor &t, const char *like,
                             const Tensor &other) {
    check_on_device(name, t, like, other);
    TORCH_CHECK_TYPE(t.scalar_type() == other.scalar_type(), name, " is ",
                     dtype_name(t.scalar_type()), "; it must be ", dtype_name(other.scalar_type()),
                     ", like ", like);
}

inline void check_dimensions(const char *name, const Tensor &t, int64_t rank,
                             const char *dimensions) {
    TORCH_CHECK_VALUE(t.dim() == rank, name, " has shape ", t.sym_sizes(), "; it must have ", rank,
                      " dimensions: ", dimensions);
}

inline void check_shape(const char *name, const Tensor &t, c10::SymIntArrayRef shape,
                        const char *reason) {
    bool same = t.dim() == static_cast<int64_t>(shape.size());
    for (int64_t i = 0; same && i < t.dim(); i++) same = holds(t.sym_size(i).sym_eq(shape[i]));
    TORCH_CHECK_VALUE(same, name, " has shape ", t.sym_sizes(), "; it must have ", shape, ", ",
                      reason);
}

inline void raise_unless_ok(const tfan_status &status) {
    const char *why = status.why;
    TORCH_CHECK_VALUE(status.code != TFAN_INVALID, why);
    TORCH_CHECK_TYPE(status.code != TFAN_INVALID_DTYPE, why);
    TORCH_CHECK_NOT_IMPLEMENTED(status.code != TFAN_UNSUPPORTED, why);
    TORCH_CHECK(status.code == TFAN_OK, why);
}

} // namespace turbofan
