/* Adds to kernels/gpu/ptx/convert.cuh the one instruction that has no plain form. */
#pragma once

#include_next "gpu/ptx/convert.cuh"

#define HAS_MATRIX_LOADS 1

DEVICE_FN void load_matrix_columns(uint32_t *pairs, const void *row) {
    emulator::load_matrices(pairs, emulator::shared_address(row), true);
}
