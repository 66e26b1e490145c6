/* The NVIDIA instructions, from sm_80 on, that attention uses, one to a function.
 *
 * A `uint32_t` address is one in shared memory. */
#pragma once

#include "gpu/vendor.h"

/* Starts a copy of 16 aligned bytes, of which only the first `bytes` are read; the rest are 0. */
DEVICE_FN void copy_chunk_async(uint32_t to, const void *from, int bytes) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes)
                 : "memory");
}

DEVICE_FN void wait_for_copied_chunks() { asm volatile("cp.async.wait_all;" ::: "memory"); }

/* Four 8 x 8 matrices of 16-bit elements. Lane l holds row l / 4, columns 2 * (l % 4) and the next.
 * In memory, lane l names the address of row l % 8 of matrix l / 8. */
template <bool TRANSPOSED> DEVICE_FN void load_matrices(uint32_t *pairs, uint32_t row) {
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

/* Adds ATOMIC_FLOATS neighbouring floats in global memory, which are aligned to their size. */
#if __CUDA_ARCH__ >= 900
enum { ATOMIC_FLOATS = 4 };
DEVICE_FN void add_atomically(float *to, const float *values) {
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(values[0]),
                 "f"(values[1]), "f"(values[2]), "f"(values[3])
                 : "memory");
}
#else
enum { ATOMIC_FLOATS = 1 };
DEVICE_FN void add_atomically(float *to, const float *values) {
    asm volatile("red.global.add.f32 [%0], %1;" ::"l"(to), "f"(*values) : "memory");
}
#endif

/* What is computed from this is not hoisted out of loops, where it would hold on to registers. */
DEVICE_FN unsigned fresh_thread_index() {
    unsigned thread;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
    return thread;
}
