/* Prefix sums. They stop at a limit of at most 2^30, so nothing overflows. */
#pragma once

#include "reduce.cuh"

struct scanned {
    uint32_t before, total;
};

DEVICE_FN scanned scan_warp(uint32_t value, uint32_t limit) {
    scanned sums = {0, value};
    UNROLL for (int mask = 1; mask < LANES; mask *= 2) {
        const uint32_t other = shuffle_xor(sums.total, mask);
        if (lane_index() & mask) sums.before = min(sums.before + other, limit);
        sums.total = min(sums.total + other, limit);
    }
    return sums;
}

template <int THREADS> DEVICE_FN scanned scan_block(uint32_t value, uint32_t limit) {
    __shared__ uint32_t by_warp[THREADS / LANES];
    const scanned in_warp = scan_warp(value, limit);
    __syncthreads();
    if (lane_index() == 0) by_warp[warp_index()] = in_warp.total;
    __syncthreads();
    scanned sums = {in_warp.before, 0};
    UNROLL for (int warp = 0; warp < THREADS / LANES; warp++) {
        if (warp == warp_index()) sums.before = min(sums.before + sums.total, limit);
        sums.total = min(sums.total + by_warp[warp], limit);
    }
    return sums;
}
