/* The forward: a task holds a tile of queries and keeps a running softmax over their keys. */
#include <math.h>
#include <string.h>

#include "attention_cpu.h"
#include "attention_dropout.h"
#include "elements.h"
#include "tasks.h"

typedef struct {
    const tfan_attn_params *p;
    worker_tiles *tiles;
} fwd_job;

/* One query's largest logit so far, and its sum of exp(logit - top). */
typedef struct {
    float top;
    double sum;
} running_softmax;

/* scores[key][query] = q.k, for the held queries. */
static void multiply_by_keys(worker_tiles *t, const tile_pair *pair) {
    const tfan_attn_params *p = pair->p;
    load_tile(t->streamed_qk, &p->k, p->dtype, pair->keys, p->dim);
    tile_product(t->scores, t->streamed_qk, tile_width(p->dim), t->held_qk, pair->keys.count,
                 pair->queries.count, (int)p->dim);
}

/* Turns query i's products into weights relative to its new top, and rescales what it has summed.
 * Dropout comes after the sum, and its gain is left for the end. */
static void weigh_keys(worker_tiles *t, const tile_pair *pair, int i, running_softmax *row) {
    const int count = pair->keys.count;
    float scores[TILE], cap_slopes[TILE], top = row->top;
    score_query(scores, cap_slopes, pair, i, t->scores + i, TILE);
    for (int j = 0; j < count; j++) top = scores[j] > top ? scores[j] : top;
    if (top != row->top) {
        const float decay = expf(row->top - top);
        row->top = top;
        row->sum *= decay;
        scale_row(t->result_vo, i, pair->p->dim_v, decay);
    }
    exponentiate(scores, count, top);
    row->sum += total(scores, count);
    for (int j = 0; j < count; j++) t->scores[j * TILE + i] = scores[j] * (float)t->kept[i][j];
}

/* A second walk over the keys, now that lse is known. */
static void write_probs(const tfan_attn_params *p, worker_tiles *t, const sequence *s,
                        row_span queries) {
    const float *lse = p->lse + stat_index(p, queries);
    float *probs = p->probs + stat_index(p, queries) * p->seq_k;
    memset(probs, 0, sizeof(float) * (queries.count + queries.padding) * p->seq_k);
    for (tile_pair pair = {p, s, .queries = queries}; next_keys(&pair);) {
        multiply_by_keys(t, &pair);
        const float gain = draw_kept(t->kept, &pair);
        for (int i = 0; i < queries.count; i++) {
            float scores[TILE], cap_slopes[TILE];
            score_query(scores, cap_slopes, &pair, i, t->scores + i, TILE);
            exponentiate(scores, pair.keys.count, lse[i]);
            for (int j = 0; j < pair.keys.count; j++)
                probs[i * p->seq_k + pair.keys.first + j] = scores[j] * gain * (float)t->kept[i][j];
        }
    }
}

static void fwd_tile(const void *argument, int worker, const sequence *s, row_span queries) {
    const fwd_job *job = argument;
    const tfan_attn_params *p = job->p;
    worker_tiles *t = &job->tiles[worker];

    /* The sink is each row's first logit. */
    const float sink = p->sink ? p->sink[queries.head] : -INFINITY;
    running_softmax rows[TILE];
    for (int i = 0; i < queries.count; i++) rows[i] = (running_softmax){sink, sink != -INFINITY};
    load_transposed(t->held_qk, &p->q, p->dtype, queries, p->dim);
    clear_tile(t->result_vo, p->dim_v);

    float gain = 1;
    for (tile_pair pair = {p, s, .queries = queries}; next_keys(&pair);) {
        multiply_by_keys(t, &pair);
        gain = draw_kept(t->kept, &pair);
        for (int i = 0; i < queries.count; i++) weigh_keys(t, &pair, i, &rows[i]);
        load_tile(t->streamed_vo, &p->v, p->dtype, pair.keys, p->dim_v);
        tile_add_transposed_product(t->result_vo, t->scores, t->streamed_vo, queries.count,
                                    tile_width(p->dim_v), pair.keys.count);
    }

    float *lse = p->lse + stat_index(p, queries);
    for (int i = 0; i < queries.count; i++) {
        lse[i] = (float)(rows[i].top + log(rows[i].sum));
        scale_row(t->result_vo, i, p->dim_v, rows[i].sum == 0 ? 0 : (float)(gain / rows[i].sum));
    }
    for (int i = 0; i < queries.padding; i++) lse[queries.count + i] = -INFINITY;
    store_tile(&p->out, p->dtype, queries, t->result_vo, p->dim_v, 1);
    if (p->probs) write_probs(p, t, s, queries);
}

size_t attn_fwd_cpu_workspace(const tfan_device *device) {
    return worker_count(device) * sizeof(worker_tiles);
}

void attn_fwd_cpu(const tfan_attn_params *p, const tfan_device *device, void *workspace) {
    const fwd_job job = {p, workspace};
    run_tiles(p, device, QUERY_TILES, fwd_tile, &job);
}
