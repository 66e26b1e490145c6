/* The backward: one pass for each owner of results, each of which computes the weights again. With
 * P = exp(score - lse), and D = 0 for a dropped weight, else dropout's gain:
 *
 *     dscore = P * (D * dout.v - row sum)        row sum = dout.out - dlse
 *     dv = transpose(P * D) . dout               dbias = dscore, summed where it broadcasts
 *     dq = scale * (dscore * cap') . k           dk = scale * transpose(dscore * cap') . q */
#include <math.h>
#include <string.h>

#include "attention_cpu.h"
#include "attention_dropout.h"
#include "elements.h"
#include "tasks.h"

typedef struct {
    const tfan_attn_params *fwd;
    const tfan_attn_bwd_params *bwd;
    worker_tiles *tiles;
    float *row_sums; /* laid out like lse; set for real queries */
} bwd_job;

static void row_sum_tile(const void *argument, int worker, const sequence *s, row_span queries) {
    (void)s;
    const bwd_job *job = argument;
    const tfan_attn_params *p = job->fwd;
    worker_tiles *t = &job->tiles[worker];
    for (int i = 0; i < queries.count; i++) {
        const int64_t index = stat_index(p, queries) + i;
        widen(t->held_vo, row_of(&p->out, p->dtype, queries, i), p->dtype, p->dim_v);
        widen(t->streamed_vo, row_of(&job->bwd->dout, p->dtype, queries, i), p->dtype, p->dim_v);
        job->row_sums[index] = dot(t->held_vo, t->streamed_vo, p->dim_v) -
                               (job->bwd->dlse ? job->bwd->dlse[index] : 0);
    }
}

/* The pass for dk and dv holds keys; the others hold queries. */
typedef enum { FOR_DQ, FOR_DK_DV, FOR_DBIAS } pass;

/* Loads the streamed side. Leaves dscore * cap' in dscores, or dscore alone for dbias, since the
 * bias joins after the cap. For dv it leaves P * D in scores. */
static void recompute_tile(const bwd_job *job, worker_tiles *t, const tile_pair *pair, pass goal) {
    const tfan_attn_params *p = job->fwd;
    const bool holds_keys = goal == FOR_DK_DV, through_cap = p->softcap > 0 && goal != FOR_DBIAS;
    const row_span streamed = holds_keys ? pair->queries : pair->keys;
    const int held_count = holds_keys ? pair->keys.count : pair->queries.count;
    const int64_t query_step = holds_keys ? TILE : 1, key_step = holds_keys ? 1 : TILE;
    load_tile(t->streamed_qk, holds_keys ? &p->q : &p->k, p->dtype, streamed, p->dim);
    load_tile(t->streamed_vo, holds_keys ? &job->bwd->dout : &p->v, p->dtype, streamed, p->dim_v);
    tile_product(t->scores, t->streamed_qk, tile_width(p->dim), t->held_qk, streamed.count,
                 held_count, (int)p->dim);
    tile_product(t->dscores, t->streamed_vo, tile_width(p->dim_v), t->held_vo, streamed.count,
                 held_count, (int)p->dim_v);
    const float gain = draw_kept(t->kept, pair);

    const int count = pair->keys.count;
    for (int i = 0; i < pair->queries.count; i++) {
        const int64_t index = stat_index(p, pair->queries) + i;
        const float row_sum = job->row_sums[index];
        float *scores = t->scores + i * query_step, *dscores = t->dscores + i * query_step;
        float weights[TILE], cap_slopes[TILE];
        score_query(weights, cap_slopes, pair, i, scores, key_step);
        exponentiate(weights, count, p->lse[index]);
        if (p->dropout > 0)
            for (int j = 0; j < count; j++) dscores[j * key_step] *= gain * (float)t->kept[i][j];
        /* Exactly 0 for a hidden key: the dlse of a query that sees none may be NaN. */
        for (int j = 0; j < count; j++)
            dscores[j * key_step] =
                weights[j] == 0 ? 0 : weights[j] * (dscores[j * key_step] - row_sum);
        if (through_cap)
            for (int j = 0; j < count; j++) dscores[j * key_step] *= cap_slopes[j];
        if (holds_keys)
            for (int j = 0; j < count; j++) scores[j] = weights[j] * gain * (float)t->kept[i][j];
    }
}

