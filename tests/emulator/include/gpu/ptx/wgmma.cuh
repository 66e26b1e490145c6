/* Stands in for kernels/gpu/ptx/wgmma.cuh, which says what these do. */
#pragma once

#include "gpu/vendor.h"

template <tfan_dtype T, int N, int TRANSPOSED, int A_TRANSPOSED = TRANSPOSED>
DEVICE_FN void wgmma_ss(float *d, uint32_t a, uint32_t b, bool add) {
    emulator::wgmma({T, N, a, b, false, A_TRANSPOSED != 0, TRANSPOSED != 0, add}, d, nullptr);
}

template <tfan_dtype T, int N, int TRANSPOSED>
DEVICE_FN void wgmma_rs(float *d, const uint32_t *a, uint32_t b, bool add) {
    emulator::wgmma({T, N, 0, b, true, false, TRANSPOSED != 0, add}, d, a);
}

template <int N, bool A_IS_E5M2 = false>
DEVICE_FN void wgmma_ss_e4m3(float *d, uint32_t a, uint32_t b, bool add) {
    emulator::wgmma({.width = N, .a = a, .b = b, .add = add, .e4m3 = true, .a_is_e5m2 = A_IS_E5M2},
                    d, nullptr);
}

template <int N, bool A_IS_E5M2 = false>
DEVICE_FN void wgmma_rs_e4m3(float *d, const uint32_t *a, uint32_t b, bool add) {
    emulator::wgmma({.width = N,
                     .b = b,
                     .a_in_registers = true,
                     .add = add,
                     .e4m3 = true,
                     .a_is_e5m2 = A_IS_E5M2},
                    d, a);
}

DEVICE_FN void wgmma_fence() { emulator::wgmma_fence(); }
DEVICE_FN void wgmma_commit() { emulator::wgmma_commit(); }
template <int PENDING> DEVICE_FN void wgmma_wait() { emulator::wgmma_wait(PENDING); }
