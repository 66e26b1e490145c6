/* Which attention weights dropout keeps: the same on every device and in both passes.
 *
 * Each head of each sequence has a seed. Positions count from the sequence's start. With
 * q = query % 16 and k = key % 16, a weight's draw is the low 15 bits of
 *
 *     half k % 2 of word q / 8 + 2 * (k / 8)
 *     of philox(seed, key / 16, query / 16 * 32 + q % 8 * 4 + k % 8 / 2)
 *
 * so one counter serves the eight weights that a tensor-core lane holds of a 16 x 16 block. */
#pragma once

#include "philox.h"

enum { DROPOUT_LEVELS = 1 << 15 };

/* A weight is kept when its draw is at least `threshold`, and is then multiplied by `gain`. */
typedef struct {
    uint32_t threshold;
    float gain;
} dropout_rule;

SHARED_FN dropout_rule dropout_rule_of(float chance) {
    const dropout_rule rule = {((uint32_t)(chance * (2 * DROPOUT_LEVELS)) + 1) / 2,
                               chance < 1 ? 1 / (1 - chance) : 0};
    return rule;
}

SHARED_FN random_words dropout_draws_of(uint64_t seed, uint32_t query_block, uint32_t key_block,
                                        uint32_t lane) {
    return philox(seed, key_block, query_block * 32 + lane);
}

/* Bits 15 and 31 of the result say whether the word's two weights are kept. */
SHARED_FN uint32_t dropout_kept_pair(uint32_t word, uint32_t threshold) {
    return (word & 0x7FFF7FFFu) + (DROPOUT_LEVELS - threshold) * 0x10001u;
}

SHARED_FN bool dropout_keeps(uint64_t seed, uint32_t threshold, uint32_t query, uint32_t key) {
    const random_words draws =
        dropout_draws_of(seed, query / 16, key / 16, query % 8 * 4 + key % 8 / 2);
    const uint32_t word = draws.word[query % 16 / 8 + key % 16 / 8 * 2];
    return dropout_kept_pair(word, threshold) >> (key % 2 * 16 + 15) & 1;
}