static void hold_queries(const bwd_job *job, worker_tiles *t, row_span queries) {
    const tfan_attn_params *p = job->fwd;
    load_transposed(t->held_qk, &p->q, p->dtype, queries, p->dim);
    load_transposed(t->held_vo, &job->bwd->dout, p->dtype, queries, p->dim_v);
}

static void dq_tile(const void *argument, int worker, const sequence *s, row_span queries) {
    const bwd_job *job = argument;
    const tfan_attn_params *p = job->fwd;
    worker_tiles *t = &job->tiles[worker];

    hold_queries(job, t, queries);
    clear_tile(t->result_qk, p->dim);
    for (tile_pair pair = {p, s, .queries = queries}; next_keys(&pair);) {
        recompute_tile(job, t, &pair, FOR_DQ);
        tile_add_transposed_product(t->result_qk, t->dscores, t->streamed_qk, queries.count,
                                    tile_width(p->dim), pair.keys.count);
    }
    store_tile(&job->bwd->dq, p->dtype, queries, t->result_qk, p->dim, p->scale);
}

static void dk_dv_tile(const void *argument, int worker, const sequence *s, row_span keys) {
    const bwd_job *job = argument;
    const tfan_attn_params *p = job->fwd;
    const tfan_attn_tensor *dk = &job->bwd->dk, *dv = &job->bwd->dv;
    worker_tiles *t = &job->tiles[worker];
    const int group = (int)(p->heads / p->kv_heads);

    load_transposed(t->held_qk, &p->k, p->dtype, keys, p->dim);
    load_transposed(t->held_vo, &p->v, p->dtype, keys, p->dim_v);
    clear_tile(t->result_qk, p->dim);
    clear_tile(t->result_vo, p->dim_v);
    for (int head = keys.head * group; head < (keys.head + 1) * group; head++) {
        for (tile_pair pair = {p, s, .keys = keys}; next_queries(&pair, head);) {
            recompute_tile(job, t, &pair, FOR_DK_DV);
            if (dk->data)
                tile_add_transposed_product(t->result_qk, t->dscores, t->streamed_qk, keys.count,
                                            tile_width(p->dim), pair.queries.count);
            if (dv->data)
                tile_add_transposed_product(t->result_vo, t->scores, t->streamed_vo, keys.count,
                                            tile_width(p->dim_v), pair.queries.count);
        }
    }
    if (dk->data) store_tile(dk, p->dtype, keys, t->result_qk, p->dim, p->scale);
    if (dv->data) store_tile(dv, p->dtype, keys, t->result_vo, p->dim_v, 1);
}

/* A task's share of one dimension of the scores: it sums over those from `begin` up to `end`, into
 * `cells` elements of dbias. */
typedef struct {
    int begin, end, cells;
} share;

/* A dimension that dbias broadcasts over is one task's; any other is cut into shares of `step`. */
static int64_t share_count(int64_t stride, int64_t size, int step) {
    return stride ? ceil_div(size, step) : 1;
}

/* Takes this dimension's digit off the task's number. */
static share take_share(int64_t *task, int64_t stride, int64_t size, int step) {
    if (stride == 0) return (share){0, (int)size, 1};
    const int64_t count = share_count(stride, size, step), begin = *task % count * step;
    const int64_t end = min_i64(begin + step, size);
    *task /= count;
    return (share){(int)begin, (int)end, (int)(end - begin)};
}

