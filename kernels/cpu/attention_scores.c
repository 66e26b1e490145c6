#include "attention_scores.h"

#include <math.h>
#include <stdlib.h>

#include "attention_dropout.h"
#include "elements.h"
#include "softmax.h"

/* The keys that the band leaves to one query, counted from the pair's first key. */
typedef struct {
    int begin, end;
} key_range;

static key_range keys_in_band(const tile_pair *pair, int i) {
    const int query = pair->queries.first + i, first = pair->keys.first;
    return (key_range){clamp_int(band_key_begin(pair->s->band, query) - first, 0, pair->keys.count),
                       clamp_int(band_key_end(pair->s->band, query) - first, 0, pair->keys.count)};
}

static int64_t offset_in(const tfan_attn_matrix *m, const tile_pair *pair, int i, int j) {
    return attn_matrix_offset(m, pair->queries.batch, pair->queries.head, pair->queries.first + i,
                              pair->keys.first + j);
}

static bool mask_shows(const tile_pair *pair, int i, int j) {
    return ((const uint8_t *)pair->p->mask.data)[offset_in(&pair->p->mask, pair, i, j)];
}

bool any_visible(const tile_pair *pair) {
    for (int i = 0; i < pair->queries.count; i++) {
        const key_range range = keys_in_band(pair, i);
        for (int j = range.begin; j < range.end; j++)
            if (!pair->p->mask.data || mask_shows(pair, i, j)) return true;
    }
    return false;
}

/* Where the tile after `previous` starts, in a walk over the rows from `begin` on. */
static int next_start(row_span previous, int begin) {
    return previous.count ? previous.first + TILE : begin - begin % DROPOUT_BLOCK;
}

bool next_keys(tile_pair *pair) {
    const sequence *s = pair->s;
    const row_span queries = pair->queries;
    const int begin = band_key_begin(s->band, queries.first);
    const int end = queries.count ? band_key_end(s->band, queries.first + queries.count - 1) : 0;
    for (int key = next_start(pair->keys, begin); key < end; key += TILE) {
        pair->keys = real_rows(s, s->keys, kv_head_of(pair->p, queries.head), key, end);
        if (any_visible(pair)) return true;
    }
    return false;
}

bool next_queries(tile_pair *pair, int head) {
    const sequence *s = pair->s;
    const row_span keys = pair->keys;
    const int begin = band_query_begin(s->band, keys.first);
    const int end = keys.count ? band_query_end(s->band, keys.first + keys.count - 1) : 0;
    for (int query = next_start(pair->queries, begin); query < end; query += TILE) {
        pair->queries = real_rows(s, s->queries, head, query, end);
        if (any_visible(pair)) return true;
    }
    return false;
}

static void apply_softcap(float *scores, float *cap_slopes, float cap, int count) {
    for (int j = 0; j < count; j++) {
        const float squashed = tanhf(scores[j] / cap);
        scores[j] = cap * squashed;
        cap_slopes[j] = (1 - squashed) * (1 + squashed);
    }
}

static void apply_bias(float *scores, const tile_pair *pair, int i) {
    const tfan_attn_matrix *bias = &pair->p->bias;
    const int count = pair->keys.count, run = bias->key_stride == 1 ? count : 1;
    float values[TILE];
    for (int j = 0; j < count; j += run)
        widen(values + j, element_at(bias->data, bias->dtype, offset_in(bias, pair, i, j)),
              bias->dtype, run);
    /* It is the stored value that hides a key, not the scaled one. */
    const float hiding = hiding_bias(bias->dtype), factor = bias_factor(pair->p);
    for (int j = 0; j < count; j++)
        scores[j] = values[j] <= hiding ? -INFINITY : scores[j] + factor * values[j];
}

static void apply_alibi(float *scores, const tile_pair *pair, int i) {
    const sequence *s = pair->s;
    const float slope =
        pair->p->slopes[s->number * pair->p->slopes_batch_stride + pair->queries.head];
    const int diagonal =
        pair->queries.first + i + s->keys.length - s->queries.length - s->shift - pair->keys.first;
    for (int j = 0; j < pair->keys.count; j++) scores[j] -= slope * (float)abs(j - diagonal);
}

void score_query(float scores[TILE], float cap_slopes[TILE], const tile_pair *pair, int i,
                 const float *products, int64_t step) {
    const tfan_attn_params *p = pair->p;
    const int count = pair->keys.count;
    const float scale = p->scale;
    for (int j = 0; j < count; j++) scores[j] = products[j * step] * scale;
    if (p->softcap > 0) apply_softcap(scores, cap_slopes, p->softcap, count);
    if (p->slopes) apply_alibi(scores, pair, i);
    if (p->bias.data) apply_bias(scores, pair, i);
    if (p->mask.data)
        for (int j = 0; j < count; j++) scores[j] = mask_shows(pair, i, j) ? scores[j] : -INFINITY;
    const key_range range = keys_in_band(pair, i);
    for (int j = 0; j < range.begin; j++) scores[j] = -INFINITY;
    for (int j = range.end; j < tile_width(count); j++) scores[j] = -INFINITY;
}
