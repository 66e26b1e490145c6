// Whether two strided tensors share memory.
#pragma once

#include "glue.h"

namespace turbofan {

inline bool is_same_view(const Tensor &a, const Tensor &b) {
    return data_of(a) == data_of(b) && a.scalar_type() == b.scalar_type() &&
           a.sizes() == b.sizes() && a.strides() == b.strides();
}

// Any multiple of `stride` bytes from `least` to `most`.
struct Steps {
    int64_t stride, least, most;
};

// Whether one choice from each of `steps`, which come in falling order of stride, adds up to `gap`.
inline bool can_bridge(c10::ArrayRef<Steps> steps, int64_t gap) {
    if (steps.empty()) return gap == 0;
    int64_t least = 0, most = 0;
    for (const Steps &later : steps.slice(1)) {
        least += later.least * later.stride;
        most += later.most * later.stride;
    }
    const Steps &first = steps.front();
    const int64_t last = std::min(first.most, (gap - least) / first.stride);
    for (int64_t count = std::max(first.least, (gap - most) / first.stride); count <= last; count++)
        if (can_bridge(steps.slice(1), gap - count * first.stride)) return true;
    return false;
}

// Whether the two share a byte. Unlike at::get_overlap_status, this also decides for strided views,
// such as column slices of one projection.
inline bool overlaps(const Tensor &a, const Tensor &b) {
    if (a.numel() == 0 || b.numel() == 0) return false;
    const auto gap = static_cast<int64_t>(reinterpret_cast<intptr_t>(data_of(b)) -
                                          reinterpret_cast<intptr_t>(data_of(a)));
    if (std::abs(gap) >= static_cast<int64_t>((gap > 0 ? a : b).storage().nbytes())) return false;

    // A byte's offset in a, less a byte's offset in b, has to equal the gap.
    c10::SmallVector<Steps, 8> steps{{1, 1 - b.element_size(), a.element_size() - 1}};
    for (const bool is_a : {true, false}) {
        const Tensor &t = is_a ? a : b;
        for (int64_t dim = 0; dim < t.dim(); dim++) {
            const int64_t stride = t.stride(dim) * t.element_size(), reach = t.size(dim) - 1;
            if (stride == 0 || reach == 0) continue;
            auto *at = std::find_if(steps.begin(), steps.end(),
                                    [&](const Steps &s) { return s.stride <= stride; });
            if (at->stride != stride) at = steps.insert(at, {stride, 0, 0});
            (is_a ? at->most : at->least) += is_a ? reach : -reach;
        }
    }
    return can_bridge(steps, gap);
}

} // namespace turbofan
