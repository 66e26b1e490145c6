/* Stands in for kernels/gpu/ptx/mma.cuh, which says what these do. */
#pragma once

#include "gpu/vendor.h"

DEVICE_FN void copy_chunk_async(uint32_t to, const void *from, int bytes) {
    emulator::copy_chunk(to, from, bytes);
}

DEVICE_FN void wait_for_copied_chunks() { emulator::wait_for_chunks(); }

template <bool TRANSPOSED> DEVICE_FN void load_matrices(uint32_t *pairs, uint32_t row) {
    emulator::load_matrices(pairs, row, TRANSPOSED);
}

template <tfan_dtype T> DEVICE_FN void mma_sync(float *d, const uint32_t *a, const uint32_t *b) {
    emulator::mma_sync(T, d, a, b);
}

enum { ATOMIC_FLOATS = 4 };

DEVICE_FN void add_atomically(float *to, const float *values) {
    float4 *at = (float4 *)to;
    *at = {at->x + values[0], at->y + values[1], at->z + values[2], at->w + values[3]};
}

DEVICE_FN unsigned fresh_thread_index() { return threadIdx.x; }
