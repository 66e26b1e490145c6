/* Warpgroup matrix products on tiles laid out as in pipeline.cuh.
 *
 * A product has 64 rows. With w = the warp in its warpgroup, g = lane / 4 and c = lane % 4,
 * register i of an accumulator is row 16w + g + 8 * (i / 2 % 2), column 8 * (i / 4) + 2c + i % 2.
 * Packed in pairs, registers 8s to 8s + 7 are the left operand of step s of a following product. */
#pragma once

#include "pipeline.cuh"

/* The low word of a matrix descriptor: the address, and the distance between panels. The high word
 * is always the same: the 128-byte swizzle and 1024 bytes between groups of eight rows. */
template <int ROWS> DEVICE_FN uint32_t tile_descriptor(const void *tile) {
    return shared_address(tile) % (1 << 18) / 16 + (ROWS * PANEL_ROW_BYTES / 16 << 16);
}

/* Descriptor offsets of a step of 16 along a tile's columns, and along its rows. */
template <int ROWS> DEVICE_FN uint32_t column_step(int step) {
    return (step % 4 * 32 + step / 4 * ROWS * PANEL_ROW_BYTES) / 16;
}

DEVICE_FN uint32_t row_step(int step) { return step * PANEL_ROW_BYTES; }

// clang-format off
#define ACC_8(d, i) "+f"((d)[i]), "+f"((d)[(i) + 1]), "+f"((d)[(i) + 2]), "+f"((d)[(i) + 3]), \
                    "+f"((d)[(i) + 4]), "+f"((d)[(i) + 5]), "+f"((d)[(i) + 6]), "+f"((d)[(i) + 7])
#define ACC_32(d, i) ACC_8(d, i), ACC_8(d, (i) + 8), ACC_8(d, (i) + 16), ACC_8(d, (i) + 24)
#define ACC_N64(d) ACC_32(d, 0)
#define ACC_N128(d) ACC_32(d, 0), ACC_32(d, 32)
#define NAMES_N64 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
                  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_N128 NAMES_N64 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, " \
                   "%45, %46, %47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, " \
                   "%60, %61, %62, %63"

/* The trailing arguments are the numbers of the input operands, which follow the accumulator's. */
#define WGMMA_SHARED(type, n, A, B, ADD, TURN) \
    asm volatile("{ .reg .pred add; .reg .b64 a, b; setp.ne.b32 add, %" #ADD ", 0;" \
                 "mov.b64 a, {%" #A ", 0x40000040}; mov.b64 b, {%" #B ", 0x40000040};" \
                 "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type \
                 " {" NAMES_N##n "}, a, b, add, 1, 1, %" #TURN ", %" #TURN "; }" \
                 : ACC_N##n(d) : "r"(a), "r"(b), "r"((int)add), "n"(TURNED))
#define WGMMA_REGISTERS(type, n, A0, A1, A2, A3, B, ADD, TURN) \
    asm volatile("{ .reg .pred add; .reg .b64 b; setp.ne.b32 add, %" #ADD ", 0;" \
                 "mov.b64 b, {%" #B ", 0x40000040};" \
                 "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type \
                 " {" NAMES_N##n "}, {%" #A0 ", %" #A1 ", %" #A2 ", %" #A3 "}, b, add, 1, 1, %" #TURN "; }" \
                 : ACC_N##n(d) \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b), "r"((int)add), "n"(TURNED))

/* d[64][N] (+)= a[64][16] . b[16][N]. An operand in shared memory is summed along its tile's
 * columns, or along its rows when TURNED. */
template <tfan_dtype T, int N, int TURNED>
DEVICE_FN void wgmma_shared(float *d, uint32_t a, uint32_t b, bool add) {
    static_assert(N == 64 || N == 128, "no register list for this width");
    if constexpr (N == 64 && T == TFAN_BF16) WGMMA_SHARED("bf16", 64, 32, 33, 34, 35);
    if constexpr (N == 64 && T == TFAN_F16) WGMMA_SHARED("f16", 64, 32, 33, 34, 35);
    if constexpr (N == 128 && T == TFAN_BF16) WGMMA_SHARED("bf16", 128, 64, 65, 66, 67);
    if constexpr (N == 128 && T == TFAN_F16) WGMMA_SHARED("f16", 128, 64, 65, 66, 67);
}

template <tfan_dtype T, int N, int TURNED>
DEVICE_FN void wgmma_registers(float *d, const uint32_t *a, uint32_t b, bool add) {
    static_assert(N == 64 || N == 128, "no register list for this width");
    if constexpr (N == 64 && T == TFAN_BF16) WGMMA_REGISTERS("bf16", 64, 32, 33, 34, 35, 36, 37, 38);
    if constexpr (N == 64 && T == TFAN_F16) WGMMA_REGISTERS("f16", 64, 32, 33, 34, 35, 36, 37, 38);
    if constexpr (N == 128 && T == TFAN_BF16) WGMMA_REGISTERS("bf16", 128, 64, 65, 66, 67, 68, 69, 70);
    if constexpr (N == 128 && T == TFAN_F16) WGMMA_REGISTERS("f16", 128, 64, 65, 66, 67, 68, 69, 70);
}
// clang-format on

/* Goes before products whose registers ordinary code has touched. */
DEVICE_FN void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

DEVICE_FN void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

/* Waits for all but the newest PENDING committed groups. */
template <int PENDING> DEVICE_FN void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

/* Keeps the compiler from moving uses of these registers across a neighbouring fence or wait. */
template <int COUNT> DEVICE_FN void pin(float (&registers)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) asm volatile("" : "+f"(registers[i])::"memory");
}

template <int COUNT> DEVICE_FN void pin(uint32_t (&registers)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) asm volatile("" : "+r"(registers[i])::"memory");
}

/* d[64][N] = a[64][DIM] . transpose(b[N][DIM]), where a is 64 rows of a tile of A_ROWS. */
template <tfan_dtype T, int N, int DIM, int A_ROWS>
DEVICE_FN void start_row_products(float *d, const void *a, const void *b) {
    const uint32_t left = tile_descriptor<A_ROWS>(a), right = tile_descriptor<N>(b);
#pragma unroll
    for (int step = 0; step < DIM / 16; step++)
        wgmma_shared<T, N, 0>(d, left + column_step<A_ROWS>(step), right + column_step<N>(step),
                              step > 0);
}

/* d[64][DIM] += weights[64][ROWS] . b[ROWS][DIM], with the weights packed in registers. */
template <tfan_dtype T, int ROWS, int DIM>
DEVICE_FN void start_weighted_sum(float *d, const uint32_t *weights, const void *b) {
    const uint32_t right = tile_descriptor<ROWS>(b);
#pragma unroll
    for (int step = 0; step < ROWS / 16; step++)
        wgmma_registers<T, DIM, 1>(d, weights + 4 * step, right + row_step(step), true);
}

/* d[64][64] = transpose(a[ROWS][64]) . b[ROWS][64], for one panel of each. */
template <tfan_dtype T, int ROWS>
DEVICE_FN void start_column_products(float *d, const void *a, const void *b) {
    const uint32_t left = tile_descriptor<ROWS>(a), right = tile_descriptor<ROWS>(b);
#pragma unroll
    for (int step = 0; step < ROWS / 16; step++)
        wgmma_shared<T, 64, 1>(d, left + row_step(step), right + row_step(step), step > 0);
}
