/* Stands in for kernels/gpu/ptx/wgmma.cuh, which says what these do. */
#pragma once

#include "gpu/ptx/mbarrier.cuh"

#include "gpu/attention/sm90/kernels.h"
#include "gpu/ptx/mma.cuh"

/* These kernels read the signs of results. A NaN that NVIDIA's arithmetic makes has none, while
 * x86's is negative. */
DEVICE_FN unsigned bits_of_result(float x) { return isnan(x) ? 0x7FFFFFFF : __float_as_uint(x); }
#define __float_as_uint bits_of_result

/* ---- Warps and their roles ---- */

DEVICE_FN int fresh_lane_index() { return (int)threadIdx.x % LANES; }
DEVICE_FN bool elected_lane() { return emulator::elect(); }

template <int REGISTERS> DEVICE_FN void give_up_registers() {
    emulator::set_registers(REGISTERS, false);
}

template <int REGISTERS> DEVICE_FN void claim_registers() {
    emulator::set_registers(REGISTERS, true);
}

DEVICE_FN void named_barrier_wait(int id, int threads) {
    emulator::named_barrier(id, threads, true);
}

DEVICE_FN void named_barrier_arrive(int id, int threads) {
    emulator::named_barrier(id, threads, false);
}

enum { WARP_ARRIVALS = 1 };

DEVICE_FN void warp_arrive(mbarrier *barrier) {
    emulator::mbarrier_arrive_as_warp(shared_address(barrier));
}

/* ---- The copy engine (TMA) ---- */

enum : uint64_t { EVICT_NORMAL, EVICT_FIRST };

DEVICE_FN void async_proxy_fence() { emulator::proxy_fence(); }
DEVICE_FN void prefetch_tile_map(const tile_map *) {}

DEVICE_FN void load_box(uint32_t to, const tile_map *map, int column, int row, int head, int batch,
                        mbarrier *done, uint64_t) {
    emulator::load_box(to, map, column, row, head, batch, shared_address(done));
}

DEVICE_FN void prefetch_box(const tile_map *map, int column, int, int, int) {
    emulator::check_box(map, column);
}

DEVICE_FN void load_bytes(void *to, const void *from, int bytes, mbarrier *done) {
    emulator::load_bytes(shared_address(to), from, bytes, shared_address(done));
}

DEVICE_FN void add_floats_async(float *to, const void *from, int count) {
    emulator::add_floats(to, shared_address(from), count);
}

DEVICE_FN void commit_added_floats() { emulator::commit_additions(); }

DEVICE_FN void wait_for_added_floats() { emulator::wait_for_additions(false); }

DEVICE_FN int peek_at(const int *counter) {
    emulator::note_global_access();
    return *counter;
}

DEVICE_FN void doze() { emulator::yield(); }

DEVICE_FN void wait_for_turn(const int *counter, int turn) {
    emulator::wait_for_counter(counter, turn);
}

DEVICE_FN void pass_turn(int *counter) {
    emulator::wait_for_additions(true);
    atomicAdd(counter, 1);
}

/* ---- A thread's own loads and stores ---- */

DEVICE_FN void store_if(bool wanted, void *to, uint4 value) {
    if (!wanted) return;
    emulator::note_global_access();
    *(uint4 *)to = value;
}

template <typename Value> DEVICE_FN void store_if(bool wanted, Value *to, Value value) {
    if (!wanted) return;
    emulator::note_global_access();
    *to = value;
}

DEVICE_FN void add_if(bool wanted, float *to, float value) {
    if (wanted) atomicAdd(to, value);
}

/* ---- 8 x 8 matrices of 16-bit elements ---- */

DEVICE_FN void store_matrices(uint32_t row, const uint32_t *pairs) {
    emulator::store_matrices(row, pairs);
}

DEVICE_FN uint32_t transpose_matrix(uint32_t pair) { return emulator::transpose_matrix(pair); }

/* ---- Arithmetic ---- */

DEVICE_FN float at_most_one(float x) { return x > 1 ? 1 : x; }

DEVICE_FN uint32_t spread_signs(uint32_t pair) { return (pair >> 15 & 0x10001u) * 0xFFFFu; }

DEVICE_FN uint32_t larger_halves(uint32_t a, uint32_t b) {
    return max(a & 0xFFFFu, b & 0xFFFFu) | max(a >> 16, b >> 16) << 16;
}

DEVICE_FN uint32_t warp_max(uint32_t value) {
    for (int mask = 1; mask < LANES; mask *= 2)
        value = max(value, __shfl_xor_sync(~0u, value, mask));
    return value;
}

DEVICE_FN uint32_t pack_e4m3(float a, float b, float c, float d) {
    const auto byte = [](float value) { return (uint32_t)emulator::round_to_e4m3(value); };
    return byte(a) | byte(b) << 8 | byte(c) << 16 | byte(d) << 24;
}

DEVICE_FN uint32_t interleave_signs(uint32_t a, uint32_t b) {
    return (spread_signs(a) & 0x00FF00FFu) | (spread_signs(b) & 0xFF00FF00u);
}

/* ---- Warpgroup products ---- */

template <tfan_dtype T, int N, int TRANSPOSED>
DEVICE_FN void wgmma_shared(float *d, uint32_t a, uint32_t b, bool add) {
    emulator::wgmma({T, N, a, b, false, TRANSPOSED != 0, add}, d, nullptr);
}

template <tfan_dtype T, int N, int TRANSPOSED>
DEVICE_FN void wgmma_registers(float *d, const uint32_t *a, uint32_t b, bool add) {
    emulator::wgmma({T, N, 0, b, true, TRANSPOSED != 0, add}, d, a);
}

template <int N> DEVICE_FN void wgmma_shared_fp8(float *d, uint32_t a, uint32_t b, bool add) {
    emulator::wgmma({.width = N, .a = a, .b = b, .add = add, .e4m3 = true}, d, nullptr);
}

template <int N>
DEVICE_FN void wgmma_registers_fp8(float *d, const uint32_t *a, uint32_t b, bool add) {
    emulator::wgmma({.width = N, .b = b, .a_in_registers = true, .add = add, .e4m3 = true}, d, a);
}

DEVICE_FN void wgmma_fence() { emulator::wgmma_fence(); }
DEVICE_FN void wgmma_commit() { emulator::wgmma_commit(); }
template <int PENDING> DEVICE_FN void wgmma_wait() { emulator::wgmma_wait(PENDING); }
template <typename Register, int COUNT> DEVICE_FN void pin(Register (&)[COUNT]) {}
