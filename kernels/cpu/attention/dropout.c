/* Dropout's decisions for a tile of weights, and its whole mask. */
#include <string.h>

#include "attention.h"
#include "scores.h"
#include "shared/dropout.h"

/* Philox's counters are laid over squares of DROPOUT_BLOCK queries and keys. */
enum { DROPOUT_BLOCK = 16, HALF_BLOCK = DROPOUT_BLOCK / 2, COUNTERS_PER_BLOCK = 32 };

/* Fills the block at (i, j) of the tile. Each counter gives eight draws, placed as in dropout.h. */
static void draw_block(uint32_t *kept, const tile_pair *pair, int i, int j, uint64_t seed,
                       uint32_t threshold) {
    for (int lane = 0; lane < COUNTERS_PER_BLOCK; lane++) {
        const random_words draws = dropout_draws_of(seed, (pair->queries.first + i) / DROPOUT_BLOCK,
                                                    (pair->keys.first + j) / DROPOUT_BLOCK, lane);
        for (int word = 0; word < 4; word++) {
            const uint32_t bits = dropout_kept_pair(draws.word[word], threshold);
            const int query = i + lane / 4 + word % 2 * HALF_BLOCK;
            const int key = j + lane % 4 * 2 + word / 2 * HALF_BLOCK;
            kept[key * PITCH + query] = -(bits >> 15 & 1);
            kept[(key + 1) * PITCH + query] = -(bits >> 31);
        }
    }
}

void draw_kept(uint32_t *kept, const tile_pair *pair) {
    const tfan_attn_params *p = pair->p;
    const dropout_rule rule = dropout_rule_of(p->dropout);
    const uint64_t seed = p->seeds[pair->s->number * p->heads + pair->queries.head];
    for (int i = 0; i < pair->queries.count; i += DROPOUT_BLOCK)
        for (int j = 0; j < pair->keys.count; j += DROPOUT_BLOCK)
            draw_block(kept, pair, i, j, seed, rule.threshold);
}

float dropout_gain(const tfan_attn_params *p) {
    return p->dropout > 0 ? dropout_rule_of(p->dropout).gain : 1;
}

typedef struct {
    const tfan_attn_params *p;
    uint8_t *keep;
} mask_job;

static void mask_tile(const mask_job *job, const sequence *s, row_span queries) {
    const tfan_attn_params *p = job->p;
    uint8_t *rows = job->keep + stat_index(p, queries) * p->seq_k;
    memset(rows, 0, (size_t)(queries.count + queries.padding) * p->seq_k);
    if (queries.count == 0) return;
    uint32_t kept[TILE * PITCH];
    memset(kept, 0xFF, sizeof kept);
    for (int key = 0; key < s->keys.length; key += TILE) {
        const tile_pair pair = {p, s, queries, real_rows(s, s->keys, 0, key, s->keys.length)};
        if (p->dropout > 0) draw_kept(kept, &pair);
        for (int i = 0; i < queries.count; i++)
            for (int j = 0; j < pair.keys.count; j++)
                rows[i * p->seq_k + s->keys.start + key + j] = kept[j * PITCH + i] & 1;
    }
}

static void mask_span(const void *job, int worker, const sequence *s, row_span queries) {
    (void)worker;
    for (int n = 0; n < tile_count(queries); n++) mask_tile(job, s, tile_of(queries, n));
}

void attn_dropout_mask_cpu(const tfan_attn_params *p, uint8_t *keep, const tfan_device *device) {
    const mask_job job = {p, keep};
    if (p->seq_k > 0) run_spans(p, device, QUERY_TILES, mask_span, &job);
}
