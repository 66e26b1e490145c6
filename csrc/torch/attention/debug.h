// What TURBOFAN_DEBUG adds to an attention call, at the price of a wait for the device.
#pragma once

#include "call.h"

namespace turbofan {

inline bool is_debugging() {
    const char *variable = std::getenv("TURBOFAN_DEBUG");
    return variable != nullptr && *variable != '\0' && std::string_view(variable) != "0";
}

// Refuses the offsets and lengths that a GPU would clamp, as the CPU does. q and k are shards, of
// which `ranks` make up the sequences.
inline void check_sequences_on_host(const Operands &x, int64_t ranks = 1, bool zigzag = false) {
    std::vector<Tensor> copies;
    const auto on_host = [&](const OptionalTensor &t) {
        return t ? copies.emplace_back(t->cpu().contiguous()).const_data_ptr<int32_t>() : nullptr;
    };
    const int64_t row_dim = x.is_varlen() ? 0 : 1;
    const tfan_usp_params p{.whole = {.batch = x.sequences().expect_int(),
                                      .seq_q = x.q.size(row_dim) * ranks,
                                      .seq_k = x.keys().size(row_dim) * ranks,
                                      .queries = {on_host(x.offsets_q), on_host(x.lengths_q)},
                                      .keys = {on_host(x.offsets_k), on_host(x.lengths_k)}},
                            .ulysses_size = 1,
                            .ring_size = static_cast<int>(ranks),
                            .zigzag = zigzag};
    const tfan_device host{.kind = TFAN_CPU};
    raise_unless_ok(tfan_usp_check(&p, &host));
}

} // namespace turbofan
