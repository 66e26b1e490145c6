/* Tiled attention in fp32, in memory linear in the sequence.
 *
 * A task holds one tile, transposed, and streams the other side's tiles past it. Scores are thus
 * [streamed][held], and each result is transpose(scores) . streamed. The forward and dq hold
 * queries; dk and dv hold keys. A task owns the rows that it writes, so results do not depend on
 * the number of threads. */
#include "attention_cpu.h"

#include <math.h>
#include <string.h>

#include "attention.h"
#include "elements.h"
#include "tasks.h"
#include "tile.h"

/* One worker's tiles. "qk" operands have `dim` columns; "vo" operands (v, dout) have `dim_v`. */
typedef struct {
    float held_qk[ATTN_MAX_DIM * TILE], held_vo[ATTN_MAX_DIM * TILE];
    float streamed_qk[TILE * ATTN_MAX_DIM], streamed_vo[TILE * ATTN_MAX_DIM];
    float result_qk[TILE * ATTN_MAX_DIM], result_vo[TILE * ATTN_MAX_DIM];
    float scores[TILE * TILE], dscores[TILE * TILE];
} worker_tiles;

typedef struct {
    const tfan_attn_params *fwd;
    const tfan_attn_bwd_params *bwd;
    worker_tiles *tiles;
    float *row_sums; /* [batch, heads, seq_q]: rowsum(dout * out) - dlse */
} attn_job;

/* Up to TILE consecutive rows of one head. */
typedef struct {
    int64_t batch, head;
    int first, count;
} row_span;

static int padded(int64_t dim) { return (int)round_up(dim, TILE_COLUMN_STEP); }

static row_span span_at(int64_t batch, int64_t head, int64_t first, int64_t end) {
    return (row_span){batch, head, (int)first, (int)min_i64(TILE, end - first)};
}

static int64_t span_count(int64_t batch, int64_t heads, int64_t seq) {
    return batch * heads * ceil_div(seq, TILE);
}

static row_span span_of_task(int64_t task, int64_t heads, int64_t seq) {
    const int64_t tiles = ceil_div(seq, TILE);
    return span_at(task / tiles / heads, task / tiles % heads, task % tiles * TILE, seq);
}

/* Where the span's queries are in lse and in the row sums. */
static int64_t stat_index(const tfan_attn_params *p, row_span queries) {
    return (queries.batch * p->heads + queries.head) * p->seq_q + queries.first;
}

static void *row_of(const tfan_attn_tensor *t, tfan_dtype dtype, row_span span, int row) {
    return element_at(t->data, dtype, attn_offset(t, span.batch, span.first + row, span.head));
}

static void clear_tile(float *tile, int64_t dim) {
    memset(tile, 0, sizeof(float) * TILE * padded(dim));
}

static void load_tile(float *tile, const tfan_attn_tensor *t, tfan_dtype dtype, row_span span,
                      int64_t dim) {
    if (span.count < TILE || dim < padded(dim)) clear_tile(tile, dim);
    for (int row = 0; row < span.count; row++)
        widen(tile + (int64_t)row * padded(dim), row_of(t, dtype, span, row), dtype, dim);
}

static void load_transposed(float *tile, const tfan_attn_tensor *t, tfan_dtype dtype, row_span span,
                            int64_t dim) {
    clear_tile(tile, dim);
    for (int row = 0; row < span.count; row++) {
        float values[ATTN_MAX_DIM];
        widen(values, row_of(t, dtype, span, row), dtype, dim);
        for (int i = 0; i < dim; i++) tile[i * TILE + row] = values[i];
    }
}

static void scale_row(float *tile, int row, int64_t dim, float factor) {
    for (int i = 0; i < dim; i++) tile[row * padded(dim) + i] *= factor;
}

static void store_tile(const tfan_attn_tensor *t, tfan_dtype dtype, row_span span, float *tile,
                       int64_t dim, float factor) {
    for (int row = 0; row < span.count; row++) {
        scale_row(tile, row, dim, factor);
        narrow(row_of(t, dtype, span, row), dtype, tile + (int64_t)row * padded(dim), dim);
    }
}

/* Turns one query's column of raw scores into exp(score - top) and returns their sum. `top` is the
 * largest score so far. */
static float exponentiate(float *column, int visible, int keys, float scale, float *top) {
    for (int64_t j = 0; j < visible; j++) {
        column[j * TILE] *= scale;
        if (column[j * TILE] > *top) *top = column[j * TILE];
    }
    const float shift = *top == -INFINITY ? 0 : *top;
    double sum = 0;
    for (int64_t j = 0; j < keys; j++) {
        column[j * TILE] = j < visible ? expf(column[j * TILE] - shift) : 0;
        sum += column[j * TILE];
    }
    return (float)sum;
}

