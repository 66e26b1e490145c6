/* The sm_90 instructions that attention uses, one to a function. With the headers that
 * it includes this is all of its PTX, so replacing them runs the kernels on a CPU.
 *
 * A `uint32_t` address is one in shared memory. */
#pragma once

#include "gpu/attention/sm90/kernels.h"
#include "gpu/ptx/mbarrier.cuh"
#include "gpu/ptx/mma.cuh"

/* ---- Warps and their roles ---- */

/* For code that runs rarely. What is computed from this is not hoisted out of loops, where it would
 * hold on to scarce registers. */
DEVICE_FN int fresh_lane_index() {
    int lane;
    asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
    return lane & (LANES - 1);
}

/* True in one lane of the warp, always the same. */
DEVICE_FN bool elected_lane() {
    uint32_t elected;
    asm volatile("{ .reg .pred p; elect.sync _|p, ~0; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
    return elected;
}

template <int REGISTERS> DEVICE_FN void give_up_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS> DEVICE_FN void claim_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

/* Barriers 1 to 15, between `threads` of the block's threads. */
DEVICE_FN void named_barrier_wait(int id, int threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

DEVICE_FN void named_barrier_arrive(int id, int threads) {
    asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

/* One lane arrives for its warp. compute-sanitizer's racecheck does not see that this orders the
 * other lanes' accesses too, so it needs a build in which they all arrive. */
#ifdef TFAN_EVERY_LANE_ARRIVES
enum { WARP_ARRIVALS = LANES };
#else
enum { WARP_ARRIVALS = 1 };
#endif

/* Predicated, since after a branch the compiler may take the warp for divergent and move its loop
 * state out of uniform registers. */
DEVICE_FN void warp_arrive(mbarrier *barrier) {
    if (WARP_ARRIVALS > 1) return mbarrier_arrive(barrier);
    asm volatile(
        "{ .reg .pred p; elect.sync _|p, ~0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(
            shared_address(barrier))
        : "memory");
}

/* ---- The copy engine (TMA) ---- */

/* L2 policies, as `createpolicy` encodes them. */
static constexpr uint64_t EVICT_NORMAL = 0x1000000000000000, EVICT_FIRST = 0x12F0000000000000;

/* Orders this thread's ordinary shared-memory accesses before later wgmma and TMA accesses. */
DEVICE_FN void async_proxy_fence() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE_FN void prefetch_tile_map(const tile_map *map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

/* Starts a copy of the map's box, which `done` counts in bytes. */
DEVICE_FN void load_box(uint32_t to, const tile_map *map, int column, int row, int head, int batch,
                        mbarrier *done, uint64_t policy) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 ".L2::cache_hint [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(to),
                 "l"(map), "r"(column), "r"(row), "r"(head), "r"(batch), "r"(shared_address(done)),
                 "l"(policy)
                 : "memory");
}

DEVICE_FN void prefetch_box(const tile_map *map, int column, int row, int head, int batch) {
    asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(map),
                 "r"(column), "r"(row), "r"(head), "r"(batch)
                 : "memory");
}

DEVICE_FN void load_bytes(void *to, const void *from, int bytes, mbarrier *done) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1], %2, [%3];" ::"r"(shared_address(to)),
                 "l"(from), "r"(bytes), "r"(shared_address(done))
                 : "memory");
}

/* Starts an atomic addition of floats from shared to global memory. */
DEVICE_FN void add_floats_async(float *to, const void *from, int count) {
    asm volatile(
        "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(to),
        "r"(shared_address(from)), "r"(4 * count)
        : "memory");
}

/* Goes between additions and a wait for them. Each is a flush of the copy engine's queue. */
DEVICE_FN void commit_added_floats() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

/* Waits until this thread's additions have read their shared memory. */
DEVICE_FN void wait_for_added_floats() {
    asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

/* Later loads see what was written before the counter got this value. */
DEVICE_FN int peek_at(const int *counter) {
    int seen;
    asm volatile("ld.acquire.gpu.global.b32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
    return seen;
}

/* Goes between two peeks that can wait. */
DEVICE_FN void doze() { asm volatile("nanosleep.u32 1000;" ::: "memory"); }

/* Waits until `counter` reaches `turn`. Additions that this thread starts afterwards come after
 * those of the thread that passed it on. */
DEVICE_FN void wait_for_turn(const int *counter, int turn) {
#ifdef TFAN_BARRIER_DEADLINE
    const long long deadline = clock64() + (1ll << 32);
#endif
    while (peek_at(counter) < turn) {
#ifdef TFAN_BARRIER_DEADLINE
        if (clock64() > deadline) __trap();
#endif
    }
    asm volatile("fence.proxy.async.global;" ::: "memory");
}

/* Waits until this thread's additions have landed, and adds 1 to `counter`. */
DEVICE_FN void pass_turn(int *counter) {
    asm volatile("cp.async.bulk.wait_group 0; fence.proxy.async.global;"
                 "red.release.gpu.global.add.s32 [%0], 1;" ::"l"(counter)
                 : "memory");
}

/* ---- A thread's own loads and stores ---- */

/* A predicated store. Under a branch, the loads that feed several would run one by one. */
DEVICE_FN void store_if(bool wanted, void *to, uint4 value) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5}; }" ::"r"(
            (int)wanted),
        "l"(to), "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w));
}

