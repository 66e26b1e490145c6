/* Which tiles of queries and keys meet, and their scores when they do. */
#pragma once

#include "attention_tiles.h"

/* Both spans start at multiples of DROPOUT_BLOCK. */
typedef struct {
    const tfan_attn_params *p;
    const sequence *s;
    row_span queries, keys;
} tile_pair;

/* Whether the band and the mask leave any of the keys to any of the queries. */
bool any_visible(const tile_pair *pair);

/* Moves to the next tile of keys that the queries see, if there is one. Start with no keys. */
bool next_keys(tile_pair *pair);

/* Likewise for the queries of one head that see the keys. */
bool next_queries(tile_pair *pair, int head);

/* The scores of the pair's query `i`, from its products q.k, which lie `step` apart. They are -inf
 * where hidden, and from the last key to a whole TILE_COLUMN_STEP. With a softcap, `cap_slopes`
 * gets the cap's derivative at each key. */
void score_query(float scores[TILE], float cap_slopes[TILE], const tile_pair *pair, int i,
                 const float *products, int64_t step);

static inline float bias_factor(const tfan_attn_params *p) {
    return p->bias_before_scale ? p->scale : 1;
}
