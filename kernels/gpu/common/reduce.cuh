/* Sums and maxima over a packet, the lanes of a warp, and a block. Each has a fixed order, and
 * gives all its threads the same bits. Values are floats, or for MAX also magnitude_bits(), among
 * which a NaN is the largest. */
#pragma once

#include "gpu/ptx/packed.cuh"
#include "packet.cuh"
#include "shared/formats.h"

enum reduce_op { SUM, MAX };

template <reduce_op OP> DEVICE_FN float combined(float a, float b) {
    return OP == SUM ? a + b : fmaxf(a, b);
}

template <reduce_op OP> DEVICE_FN uint32_t combined(uint32_t a, uint32_t b) {
    static_assert(OP == MAX, "bits have no sum");
    return max(a, b);
}

template <reduce_op OP, typename V, int N> DEVICE_FN void combine(V (&values)[N], const V *others) {
    UNROLL for (int i = 0; i < N; i++)
        values[i] = combined<OP>(values[i], others[i]);
}

/* ---- The largest magnitude in a packet ---- */

/* A stored maximum is in dtype T: a word holds one, or in 16 bits two, whose signs mean nothing. */
template <tfan_dtype T> DEVICE_FN uint32_t larger_stored(uint32_t maximum, uint32_t word) {
    return T == TFAN_F32 ? max(maximum, word & ~F32_SIGN) : larger_of_pairs<T>(maximum, word);
}

template <tfan_dtype T, int N> DEVICE_FN uint32_t largest_stored(const packet<T, N> &stored) {
    uint32_t even = T == TFAN_F32 ? stored.words[0] & ~F32_SIGN : stored.words[0];
    uint32_t odd = T == TFAN_F32 ? stored.words[1] & ~F32_SIGN : stored.words[1];
    UNROLL for (int i = 2; i < packet<T, N>::WORDS; i += 2) {
        even = larger_stored<T>(even, stored.words[i]);
        odd = larger_stored<T>(odd, stored.words[i + 1]);
    }
    return larger_stored<T>(even, odd);
}

/* As magnitude_bits(). */
template <tfan_dtype T> DEVICE_FN uint32_t widened_maximum(uint32_t stored) {
    if (T == TFAN_F32) return stored;
    return magnitude_bits(low_of_pair<T>(larger_of_pairs<T>(stored, stored >> 16)));
}

template <tfan_dtype T, int N> DEVICE_FN uint32_t largest_in(const packet<T, N> &stored) {
    return widened_maximum<T>(largest_stored(stored));
}

template <tfan_dtype T, int N, int COUNT>
DEVICE_FN uint32_t largest_in(const packet<T, N> (&packets)[COUNT]) {
    uint32_t largest = 0;
    UNROLL for (const packet<T, N> &stored : packets)
        largest = larger_stored<T>(largest, largest_stored(stored));
    return widened_maximum<T>(largest);
}

/* ---- Lanes. The whole warp makes the call. ---- */

DEVICE_FN uint32_t shuffle_xor(uint32_t bits, int mask) {
    return __float_as_uint(shuffle_xor(__uint_as_float(bits), mask));
}

template <reduce_op OP, typename V, int N> DEVICE_FN void butterfly_step(V (&values)[N], int mask) {
    V others[N];
    UNROLL for (int i = 0; i < N; i++)
        others[i] = shuffle_xor(values[i], mask);
    combine<OP>(values, others);
}

/* Within each group of `lanes` lanes that are STRIDE apart, or of as many as the warp has. Both are
 * powers of two. */
template <reduce_op OP, int STRIDE = 1, typename V, int N>
DEVICE_FN void reduce_lanes(V (&values)[N], int lanes) {
    if (lanes * STRIDE >= LANES) {
        UNROLL for (int mask = STRIDE; mask < LANES; mask *= 2)
            butterfly_step<OP>(values, mask);
    } else {
        UNROLL for (int mask = STRIDE; mask < LANES / 2; mask *= 2) {
            if (mask >= lanes * STRIDE) break;
            butterfly_step<OP>(values, mask);
        }
    }
}

template <reduce_op OP, int STRIDE = 1, typename V>
DEVICE_FN V lane_reduction(V value, int lanes = LANES) {
    V values[] = {value};
    reduce_lanes<OP, STRIDE>(values, lanes);
    return values[0];
}

/* Over the whole warp, which for bits takes NVIDIA one instruction. */
template <reduce_op OP> DEVICE_FN float warp_reduction(float value) {
    return lane_reduction<OP>(value);
}

template <reduce_op OP> DEVICE_FN uint32_t warp_reduction(uint32_t bits) {
    static_assert(OP == MAX, "bits have no sum");
#if PTX_ARCH
    return __reduce_max_sync(~0u, bits);
#else
    return lane_reduction<OP>(bits);
#endif
}

/* ---- Blocks. The whole block makes the call, which has one barrier. ---- */

/* For a block of THREADS, once in a kernel. The warps' results are combined first to last. */
template <reduce_op OP, int THREADS, typename V, int N>
DEVICE_FN void reduce_block(V (&values)[N]) {
    __shared__ V by_warp[THREADS / LANES][N];
    UNROLL for (int i = 0; i < N; i++) {
        const V value = warp_reduction<OP>(values[i]);
        if (threadIdx.x % LANES == 0) by_warp[threadIdx.x / LANES][i] = value;
    }
    __syncthreads();
    UNROLL for (int i = 0; i < N; i++)
        values[i] = by_warp[0][i];
    UNROLL for (int warp = 1; warp < THREADS / LANES; warp++)
        combine<OP>(values, by_warp[warp]);
}

template <reduce_op OP, int THREADS, typename V> DEVICE_FN V block_reduction(V value) {
    V values[] = {value};
    reduce_block<OP, THREADS>(values);
    return values[0];
}

/* For a block of any number of warps, any number of times. The order depends on that number alone.
 * `calls` counts from 0: they alternate between two sets of slots, so one barrier each is enough.
 */
template <int MAX_THREADS, int N> DEVICE_FN void sum_block(float (&values)[N], uint32_t *calls) {
    static_assert(MAX_THREADS <= LANES * LANES, "a lane takes one warp's sum");
    __shared__ float slots[2][N][MAX_THREADS / LANES];
    const uint32_t lane = threadIdx.x % LANES, set = (*calls)++ % 2;
    UNROLL for (int i = 0; i < N; i++) {
        const float sum = lane_reduction<SUM>(values[i]);
        if (lane == 0) slots[set][i][threadIdx.x / LANES] = sum;
    }
    __syncthreads();
    UNROLL for (int i = 0; i < N; i++)
        values[i] = lane_reduction<SUM>(lane < blockDim.x / LANES ? slots[set][i][lane] : 0.0f);
}
