/* Which tiles of queries and keys meet, and their scores and dropout when they do. */
#pragma once

#include "operands.h"

/* Whether the band and the mask leave any of the keys to any of the queries. */
bool any_visible(const tile_pair *pair);

/* A walk over the tiles of `keys` that a span of queries sees. Set the first four fields. */
typedef struct {
    const tfan_attn_params *p;
    const sequence *s;
    row_span queries, keys;

    row_span tile;           /* the current keys */
    int count;               /* how many tiles of the queries see them */
    int numbers[SPAN_TILES]; /* which */
    tile_pair pairs[SPAN_TILES];
} key_walk;

/* Moves to the next tile, if there is one. */
bool next_keys(key_walk *walk);

/* Leaves the pair's scores in w->scores, with every option applied, from its loaded keys and its
 * transposed queries. A softcap also leaves its derivatives in w->cap_slopes. */
score_tile score_pair(const tile_worker *w, const tile_pair *pair, left_operand keys,
                      const float *queries);

/* kept[key][query], a tile, gets all ones where the query keeps the key, else 0. */
void draw_kept(uint32_t *kept, const tile_pair *pair);

/* The gain of a kept weight: 1 without dropout. */
float dropout_gain(const tfan_attn_params *p);

/* One float for each real query of the tile, and zeros up to TILE. */
void load_statistics(float to[TILE], const float *from, const tfan_attn_params *p,
                     row_span queries);

static inline float bias_factor(const tfan_attn_params *p) {
    return p->bias_before_scale ? p->scale : 1;
}
