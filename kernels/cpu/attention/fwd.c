/* The forward: a task holds a span of queries and keeps a running softmax over their keys. */
#include <math.h>
#include <string.h>

#include "attention.h"
#include "scores.h"
#include "shared/attention_remainder.h"

/* One tile of queries. */
typedef struct {
    float *q, *out; /* [dim][query] */
    running_softmax softmax;
} held_queries;

static void hold_queries(tile_worker *w, held_queries *held, row_span queries) {
    const tfan_attn_params *p = w->p;
    const tile_room room = claim_room(w);
    held->q = room.qk;
    held->out = room.vo;
    if (queries.count == 0) return;
    load_rows(w, w->rows.qk, &p->q, queries, p->dim);
    transpose_rows(w, held->q, w->rows.qk, queries.count, p->dim);
    clear_transposed(held->out, p->dim_v);
    /* The sink is each row's first logit. */
    const float sink = p->sink ? p->sink[queries.head] : -INFINITY;
    for (int i = 0; i < TILE; i++) {
        held->softmax.top[i] = sink;
        held->softmax.sum[i] = sink != -INFINITY;
    }
}

static void add_keys(const tile_worker *w, const key_walk *walk, held_queries *all_held) {
    const tfan_attn_params *p = w->p;
    const left_operand k = load_rows(w, w->rows.qk, &p->k, walk->tile, p->dim);
    load_rows(w, w->rows.vo, &p->v, walk->tile, p->dim_v);
    const left_operand v = transposed_left(w, w->rows.vo, walk->tile.count, p->dim_v);
    for (int i = 0; i < walk->count; i++) {
        const tile_pair *pair = &walk->pairs[i];
        held_queries *held = &all_held[walk->numbers[i]];
        const score_tile tile = score_pair(w, pair, k, held->q);
        w->vectors->advance_softmax(&tile, &held->softmax, held->out, (int)p->dim_v);
        w->product(&(tile_product){held->out, v, weights_as_right(w, tile.scores, &tile), PITCH,
                                   (int)p->dim_v, pair->queries.count, pair->keys.count, true});
    }
}

/* Follows store_transposed, which leaves the unrounded rows in `paired`. */
static void store_remainders(const tile_worker *w, row_span queries) {
    const tfan_attn_params *p = w->p;
    const int dim = (int)p->dim_v, row_bytes = remainder_row_bytes(dim);
    int8_t *row = p->remainder + stat_index(p, queries) * row_bytes;
    for (int i = 0; i < queries.count; i++, row += row_bytes) {
        float rounded[TFAN_ATTN_MAX_DIM];
        w->vectors->widen(rounded, row_of(&p->out, p->dtype, queries, i), p->dtype, dim);
        write_remainders(row, dim, 0, dim, w->paired + i * row_pitch(dim), rounded, p->dtype);
    }
    memset(row, 0, (size_t)queries.padding * row_bytes);
}

static void write_results(const tile_worker *w, const held_queries *held, row_span queries) {
    const tfan_attn_params *p = w->p;
    const float gain = dropout_gain(p);
    float *lse = p->lse + stat_index(p, queries), factors[TILE];
    for (int i = 0; i < queries.count; i++) {
        const double sum = held->softmax.sum[i];
        lse[i] = (float)(held->softmax.top[i] + log(sum));
        factors[i] = sum == 0 ? 0 : (float)(gain / sum);
    }
    for (int i = 0; i < queries.padding; i++) lse[queries.count + i] = -INFINITY;
    for (int column = 0; column < p->dim_v; column++)
        for (int i = 0; i < queries.count; i++) held->out[column * PITCH + i] *= factors[i];
    store_transposed(w, &p->out, queries, held->out, p->dim_v, 1);
    if (p->remainder) store_remainders(w, queries);
}

/* A second walk over the keys, now that lse is known. */
static void write_probs(const tile_worker *w, key_walk walk, const held_queries *held) {
    const tfan_attn_params *p = w->p;
    memset(p->probs + stat_index(p, walk.queries) * p->seq_k, 0,
           sizeof(float) * (walk.queries.count + walk.queries.padding) * p->seq_k);
    while (next_keys(&walk)) {
        const left_operand k = load_rows(w, w->rows.qk, &p->k, walk.tile, p->dim);
        for (int n = 0; n < walk.count; n++) {
            const tile_pair *pair = &walk.pairs[n];
            score_tile tile = score_pair(w, pair, k, held[walk.numbers[n]].q);
            tile.coarse = false;
            float lse[TILE];
            load_statistics(lse, p->lse, p, pair->queries);
            w->vectors->recompute_weights(&tile, lse, NULL);
            float *probs = p->probs + stat_index(p, pair->queries) * p->seq_k + pair->keys.first;
            for (int i = 0; i < pair->queries.count; i++)
                for (int j = 0; j < pair->keys.count; j++)
                    probs[i * p->seq_k + j] = tile.scores[j * PITCH + i] * tile.gain;
        }
    }
}

static void fwd_span(const void *pool, int worker, const sequence *s, row_span queries) {
    tile_worker w = start_worker(pool, worker);
    const tfan_attn_params *p = w.p;
    const key_walk start = {p, s, queries,
                            .keys = all_rows(s, s->keys, kv_head_of(p, queries.head))};
    const int tiles = tile_count(queries);
    held_queries held[SPAN_TILES];
    for (int n = 0; n < tiles; n++) hold_queries(&w, &held[n], tile_of(queries, n));
    for (key_walk walk = start; next_keys(&walk);) add_keys(&w, &walk, held);
    for (int n = 0; n < tiles; n++) write_results(&w, &held[n], tile_of(queries, n));
    if (p->probs) write_probs(&w, start, held);
    finish_worker(&w);
}

size_t attn_fwd_cpu_workspace(const tfan_attn_params *p, const tfan_device *device) {
    return worker_count(device) * worker_bytes(p, 0, SPAN_TILES);
}

void attn_fwd_cpu(const tfan_attn_params *p, const tfan_device *device, void *workspace) {
    const worker_pool pool = {p, chosen_path(), workspace, worker_bytes(p, 0, SPAN_TILES)};
    run_spans(p, device, QUERY_TILES, fwd_span, &pool);
}