static void fwd_task(const void *argument, int64_t task, int worker) {
    const attn_job *job = argument;
    const tfan_attn_params *p = job->fwd;
    worker_tiles *t = &job->tiles[worker];
    const attn_band band = attn_band_of(attn_window_of(p), (int)p->seq_q, (int)p->seq_k);
    const row_span queries = span_of_task(task, p->heads, p->seq_q);
    const int key_end = band_key_end(band, queries.first + queries.count - 1);

    float top[TILE];
    double sum[TILE] = {0};
    for (int i = 0; i < TILE; i++) top[i] = -INFINITY;
    load_transposed(t->held_qk, &p->q, p->dtype, queries, p->dim);
    clear_tile(t->result_vo, p->dim_v);

    for (int key = 0; key < key_end; key += TILE) {
        const row_span keys =
            span_at(queries.batch, queries.head / (p->heads / p->kv_heads), key, key_end);
        load_tile(t->streamed_qk, &p->k, p->dtype, keys, p->dim);
        load_tile(t->streamed_vo, &p->v, p->dtype, keys, p->dim_v);
        tile_product(t->scores, t->streamed_qk, padded(p->dim), t->held_qk, keys.count,
                     (int)p->dim);
        for (int i = 0; i < queries.count; i++) {
            const int visible =
                (int)min_i64(band_key_end(band, queries.first + i) - key, keys.count);
            const float old_top = top[i];
            const float added = exponentiate(t->scores + i, visible, keys.count, p->scale, &top[i]);
            if (top[i] != old_top) {
                const float decay = expf(old_top - top[i]);
                sum[i] *= decay;
                scale_row(t->result_vo, i, p->dim_v, decay);
            }
            sum[i] += added;
        }
        tile_add_transposed_product(t->result_vo, t->scores, t->streamed_vo, queries.count,
                                    padded(p->dim_v), keys.count);
    }

    for (int i = 0; i < queries.count; i++) {
        p->lse[stat_index(p, queries) + i] = (float)(top[i] + log(sum[i]));
        scale_row(t->result_vo, i, p->dim_v, sum[i] == 0 ? 0 : (float)(1 / sum[i]));
    }
    store_tile(&p->out, p->dtype, queries, t->result_vo, p->dim_v, 1);
}

static void row_sum_task(const void *argument, int64_t task, int worker) {
    const attn_job *job = argument;
    const tfan_attn_params *p = job->fwd;
    worker_tiles *t = &job->tiles[worker];
    const row_span queries = span_of_task(task, p->heads, p->seq_q);
    for (int i = 0; i < queries.count; i++) {
        const int64_t index = stat_index(p, queries) + i;
        widen(t->held_vo, row_of(&p->out, p->dtype, queries, i), p->dtype, p->dim_v);
        widen(t->streamed_vo, row_of(&job->bwd->dout, p->dtype, queries, i), p->dtype, p->dim_v);
        job->row_sums[index] = dot(t->held_vo, t->streamed_vo, p->dim_v) -
                               (job->bwd->dlse ? job->bwd->dlse[index] : 0);
    }
}

/* scores = P = exp(scale * q.k - lse) and dscores = P * (dout.v - row sum), for loaded operands. */
static void recompute_tile(const attn_job *job, worker_tiles *t, row_span queries, row_span keys,
                           bool holds_queries) {
    const tfan_attn_params *p = job->fwd;
    const int streamed = holds_queries ? keys.count : queries.count;
    const int query_step = holds_queries ? 1 : TILE, key_step = holds_queries ? TILE : 1;
    tile_product(t->scores, t->streamed_qk, padded(p->dim), t->held_qk, streamed, (int)p->dim);
    tile_product(t->dscores, t->streamed_vo, padded(p->dim_v), t->held_vo, streamed, (int)p->dim_v);
    for (int i = 0; i < queries.count; i++) {
        const float lse = p->lse[stat_index(p, queries) + i];
        const float row_sum = job->row_sums[stat_index(p, queries) + i];
        const int visible =
            lse == -INFINITY
                ? 0
                : band_key_end(attn_band_of(attn_window_of(p), (int)p->seq_q, (int)p->seq_k),
                               queries.first + i) -
                      keys.first;
        for (int j = 0; j < keys.count; j++) {
            const int at = i * query_step + j * key_step;
            t->scores[at] = j < visible ? expf(t->scores[at] * p->scale - lse) : 0;
            t->dscores[at] = j < visible ? t->scores[at] * (t->dscores[at] - row_sum) : 0;
        }
    }
}

