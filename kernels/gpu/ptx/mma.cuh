/* A warp's matrix instructions, from sm_80 on: ldmatrix, stmatrix, movmatrix and mma.sync. */
#pragma once

#include "gpu/vendor.h"

/* Four 8 x 8 matrices of 16-bit elements. Lane l holds row l / 4, columns 2 * (l % 4) and the next.
 * In memory, lane l names the address of row l % 8 of matrix l / 8. */
template <bool TRANSPOSED> DEVICE_FN void ldmatrix(uint32_t *pairs, uint32_t row) {
    if constexpr (TRANSPOSED)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                     : "r"(row)
                     : "memory");
    if constexpr (!TRANSPOSED)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                     : "r"(row)
                     : "memory");
}

/* From sm_90 on. */
template <bool TRANSPOSED = false> DEVICE_FN void stmatrix(uint32_t row, const uint32_t *pairs) {
#define STMATRIX(flags)                                                                            \
    asm volatile("stmatrix.sync.aligned.m8n8.x4" flags                                             \
                 ".shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),                                 \
                 "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])                        \
                 : "memory")
    if constexpr (TRANSPOSED) STMATRIX(".trans");
    if constexpr (!TRANSPOSED) STMATRIX("");
}

DEVICE_FN uint32_t movmatrix(uint32_t pair) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
}

#define MMA_SYNC(types)                                                                            \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." types                                             \
        ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                     \
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                           \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

/* d[16][8] += a[16][16] . transpose(b[8][16]), in such matrices; a's go down its columns. */
template <tfan_dtype T> DEVICE_FN void mma_sync(float *d, const uint32_t *a, const uint32_t *b) {
    if constexpr (T == TFAN_BF16) MMA_SYNC("bf16.bf16");
    if constexpr (T == TFAN_F16) MMA_SYNC("f16.f16");
}