/* Adds one head of one sequence to the worker's sums. */
static void add_to_dbias(const bwd_job *job, worker_tiles *t, const sequence *s, int head,
                         share queries, share keys) {
    tile_pair pair = {.p = job->fwd, .s = s};
    for (int query = queries.begin; query < queries.end; query += TILE) {
        pair.queries = real_rows(s, s->queries, head, query, queries.end);
        for (int key = keys.begin; key < keys.end; key += TILE) {
            pair.keys = real_rows(s, s->keys, kv_head_of(job->fwd, head), key, keys.end);
            if (!any_visible(&pair)) continue;
            hold_queries(job, t, pair.queries);
            recompute_tile(job, t, &pair, FOR_DBIAS);
            for (int i = 0; i < pair.queries.count; i++)
                for (int j = 0; j < pair.keys.count; j++)
                    t->dbias[queries.cells > 1 ? i : 0][keys.cells > 1 ? j : 0] +=
                        t->dscores[j * TILE + i];
        }
    }
}

static int64_t dbias_task_count(const tfan_attn_params *p, const tfan_attn_matrix *dbias) {
    return share_count(dbias->batch_stride, p->batch, 1) *
           share_count(dbias->head_stride, p->heads, 1) *
           share_count(dbias->query_stride, p->seq_q, TILE) *
           share_count(dbias->key_stride, p->seq_k, TILE);
}

static void dbias_task(const void *argument, int64_t task, int worker) {
    const bwd_job *job = argument;
    const tfan_attn_params *p = job->fwd;
    const tfan_attn_matrix *dbias = &job->bwd->dbias;
    worker_tiles *t = &job->tiles[worker];
    const share keys = take_share(&task, dbias->key_stride, p->seq_k, TILE);
    const share queries = take_share(&task, dbias->query_stride, p->seq_q, TILE);
    const share heads = take_share(&task, dbias->head_stride, p->heads, 1);
    const share batch = take_share(&task, dbias->batch_stride, p->batch, 1);

    memset(t->dbias, 0, queries.cells * sizeof t->dbias[0]);
    for (int number = batch.begin; number < batch.end; number++) {
        const sequence s = sequence_of(p, number);
        for (int head = heads.begin; head < heads.end; head++)
            add_to_dbias(job, t, &s, head, queries, keys);
    }
    float *corner = (float *)dbias->data +
                    attn_matrix_offset(dbias, batch.begin, heads.begin, queries.begin, keys.begin);
    for (int i = 0; i < queries.cells; i++)
        for (int j = 0; j < keys.cells; j++)
            corner[attn_matrix_offset(dbias, 0, 0, i, j)] =
                (float)(t->dbias[i][j] * bias_factor(p));
}

/* The sink is a key whose value is 0, so its dscore is -P * row sum. */
static void dsink_task(const void *argument, int64_t head, int worker) {
    (void)worker;
    const bwd_job *job = argument;
    const tfan_attn_params *p = job->fwd;
    const float sink = p->sink[head];
    double sum = 0;
    for (int number = 0; number < p->batch && sink != -INFINITY; number++) {
        const sequence s = sequence_of(p, number);
        const int64_t first = stat_index(p, real_rows(&s, s.queries, (int)head, 0, 0));
        for (int64_t index = first; index < first + s.queries.length; index++)
            sum -= exp((double)sink - p->lse[index]) * job->row_sums[index];
    }
    job->bwd->dsink[head] = (float)sum;
}

size_t attn_bwd_cpu_workspace(const tfan_attn_bwd_params *p, const tfan_device *device) {
    return attn_fwd_cpu_workspace(device) +
           sizeof(float) * attn_tensor_batch(&p->fwd) * p->fwd.heads * p->fwd.seq_q;
}

void attn_bwd_cpu(const tfan_attn_bwd_params *p, const tfan_device *device, void *workspace) {
    worker_tiles *tiles = workspace;
    const bwd_job job = {&p->fwd, p, tiles, (float *)(tiles + worker_count(device))};
    run_tiles(&p->fwd, device, QUERY_TILES, row_sum_tile, &job);
    if (p->dq.data) run_tiles(&p->fwd, device, QUERY_TILES, dq_tile, &job);
    if (p->dk.data || p->dv.data) run_tiles(&p->fwd, device, KEY_TILES, dk_dv_tile, &job);
    if (p->dbias.data) run_tasks(device, dbias_task_count(&p->fwd, &p->dbias), dbias_task, &job);
    if (p->dsink) run_tasks(device, p->fwd.heads, dsink_task, &job);
}