static void dq_task(const void *argument, int64_t task, int worker) {
    const attn_job *job = argument;
    const tfan_attn_params *p = job->fwd;
    worker_tiles *t = &job->tiles[worker];
    const row_span queries = span_of_task(task, p->heads, p->seq_q);
    const int key_end = band_key_end(attn_band_of(attn_window_of(p), (int)p->seq_q, (int)p->seq_k),
                                     queries.first + queries.count - 1);

    load_transposed(t->held_qk, &p->q, p->dtype, queries, p->dim);
    load_transposed(t->held_vo, &job->bwd->dout, p->dtype, queries, p->dim_v);
    clear_tile(t->result_qk, p->dim);
    for (int key = 0; key < key_end; key += TILE) {
        const row_span keys =
            span_at(queries.batch, queries.head / (p->heads / p->kv_heads), key, key_end);
        load_tile(t->streamed_qk, &p->k, p->dtype, keys, p->dim);
        load_tile(t->streamed_vo, &p->v, p->dtype, keys, p->dim_v);
        recompute_tile(job, t, queries, keys, true);
        tile_add_transposed_product(t->result_qk, t->dscores, t->streamed_qk, queries.count,
                                    padded(p->dim), keys.count);
    }
    store_tile(&job->bwd->dq, p->dtype, queries, t->result_qk, p->dim, p->scale);
}

static void dk_dv_task(const void *argument, int64_t task, int worker) {
    const attn_job *job = argument;
    const tfan_attn_params *p = job->fwd;
    const tfan_attn_tensor *dk = &job->bwd->dk, *dv = &job->bwd->dv;
    worker_tiles *t = &job->tiles[worker];
    const row_span keys = span_of_task(task, p->kv_heads, p->seq_k);
    const int64_t group = p->heads / p->kv_heads;

    load_transposed(t->held_qk, &p->k, p->dtype, keys, p->dim);
    load_transposed(t->held_vo, &p->v, p->dtype, keys, p->dim_v);
    clear_tile(t->result_qk, p->dim);
    clear_tile(t->result_vo, p->dim_v);
    for (int64_t head = keys.head * group; head < (keys.head + 1) * group; head++) {
        for (int query = band_query_begin(
                 attn_band_of(attn_window_of(p), (int)p->seq_q, (int)p->seq_k), keys.first);
             query < p->seq_q; query += TILE) {
            const row_span queries = span_at(keys.batch, head, query, p->seq_q);
            load_tile(t->streamed_qk, &p->q, p->dtype, queries, p->dim);
            load_tile(t->streamed_vo, &job->bwd->dout, p->dtype, queries, p->dim_v);
            recompute_tile(job, t, queries, keys, false);
            if (dk->data)
                tile_add_transposed_product(t->result_qk, t->dscores, t->streamed_qk, keys.count,
                                            padded(p->dim), queries.count);
            if (dv->data)
                tile_add_transposed_product(t->result_vo, t->scores, t->streamed_vo, keys.count,
                                            padded(p->dim_v), queries.count);
        }
    }
    if (dk->data) store_tile(dk, p->dtype, keys, t->result_qk, p->dim, p->scale);
    if (dv->data) store_tile(dv, p->dtype, keys, t->result_vo, p->dim_v, 1);
}

size_t attn_fwd_cpu_workspace(const tfan_device *device) {
    return worker_count(device) * sizeof(worker_tiles);
}

void attn_fwd_cpu(const tfan_attn_params *p, const tfan_device *device, void *workspace) {
    const attn_job job = {.fwd = p, .tiles = workspace};
    run_tasks(device, span_count(p->batch, p->heads, p->seq_q), fwd_task, &job);
}

size_t attn_bwd_cpu_workspace(const tfan_attn_bwd_params *p, const tfan_device *device) {
    return attn_fwd_cpu_workspace(device) +
           sizeof(float) * p->fwd.batch * p->fwd.heads * p->fwd.seq_q;
}

void attn_bwd_cpu(const tfan_attn_bwd_params *p, const tfan_device *device, void *workspace) {
    worker_tiles *tiles = workspace;
    const attn_job job = {&p->fwd, p, tiles, (float *)(tiles + worker_count(device))};
    const int64_t query_tiles = span_count(p->fwd.batch, p->fwd.heads, p->fwd.seq_q);
    run_tasks(device, query_tiles, row_sum_task, &job);
    if (p->dq.data) run_tasks(device, query_tiles, dq_task, &job);
    if (p->dk.data || p->dv.data)
        run_tasks(device, span_count(p->fwd.batch, p->fwd.kv_heads, p->fwd.seq_k), dk_dv_task,
                  &job);
}
