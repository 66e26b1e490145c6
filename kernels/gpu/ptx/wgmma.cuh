/* sm_90's warpgroup matrix products (wgmma); sm90/descriptors.cuh has the layouts.
 *
 * An operand in shared memory is given by the low word of its descriptor. The high word is always
 * the same: the 128-byte swizzle and 1024 bytes between groups of eight rows. */
#pragma once

#include "gpu/vendor.h"

// clang-format off
#define ACC_8(use, d, i) use((d)[i]), use((d)[(i) + 1]), use((d)[(i) + 2]), use((d)[(i) + 3]), \
                         use((d)[(i) + 4]), use((d)[(i) + 5]), use((d)[(i) + 6]), use((d)[(i) + 7])
#define ACC_32(use, d, i) ACC_8(use, d, i), ACC_8(use, d, (i) + 8), ACC_8(use, d, (i) + 16), ACC_8(use, d, (i) + 24)
#define ACC_N64(use, d) ACC_32(use, d, 0)
#define ACC_N128(use, d) ACC_32(use, d, 0), ACC_32(use, d, 32)
#define ACC_N256(use, d) ACC_N128(use, d), ACC_32(use, d, 64), ACC_32(use, d, 96)
#define NAMES_N64 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
                  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_N128 NAMES_N64 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, " \
                   "%45, %46, %47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, " \
                   "%60, %61, %62, %63"
#define NAMES_N256 NAMES_N128 \
                   ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75" \
                   ", %76, %77, %78, %79, %80, %81, %82, %83, %84, %85, %86, %87" \
                   ", %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98, %99" \
                   ", %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
                   ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123" \
                   ", %124, %125, %126, %127"

/* `form` is the instruction's depth and types, and `flags` are those for transposing. The trailing
 * arguments are the numbers of the input operands, which follow the accumulator's. */
#define WGMMA_SS_AS(use, form, flags, n, A, B, ADD) \
    asm volatile("{ .reg .pred add; .reg .b64 a, b; setp.ne.b32 add, %" #ADD ", 0;" \
                 "mov.b64 a, {%" #A ", 0x40000040}; mov.b64 b, {%" #B ", 0x40000040};" \
                 "wgmma.mma_async.sync.aligned.m64n" #n form \
                 " {" NAMES_N##n "}, a, b, add, 1, 1" flags "; }" \
                 : ACC_N##n(use, d) : "r"(a), "r"(b), "r"((int)add), "n"(A_TRANSPOSED), "n"(TRANSPOSED))
/* An accumulator that is overwritten must not count as read: the compiler would carry whatever it
 * last held round the loop, and ptxas would run out of registers. */
#define WGMMA_SS(...) do { if (add) WGMMA_SS_AS("+f", __VA_ARGS__); \
                               if (!add) WGMMA_SS_AS("=f", __VA_ARGS__); } while (0)
