/* Dropout on a warp's block of weights; kernels/dropout.h defines the draws. */
#pragma once

#include "scores.cuh"

/* Uniform, so that Philox's round keys stay out of the thread's registers. */
DEVICE_FN uint64_t seed_of(const attn_options *o, score_block block) {
    const uint64_t seed = o->seeds[(int64_t)block.sequence * o->heads + block.head];
    return (uint64_t)(uint32_t)uniform((int)(seed >> 32)) << 32 | (uint32_t)uniform((int)seed);
}

/* The forward: a counter's four words are the four pairs of 16 keys. */
template <int COUNT>
DEVICE_FN void drop_weights(uint32_t (&pairs)[COUNT], const attn_options *o, score_block block) {
    const uint64_t seed = seed_of(o, block);
    const uint32_t lane = fresh_lane_index();
#pragma unroll
    for (int step = 0; step < COUNT / 4; step++) {
        const dropout_draws draws = dropout_draws_of(seed, (uint32_t)block.query / 16,
                                                     (uint32_t)block.key / 16 + step, lane);
#pragma unroll
        for (int word = 0; word < 4; word++)
            pairs[4 * step + word] &=
                spread_signs(dropout_kept_pair(draws.word[word], o->dropout.threshold));
    }
}

/* The backward draws as the forward's lanes do, and keeps one bit of each draw. A half of a word
 * then holds the same element of sixteen 8 x 8 matrices, so one transposition turns them all. */
template <int WORDS>
DEVICE_FN void draw_transposed(uint32_t (&kept)[WORDS], const attn_options *o, score_block block) {
    const uint64_t seed = seed_of(o, block);
    const uint32_t lane = fresh_lane_index();
#pragma unroll
    for (int word = 0; word < WORDS; word++) {
        uint32_t bits = 0;
#pragma unroll
        for (int step = 0; step < 4; step++) {
            const dropout_draws draws = dropout_draws_of(
                seed, (uint32_t)block.query / 16 + 4 * word + step, (uint32_t)block.key / 16, lane);
#pragma unroll
            for (int matrix = 0; matrix < 4; matrix++) {
                const int pair = 4 * step + matrix / 2 + matrix % 2 * 2;
                bits |= dropout_kept_pair(draws.word[matrix], o->dropout.threshold) >> (15 - pair) &
                        0x10001u << pair;
            }
        }
        kept[word] = transpose_matrix(bits);
    }
}

/* A mask for the packed registers of `pair`: ones where they are kept. */
DEVICE_FN uint32_t kept_halves(const uint32_t *kept, int pair) {
    return spread_signs(kept[pair / 16] << (15 - pair % 16));
}
