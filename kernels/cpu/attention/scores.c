#include "scores.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "shared/softmax.h"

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

bool next_keys(key_walk *walk) {
    const row_span queries = walk->queries, keys = walk->keys;
    if (queries.count == 0) return false;
    const attn_band band = walk->s->band;
    const int begin = (int)max_i64(band_key_begin(band, queries.first), keys.first);
    const int end = (int)min_i64(band_key_end(band, queries.first + queries.count - 1),
                                 keys.first + keys.count);
    int key = walk->tile.count ? walk->tile.first + TILE : begin - begin % TILE;
    for (walk->count = 0; walk->count == 0 && key < end; key += TILE) {
        walk->tile = part_of(keys, key - keys.first, TILE);
        for (int n = 0; n * TILE < queries.count; n++) {
            walk->numbers[walk->count] = n;
            walk->pairs[walk->count] =
                (tile_pair){walk->p, walk->s, tile_of(queries, n), walk->tile};
            walk->count += any_visible(&walk->pairs[walk->count]);
        }
    }
    return walk->count > 0;
}

static void apply_scale(float *scores, const tile_pair *pair) {
    const float scale = pair->p->scale;
    for (int j = 0; j < pair->keys.count; j++)
        for (int i = 0; i < pair->queries.count; i++) scores[j * PITCH + i] *= scale;
}

static void apply_softcap(float *scores, float *cap_slopes, const tile_pair *pair) {
    const float cap = pair->p->softcap;
    for (int j = 0; j < pair->keys.count; j++) {
        for (int at = j * PITCH; at < j * PITCH + pair->queries.count; at++) {
            const float squashed = tanhf(scores[at] / cap);
            scores[at] = cap * squashed;
            cap_slopes[at] = (1 - squashed) * (1 + squashed);
        }
    }
}

static void apply_alibi(float *scores, const tile_pair *pair) {
    const sequence *s = pair->s;
    const float slope =
        pair->p->slopes[s->number * pair->p->slopes_batch_stride + pair->queries.head];
    const int diagonal =
        pair->queries.first + s->keys.length - s->queries.length - s->shift - pair->keys.first;
    for (int j = 0; j < pair->keys.count; j++)
        for (int i = 0; i < pair->queries.count; i++)
            scores[j * PITCH + i] -= slope * (float)abs(j - diagonal - i);
}

/* The bias is read by rows, and passes through two tiles that are not yet in use. */
static void apply_bias(const tile_worker *w, const tile_pair *pair) {
    const tfan_attn_matrix *bias = &pair->p->bias;
    const int queries = pair->queries.count, keys = pair->keys.count;
    const int run = bias->key_stride == 1 ? keys : 1;
    float *by_query = w->rounded, *by_key = (float *)w->kept, *scores = w->scores;
    for (int i = 0; i < queries; i++)
        for (int j = 0; j < keys; j += run)
            w->vectors->widen(by_query + i * PITCH + j,
                              element_at(bias->data, bias->dtype, offset_in(bias, pair, i, j)),
                              bias->dtype, run);
    w->vectors->transpose(by_key, PITCH, by_query, PITCH, queries, keys);
    /* It is the stored value that hides a key, not the scaled one. */
    const float hiding = hiding_bias(bias->dtype), factor = bias_factor(pair->p);
    for (int j = 0; j < keys; j++) {
        const int first = j * PITCH, end = first + queries;
        for (int at = first; at < end; at++) scores[at] += factor * by_key[at];
        for (int at = first; at < end; at++)
            scores[at] = by_key[at] <= hiding ? -INFINITY : scores[at];
    }
}

static void apply_mask(float *scores, const tile_pair *pair) {
    const tfan_attn_matrix *mask = &pair->p->mask;
    for (int i = 0; i < pair->queries.count; i++) {
        const uint8_t *shows = (const uint8_t *)mask->data + offset_in(mask, pair, i, 0);
        for (int j = 0; j < pair->keys.count; j++) {
            /* An index, since a branch on a mask is often mispredicted. */
            const float choices[] = {-INFINITY, scores[j * PITCH + i]};
            scores[j * PITCH + i] = choices[shows[j * mask->key_stride] != 0];
        }
    }
}

/* Also hides what pads the pair to the tile's shape. */
static void apply_band(const score_tile *tile, const tile_pair *pair) {
    const int first = pair->queries.first, count = pair->queries.count;
    if (count == TILE && pair->keys.count == TILE && keys_in_band(pair, 0).end == TILE &&
        keys_in_band(pair, TILE - 1).begin == 0)
        return;
    const int width = (int)round_up(tile->queries, LINE);
    for (int j = 0; j < tile->keys; j++) {
        const int key = pair->keys.first + j;
        const int begin = clamp_int(band_query_begin(pair->s->band, key) - first, 0, count);
        const int end = clamp_int(band_query_end(pair->s->band, key) - first, 0, count);
        float *scores = tile->scores + j * PITCH;
        for (int i = 0; i < begin; i++) scores[i] = -INFINITY;
        for (int i = end; i < width; i++) scores[i] = -INFINITY;
    }
}

score_tile score_pair(const tile_worker *w, const tile_pair *pair, left_operand keys,
                      const float *queries) {
    const tfan_attn_params *p = pair->p;
    w->product(&(tile_product){w->scores, keys, queries, PITCH, pair->keys.count,
                               pair->queries.count, (int)p->dim, false});
    score_tile tile = {.scores = w->scores,
                       .keys = (int)round_up(pair->keys.count, w->pairs ? TILE_STEP : KEY_STEP),
                       .queries = (int)round_up(pair->queries.count, w->pairs ? TILE_STEP : 1),
                       .factor = p->scale,
                       .gain = dropout_gain(p),
                       .coarse = w->pairs != NULL};
    /* The softmax applies the scale where it can. A scale of 0 would turn -inf into NaN there. */
    if (p->softcap > 0 || p->slopes || p->bias.data || p->scale == 0) {
        apply_scale(w->scores, pair);
        tile.factor = 1;
    }
    if (p->softcap > 0) apply_softcap(w->scores, w->cap_slopes, pair);
    if (p->slopes) apply_alibi(w->scores, pair);
    if (p->bias.data) apply_bias(w, pair);
    if (p->mask.data) apply_mask(w->scores, pair);
    apply_band(&tile, pair);
    if (p->dropout > 0) {
        draw_kept(w->kept, pair);
        tile.kept = w->kept;
    }
    return tile;
}

void load_statistics(float to[TILE], const float *from, const tfan_attn_params *p,
                     row_span queries) {
    memset(to, 0, sizeof(float) * TILE);
    memcpy(to, from + stat_index(p, queries), sizeof(float) * queries.count);
}