#define WGMMA_RS(form, flags, n, A0, A1, A2, A3, B, ADD) \
    asm volatile("{ .reg .pred add; .reg .b64 b; setp.ne.b32 add, %" #ADD ", 0;" \
                 "mov.b64 b, {%" #B ", 0x40000040};" \
                 "wgmma.mma_async.sync.aligned.m64n" #n form \
                 " {" NAMES_N##n "}, {%" #A0 ", %" #A1 ", %" #A2 ", %" #A3 "}, b, add, 1, 1" flags "; }" \
                 : ACC_N##n("+f", d) \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b), "r"((int)add), "n"(TRANSPOSED))
#define BF16_FORM "k16.f32.bf16.bf16"
#define F16_FORM "k16.f32.f16.f16"
#define E4M3_FORM "k32.f32.e4m3.e4m3"
#define E5M2_FORM "k32.f32.e5m2.e4m3"

/* d[64][N] (+)= a[64][16] . b[16][N]. An operand in shared memory is summed along its tile's
 * columns, or along its rows when TRANSPOSED. */
template <tfan_dtype T, int N, int TRANSPOSED, int A_TRANSPOSED = TRANSPOSED>
DEVICE_FN void wgmma_ss(float *d, uint32_t a, uint32_t b, bool add) {
    static_assert(N == 64 || N == 128 || N == 256, "no register list for this width");
    if constexpr (N == 64 && T == TFAN_BF16) WGMMA_SS(BF16_FORM, ", %35, %36", 64, 32, 33, 34);
    if constexpr (N == 64 && T == TFAN_F16) WGMMA_SS(F16_FORM, ", %35, %36", 64, 32, 33, 34);
    if constexpr (N == 128 && T == TFAN_BF16) WGMMA_SS(BF16_FORM, ", %67, %68", 128, 64, 65, 66);
    if constexpr (N == 128 && T == TFAN_F16) WGMMA_SS(F16_FORM, ", %67, %68", 128, 64, 65, 66);
    if constexpr (N == 256 && T == TFAN_BF16) WGMMA_SS(BF16_FORM, ", %131, %132", 256, 128, 129, 130);
    if constexpr (N == 256 && T == TFAN_F16) WGMMA_SS(F16_FORM, ", %131, %132", 256, 128, 129, 130);
}

template <tfan_dtype T, int N, int TRANSPOSED>
DEVICE_FN void wgmma_rs(float *d, const uint32_t *a, uint32_t b, bool add) {
    static_assert(N == 64 || N == 128, "no register list for this width");
    if constexpr (N == 64 && T == TFAN_BF16) WGMMA_RS(BF16_FORM, ", %38", 64, 32, 33, 34, 35, 36, 37);
    if constexpr (N == 64 && T == TFAN_F16) WGMMA_RS(F16_FORM, ", %38", 64, 32, 33, 34, 35, 36, 37);
    if constexpr (N == 128 && T == TFAN_BF16) WGMMA_RS(BF16_FORM, ", %70", 128, 64, 65, 66, 67, 68, 69);
    if constexpr (N == 128 && T == TFAN_F16) WGMMA_RS(F16_FORM, ", %70", 128, 64, 65, 66, 67, 68, 69);
}

/* The same for E4M3, 32 deep, where `a` may be E5M2. It cannot transpose an operand. */
template <int N, bool A_IS_E5M2 = false>
DEVICE_FN void wgmma_ss_e4m3(float *d, uint32_t a, uint32_t b, bool add) {
    static_assert(N == 128 || (N == 64 && !A_IS_E5M2), "no register list for this width");
    constexpr int TRANSPOSED = 0, A_TRANSPOSED = 0;
    if constexpr (N == 64) WGMMA_SS(E4M3_FORM, "", 64, 32, 33, 34);
    if constexpr (N == 128 && !A_IS_E5M2) WGMMA_SS(E4M3_FORM, "", 128, 64, 65, 66);
    if constexpr (N == 128 && A_IS_E5M2) WGMMA_SS(E5M2_FORM, "", 128, 64, 65, 66);
}

template <int N, bool A_IS_E5M2 = false>
DEVICE_FN void wgmma_rs_e4m3(float *d, const uint32_t *a, uint32_t b, bool add) {
    static_assert(N == 128 || (N == 64 && !A_IS_E5M2), "no register list for this width");
    constexpr int TRANSPOSED = 0;
    if constexpr (N == 64) WGMMA_RS(E4M3_FORM, "", 64, 32, 33, 34, 35, 36, 37);
    if constexpr (N == 128 && !A_IS_E5M2) WGMMA_RS(E4M3_FORM, "", 128, 64, 65, 66, 67, 68, 69);
    if constexpr (N == 128 && A_IS_E5M2) WGMMA_RS(E5M2_FORM, "", 128, 64, 65, 66, 67, 68, 69);
}
// clang-format on

/* Goes before products whose registers ordinary code has touched. */
DEVICE_FN void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

DEVICE_FN void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

/* Waits for all but the newest PENDING committed groups. */
template <int PENDING> DEVICE_FN void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}
