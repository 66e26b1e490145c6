// From lists of tensors to the C API's lists. Nothing is kept between calls, so tensors may move.
#pragma once

#include <cstring>
#include <map>

#include <ATen/ops/empty_strided.h>

#include "common/mutation.h"

namespace turbofan::optim {

// The entries for one device, and the copies that they point to.
template <typename Entry> struct List {
    c10::Device device;
    std::vector<Entry> entries{};
    int64_t chunks = 0;
    std::vector<Tensor> held{};
    std::vector<std::pair<Tensor, Tensor>> deliveries{};
    std::map<std::string_view, std::pair<Tensor, Tensor>> conversions{};

    // t, with its elements dense and in the order of `like`'s if those are.
    tfan_vector read(const Tensor &t, const Tensor &like) {
        const bool is_permuted = !like.is_contiguous() && like.is_non_overlapping_and_dense();
        if (is_permuted ? t.strides() == like.strides() : t.is_contiguous())
            return {data_of(t), dtype_of(t)};
        held.push_back(is_permuted
                           ? at::empty_strided(like.sizes(), like.strides(), t.options()).copy_(t)
                           : t.contiguous());
        return {data_of(held.back()), dtype_of(t)};
    }

    // The same for a tensor that is also written. finish() brings a copy back.
    tfan_vector update(const char *name, const Tensor &t, const Tensor &like) {
        claim_for_writing(name, t);
        const tfan_vector dense = read(t, like);
        if (dense.data != data_of(t)) deliveries.emplace_back(t, held.back());
        return dense;
    }

    // One number, as fp32 on this device.
    const float *number(const char *name, const OptionalTensor &t) {
        if (!t) return nullptr;
        TORCH_CHECK_VALUE(t->numel() == 1, name, " has shape ", t->sizes(),
                          "; it must have one element");
        if (t->device() == device && t->scalar_type() == at::kFloat)
            return static_cast<float *>(data_of(*t));
        // Neighbouring entries mostly have the same ones.
        auto &[source, copy] = conversions[name];
        if (!source.is_same(*t)) {
            source = *t;
            copy = held.emplace_back(t->to(device, at::kFloat));
        }
        return static_cast<float *>(data_of(copy));
    }

    // Gives the next entry its chunks.
    int64_t take_chunks(int64_t elements) {
        return std::exchange(chunks,
                             chunks + (elements + TFAN_CHUNK_ELEMENTS - 1) / TFAN_CHUNK_ELEMENTS);
    }

    // torch keeps the pinned memory until the copy has run, and for good if a graph captures that.
    tfan_list send() {
        const auto count = static_cast<int64_t>(entries.size());
        if (device.is_cpu()) return {count, entries.data(), entries.data()};
        const Tensor pinned = at::empty({count * static_cast<int64_t>(sizeof(Entry))},
                                        at::TensorOptions(at::kByte).pinned_memory(true));
        std::memcpy(data_of(pinned), entries.data(), pinned.nbytes());
        held.push_back(pinned.to(device, at::kByte, /*non_blocking=*/true));
        return {count, entries.data(), data_of(held.back())};
    }

    void finish() const {
        for (const auto &[target, written] : deliveries) deliver(target, written);
    }
};

template <typename Entry> List<Entry> &list_for(std::vector<List<Entry>> &lists, const Tensor &t) {
    for (List<Entry> &list : lists)
        if (list.device == t.device()) return list;
    return lists.emplace_back(List<Entry>{t.device()});
}

} // namespace turbofan::optim
