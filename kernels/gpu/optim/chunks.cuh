#pragma once

#include "gpu/common/reduce.cuh"
#include "kernels.h"

/* Each lane probes an entry, so two rounds search a thousand tensors. */
DEVICE_FN chunk find_chunk(const chunked_list &list, uint32_t number) {
    uint32_t index = 0;
    for (uint32_t span = list.count; span > 1;) {
        span = (span + LANES - 1) / LANES;
        const uint32_t probe = min(index + lane_index() * span, (uint32_t)list.count - 1);
        const bool has_begun = entry_at(&list, probe)->first_chunk <= number;
        index = warp_reduction<MAX>(has_begun ? probe : index);
    }
    return chunk_of(&list, (int)index, (int)number);
}

/* This block's part of a chunk, whose count may be 0 or less. */
DEVICE_FN chunk find_part(const adamw_args &a) {
    chunk c = find_chunk(a.list, blockIdx.x / a.parts);
    const int share = TFAN_CHUNK_ELEMENTS / a.parts, skipped = (int)(blockIdx.x % a.parts) * share;
    c.first += skipped, c.count = min(c.count - skipped, share);
    return c;
}
