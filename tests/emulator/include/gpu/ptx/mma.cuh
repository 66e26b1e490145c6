/* Stands in for kernels/gpu/ptx/mma.cuh, which says what these do. */
#pragma once

#include "gpu/vendor.h"

template <bool TRANSPOSED> DEVICE_FN void ldmatrix(uint32_t *pairs, uint32_t row) {
    emulator::ldmatrix(pairs, row, TRANSPOSED);
}

template <bool TRANSPOSED = false> DEVICE_FN void stmatrix(uint32_t row, const uint32_t *pairs) {
    emulator::stmatrix(row, pairs, TRANSPOSED);
}

DEVICE_FN uint32_t movmatrix(uint32_t pair) { return emulator::movmatrix(pair); }

template <tfan_dtype T> DEVICE_FN void mma_sync(float *d, const uint32_t *a, const uint32_t *b) {
    emulator::mma_sync(T, d, a, b);
}
