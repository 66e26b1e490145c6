/* Dropout on a warp's block of weights; kernels/shared/dropout.h defines the draws. */
#pragma once

#include "gpu/ptx/packed.cuh"
#include "scores.cuh"

/* The forward: a counter's four words are the four pairs of 16 keys. */
template <int COUNT>
DEVICE_FN void drop_weights(uint32_t (&pairs)[COUNT], const attn_options *o, score_block block) {
    const uint64_t seed = seed_of(o, block.sequence, block.head);
    const uint32_t lane = opaque_lane_index();
#pragma unroll
    for (int step = 0; step < COUNT / 4; step++) {
        const random_words draws = dropout_draws_of(seed, (uint32_t)block.query / 16,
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
DEVICE_FN void draw_transposed(uint32_t (&kept)[WORDS], const attn_options *o, uint64_t seed,
                               int query, int key) {
    const uint32_t lane = opaque_lane_index();
#pragma unroll
    for (int word = 0; word < WORDS; word++) {
        uint32_t bits = 0;
#pragma unroll
        for (int step = 0; step < 2; step++) {
            const uint32_t queries = (uint32_t)query / 16 + 4 * word + step;
            const random_words early = dropout_draws_of(seed, queries, (uint32_t)key / 16, lane);
            const random_words late = dropout_draws_of(seed, queries + 2, (uint32_t)key / 16, lane);
#pragma unroll
            for (int matrix = 0; matrix < 4; matrix++)
                bits |=
                    interleave_signs(dropout_kept_pair(early.word[matrix], o->dropout.threshold),
                                     dropout_kept_pair(late.word[matrix], o->dropout.threshold)) &
                    0x01010101u << (4 * step + matrix / 2 + matrix % 2 * 2);
        }
        kept[word] = movmatrix(bits);
    }
}

/* The nth register to visit. This order goes through `kept` byte by byte, which lets ptxas move
 * seven bits at a time into predicates. */
DEVICE_FN int in_order_of_draws(int n) { return n / 16 * 16 + n % 8 * 2 + n / 8 % 2; }

DEVICE_FN float if_kept(const uint32_t *kept, int i, float weight) {
    return kept[i / 32] & 1u << (i % 32 / 2 + i % 2 * 16) ? weight : 0;
}