DEVICE_FN void store_if(bool wanted, float2 *to, float2 value) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v2.f32 [%1], {%2, %3}; }" ::"r"(
            (int)wanted),
        "l"(to), "f"(value.x), "f"(value.y));
}

DEVICE_FN void store_if(bool wanted, float *to, float value) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.f32 [%1], %2; }" ::"r"((int)wanted),
        "l"(to), "f"(value));
}

/* A predicated atomic addition in global memory. */
DEVICE_FN void add_if(bool wanted, float *to, float value) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p red.global.add.f32 [%1], %2; }" ::"r"(
                     (int)wanted),
                 "l"(to), "f"(value));
}

/* ---- 8 x 8 matrices, as for load_matrices ---- */

DEVICE_FN void store_matrices(uint32_t row, const uint32_t *pairs) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
                 "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
                 : "memory");
}

DEVICE_FN uint32_t transpose_matrix(uint32_t pair) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
}

/* ---- Arithmetic ---- */

/* Keeps a NaN. */
DEVICE_FN float at_most_one(float x) {
    asm("min.NaN.f32 %0, %0, 0f3F800000;" : "+f"(x));
    return x;
}

/* Fills each half of the word with its top bit. */
DEVICE_FN uint32_t spread_signs(uint32_t pair) {
    asm("prmt.b32 %0, %0, 0, 0xBB99;" : "+r"(pair));
    return pair;
}

/* Four bytes, filled with bit 15 of a, bit 15 of b, bit 31 of a and bit 31 of b. */
DEVICE_FN uint32_t interleave_signs(uint32_t a, uint32_t b) {
    asm("prmt.b32 %0, %0, %1, 0xFBD9;" : "+r"(a) : "r"(b));
    return a;
}

DEVICE_FN uint32_t larger_halves(uint32_t a, uint32_t b) { return __vmaxu2(a, b); }

DEVICE_FN uint32_t warp_max(uint32_t value) { return __reduce_max_sync(~0u, value); }

/* Rounds to nearest and saturates; `a` takes the lowest byte. */
DEVICE_FN uint32_t pack_e4m3(float a, float b, float c, float d) {
    uint32_t quad;
    asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;"
        "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"
        : "=r"(quad)
        : "f"(a), "f"(b), "f"(c), "f"(d));
    return quad;
}

/* ---- Warpgroup products; wgmma.cuh has the layouts ----
 * An operand in shared memory is given by the low word of its descriptor. The high word is always
 * the same: the 128-byte swizzle and 1024 bytes between groups of eight rows. */

// clang-format off
#define ACC_8(use, d, i) use((d)[i]), use((d)[(i) + 1]), use((d)[(i) + 2]), use((d)[(i) + 3]), \
                         use((d)[(i) + 4]), use((d)[(i) + 5]), use((d)[(i) + 6]), use((d)[(i) + 7])
#define ACC_32(use, d, i) ACC_8(use, d, i), ACC_8(use, d, (i) + 8), ACC_8(use, d, (i) + 16), ACC_8(use, d, (i) + 24)
#define ACC_N64(use, d) ACC_32(use, d, 0)
#define ACC_N128(use, d) ACC_32(use, d, 0), ACC_32(use, d, 32)
#define NAMES_N64 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
                  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_N128 NAMES_N64 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, " \
                   "%45, %46, %47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, " \
                   "%60, %61, %62, %63"

/* `form` is the instruction's depth and types, and `turns` its flags for transposing. The trailing
 * arguments are the numbers of the input operands, which follow the accumulator's. */
