#include "attention_dropout.h"

#include <string.h>

#include "attention_cpu.h"
#include "dropout.h"

enum { HALF_BLOCK = DROPOUT_BLOCK / 2, COUNTERS_PER_BLOCK = 32 };

/* Fills the block at (i, j) of the tile. Each counter gives eight draws, placed as in dropout.h. */
static void draw_block(uint8_t kept[TILE][TILE], const tile_pair *pair, int i, int j, uint64_t seed,
                       uint32_t threshold) {
    for (int lane = 0; lane < COUNTERS_PER_BLOCK; lane++) {
        const random_words draws = dropout_draws_of(seed, (pair->queries.first + i) / DROPOUT_BLOCK,
                                                    (pair->keys.first + j) / DROPOUT_BLOCK, lane);
        for (int word = 0; word < 4; word++) {
            const uint32_t bits = dropout_kept_pair(draws.word[word], threshold);
            const int query = i + lane / 4 + word % 2 * HALF_BLOCK;
            const int key = j + lane % 4 * 2 + word / 2 * HALF_BLOCK;
            kept[query][key] = bits >> 15 & 1;
            kept[query][key + 1] = bits >> 31;
        }
    }
}

float draw_kept(uint8_t kept[TILE][TILE], const tile_pair *pair) {
    const tfan_attn_params *p = pair->p;
    if (p->dropout == 0) {
        memset(kept, 1, (size_t)pair->queries.count * TILE);
        return 1;
    }
    const dropout_rule rule = dropout_rule_of(p->dropout);
    const uint64_t seed = p->seeds[pair->s->number * p->heads + pair->queries.head];
    for (int i = 0; i < pair->queries.count; i += DROPOUT_BLOCK)
        for (int j = 0; j < pair->keys.count; j += DROPOUT_BLOCK)
            draw_block(kept, pair, i, j, seed, rule.threshold);
    return rule.gain;
}

typedef struct {
    const tfan_attn_params *p;
    uint8_t *keep;
} mask_job;

static void mask_tile(const void *argument, int worker, const sequence *s, row_span queries) {
    (void)worker;
    const mask_job *job = argument;
    const tfan_attn_params *p = job->p;
    uint8_t *rows = job->keep + stat_index(p, queries) * p->seq_k;
    memset(rows, 0, (size_t)(queries.count + queries.padding) * p->seq_k);
    if (queries.count == 0) return;
    for (int key = 0; key < s->keys.length; key += TILE) {
        const tile_pair pair = {p, s, queries, real_rows(s, s->keys, 0, key, s->keys.length)};
        uint8_t kept[TILE][TILE];
        draw_kept(kept, &pair);
        for (int i = 0; i < queries.count; i++)
            memcpy(rows + i * p->seq_k + s->keys.start + key, kept[i], pair.keys.count);
    }
}

void attn_dropout_mask_cpu(const tfan_attn_params *p, uint8_t *keep, const tfan_device *device) {
    const mask_job job = {p, keep};
    if (p->seq_k > 0) run_tiles(p, device, QUERY_TILES, mask_tile, &job);
}