#define WGMMA_SHARED_AS(use, form, turns, n, A, B, ADD) \
    asm volatile("{ .reg .pred add; .reg .b64 a, b; setp.ne.b32 add, %" #ADD ", 0;" \
                 "mov.b64 a, {%" #A ", 0x40000040}; mov.b64 b, {%" #B ", 0x40000040};" \
                 "wgmma.mma_async.sync.aligned.m64n" #n form \
                 " {" NAMES_N##n "}, a, b, add, 1, 1" turns "; }" \
                 : ACC_N##n(use, d) : "r"(a), "r"(b), "r"((int)add), "n"(TRANSPOSED))
/* An accumulator that is overwritten must not count as read: the compiler would carry whatever it
 * last held round the loop, and ptxas would run out of registers. */
#define WGMMA_SHARED(...) do { if (add) WGMMA_SHARED_AS("+f", __VA_ARGS__); \
                               if (!add) WGMMA_SHARED_AS("=f", __VA_ARGS__); } while (0)
#define WGMMA_REGISTERS(form, turns, n, A0, A1, A2, A3, B, ADD) \
    asm volatile("{ .reg .pred add; .reg .b64 b; setp.ne.b32 add, %" #ADD ", 0;" \
                 "mov.b64 b, {%" #B ", 0x40000040};" \
                 "wgmma.mma_async.sync.aligned.m64n" #n form \
                 " {" NAMES_N##n "}, {%" #A0 ", %" #A1 ", %" #A2 ", %" #A3 "}, b, add, 1, 1" turns "; }" \
                 : ACC_N##n("+f", d) \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b), "r"((int)add), "n"(TRANSPOSED))
#define BF16_FORM "k16.f32.bf16.bf16"
#define F16_FORM "k16.f32.f16.f16"
#define E4M3_FORM "k32.f32.e4m3.e4m3"

/* d[64][N] (+)= a[64][16] . b[16][N]. An operand in shared memory is summed along its tile's
 * columns, or along its rows when TRANSPOSED. */
template <tfan_dtype T, int N, int TRANSPOSED>
DEVICE_FN void wgmma_shared(float *d, uint32_t a, uint32_t b, bool add) {
    static_assert(N == 64 || N == 128, "no register list for this width");
    if constexpr (N == 64 && T == TFAN_BF16) WGMMA_SHARED(BF16_FORM, ", %35, %35", 64, 32, 33, 34);
    if constexpr (N == 64 && T == TFAN_F16) WGMMA_SHARED(F16_FORM, ", %35, %35", 64, 32, 33, 34);
    if constexpr (N == 128 && T == TFAN_BF16) WGMMA_SHARED(BF16_FORM, ", %67, %67", 128, 64, 65, 66);
    if constexpr (N == 128 && T == TFAN_F16) WGMMA_SHARED(F16_FORM, ", %67, %67", 128, 64, 65, 66);
}

template <tfan_dtype T, int N, int TRANSPOSED>
DEVICE_FN void wgmma_registers(float *d, const uint32_t *a, uint32_t b, bool add) {
    static_assert(N == 64 || N == 128, "no register list for this width");
    if constexpr (N == 64 && T == TFAN_BF16) WGMMA_REGISTERS(BF16_FORM, ", %38", 64, 32, 33, 34, 35, 36, 37);
    if constexpr (N == 64 && T == TFAN_F16) WGMMA_REGISTERS(F16_FORM, ", %38", 64, 32, 33, 34, 35, 36, 37);
    if constexpr (N == 128 && T == TFAN_BF16) WGMMA_REGISTERS(BF16_FORM, ", %70", 128, 64, 65, 66, 67, 68, 69);
    if constexpr (N == 128 && T == TFAN_F16) WGMMA_REGISTERS(F16_FORM, ", %70", 128, 64, 65, 66, 67, 68, 69);
}

/* The same for E4M3, 32 deep. It cannot turn an operand. */
template <int N> DEVICE_FN void wgmma_shared_fp8(float *d, uint32_t a, uint32_t b, bool add) {
    static_assert(N == 64 || N == 128, "no register list for this width");
    constexpr int TRANSPOSED = 0;
    if constexpr (N == 64) WGMMA_SHARED(E4M3_FORM, "", 64, 32, 33, 34);
    if constexpr (N == 128) WGMMA_SHARED(E4M3_FORM, "", 128, 64, 65, 66);
}

template <int N> DEVICE_FN void wgmma_registers_fp8(float *d, const uint32_t *a, uint32_t b, bool add) {
    static_assert(N == 64 || N == 128, "no register list for this width");
    constexpr int TRANSPOSED = 0;
    if constexpr (N == 64) WGMMA_REGISTERS(E4M3_FORM, "", 64, 32, 33, 34, 35, 36, 37);
    if constexpr (N == 128) WGMMA_REGISTERS(E4M3_FORM, "", 128, 64, 65, 66, 67, 68, 69);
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
