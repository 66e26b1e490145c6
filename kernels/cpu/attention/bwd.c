/* The backward computes the weights again. With P = exp(score - lse), and D = 0 for a dropped
 * weight, else dropout's gain:
 *
 *     dscore = P * (D * dout.v - row sum)        row sum = dout.out - dlse
 *     dv = transpose(P * D) . dout               dbias = dscore, summed where it broadcasts
 *     dq = scale * (dscore * cap') . k           dk = scale * transpose(dscore * cap') . q
 *
 * A task owns what it writes. Given enough key heads, it takes a whole one, and makes dq, dk and dv
 * with five products for each pair of tiles. Otherwise one pass over spans of queries makes dq and
 * one over spans of keys makes dk and dv, with seven. Both ways add the same products in the same
 * order, so they give the same bits. dbias has a pass of its own. */
#include <math.h>
#include <string.h>

#include "attention.h"
#include "scores.h"
#include "shared/attention_remainder.h"

typedef struct {
    worker_pool pool;
    const tfan_attn_bwd_params *bwd;
    float *row_sums;  /* laid out like lse; set for real queries */
    int64_t key_room; /* how many keys' dk and dv a worker can sum */
} bwd_job;

/* One tile of queries. The rooms have q and dout. */
typedef struct {
    tile_room transposed, as_right;
    float *dq; /* [dim][query] */
    float lse[TILE], row_sums[TILE];
} held_queries;

typedef struct {
    tile_worker w;
    const bwd_job *job;
    float *dscores;
    double *dbias; /* [TILE][TILE] */
    held_queries held[SPAN_TILES];
    float *dk, *dv; /* [key][dim], for the task's keys */
} bwd_worker;

/* Which gradients a walk over tiles makes. */
typedef struct {
    bool dq, dk, dv;
} goals;

static size_t bwd_worker_bytes(const tfan_attn_params *p, int64_t key_room) {
    return worker_bytes(p, 3, 3 * SPAN_TILES) +
           sizeof(float) * key_room * (row_pitch(p->dim) + row_pitch(p->dim_v));
}

static bwd_worker start_bwd_worker(const bwd_job *job, int number) {
    bwd_worker b = {.w = start_worker(&job->pool, number), .job = job};
    b.dscores = claim_tile(&b.w);
    b.dbias = (double *)claim_tile(&b.w);
    claim_tile(&b.w); /* doubles take two */
    for (int n = 0; n < SPAN_TILES; n++) {
        b.held[n].transposed = claim_room(&b.w);
        b.held[n].as_right = claim_room(&b.w);
        b.held[n].dq = claim_room(&b.w).qk;
    }
    b.dk = b.w.unclaimed;
    b.dv = b.dk + job->key_room * row_pitch(job->pool.p->dim);
    return b;
}

static void row_sum_span(const void *argument, int worker, const sequence *s, row_span queries) {
    (void)worker, (void)s;
    const bwd_job *job = argument;
    const tfan_attn_params *p = job->pool.p;
    const vector_kernels *vectors = job->pool.path.vectors;
    for (int i = 0; i < queries.count; i++) {
        const int64_t index = stat_index(p, queries) + i;
        float out[TFAN_ATTN_MAX_DIM], dout[TFAN_ATTN_MAX_DIM];
        vectors->widen(out, row_of(&p->out, p->dtype, queries, i), p->dtype, p->dim_v);
        if (p->remainder)
            add_remainders(out, p->remainder + index * remainder_row_bytes((int)p->dim_v), 0,
                           (int)p->dim_v, p->dtype);
        vectors->widen(dout, row_of(&job->bwd->dout, p->dtype, queries, i), p->dtype, p->dim_v);
        job->row_sums[index] =
            vectors->dot(out, dout, p->dim_v) - (job->bwd->dlse ? job->bwd->dlse[index] : 0);
    }
}

static void hold_queries(const bwd_worker *b, held_queries *held, row_span queries, goals wanted) {
    const tile_worker *w = &b->w;
    const tfan_attn_params *p = w->p;
    load_rows(w, w->rows.qk, &p->q, queries, p->dim);
    load_rows(w, w->rows.vo, &b->job->bwd->dout, queries, p->dim_v);
    transpose_rows(w, held->transposed.qk, w->rows.qk, queries.count, p->dim);
    transpose_rows(w, held->transposed.vo, w->rows.vo, queries.count, p->dim_v);
    if (wanted.dk) copy_as_right(w, held->as_right.qk, w->rows.qk, queries.count, p->dim);
    if (wanted.dv) copy_as_right(w, held->as_right.vo, w->rows.vo, queries.count, p->dim_v);
    if (wanted.dq) clear_transposed(held->dq, p->dim);
    load_statistics(held->lse, p->lse, p, queries);
    load_statistics(held->row_sums, b->job->row_sums, p, queries);
}

typedef struct {
    left_operand k, v;
} loaded_keys;

static loaded_keys load_keys(const tile_worker *w, row_span keys) {
    return (loaded_keys){load_rows(w, w->rows.qk, &w->p->k, keys, w->p->dim),
                         load_rows(w, w->rows.vo, &w->p->v, keys, w->p->dim_v)};
}

/* The bias joins after the cap, so its gradient leaves cap' out. */
typedef enum { NO_DSCORES, DSCORES, DSCORES_THROUGH_CAP } dscore_kind;

/* Leaves P, or 0 where dropped, in the worker's scores. */
static score_tile recompute_pair(const bwd_worker *b, const tile_pair *pair, loaded_keys keys,
                                 const held_queries *held, dscore_kind kind) {
    const tile_worker *w = &b->w;
    const score_tile tile = score_pair(w, pair, keys.k, held->transposed.qk);
    if (kind != NO_DSCORES)
        w->product(&(tile_product){b->dscores, keys.v, held->transposed.vo, PITCH, pair->keys.count,
                                   pair->queries.count, (int)w->p->dim_v, false});
    const bool capped = kind == DSCORES_THROUGH_CAP && w->p->softcap > 0;
    const score_gradient gradient = {b->dscores, held->row_sums, capped ? w->cap_slopes : NULL};
    w->vectors->recompute_weights(&tile, held->lse, kind != NO_DSCORES ? &gradient : NULL);
    return tile;
}

/* sums[key][dim] += weights[key][query] . rows[query][dim] */
static void add_to_keys(const tile_worker *w, float *sums, const tile_pair *pair,
                        left_operand weights, const float *rows, int64_t dim) {
    w->product(&(tile_product){sums, weights, rows, row_pitch(dim), pair->keys.count, (int)dim,
                               pair->queries.count, true});
}

/* Writes dq for a span of queries, and adds its share to the sums for `keys`. */
static void visit_queries(bwd_worker *b, const sequence *s, row_span queries, row_span keys,
                          goals wanted) {
    const tile_worker *w = &b->w;
    const tfan_attn_params *p = w->p;
    key_walk walk = {p, s, queries, .keys = keys};
    bool more = next_keys(&walk);
    if (!more && !wanted.dq) return;
    for (int n = 0; n * TILE < queries.count; n++)
        hold_queries(b, &b->held[n], tile_of(queries, n), wanted);

    const dscore_kind kind = wanted.dq || wanted.dk ? DSCORES_THROUGH_CAP : NO_DSCORES;
    for (; more; more = next_keys(&walk)) {
        const loaded_keys loaded = load_keys(w, walk.tile);
        const left_operand k_transposed =
            wanted.dq ? transposed_left(w, w->rows.qk, walk.tile.count, p->dim) : loaded.k;
        const int64_t key = walk.tile.first - keys.first;
        for (int i = 0; i < walk.count; i++) {
            const tile_pair *pair = &walk.pairs[i];
            const held_queries *held = &b->held[walk.numbers[i]];
            const score_tile tile = recompute_pair(b, pair, loaded, held, kind);
            if (wanted.dv)
                add_to_keys(w, b->dv + key * row_pitch(p->dim_v), pair,
                            weights_as_left(w, w->scores, &tile), held->as_right.vo, p->dim_v);
            if (wanted.dk)
                add_to_keys(w, b->dk + key * row_pitch(p->dim), pair,
                            weights_as_left(w, b->dscores, &tile), held->as_right.qk, p->dim);
            if (wanted.dq)
                w->product(&(tile_product){
                    held->dq, k_transposed, weights_as_right(w, b->dscores, &tile), PITCH,
                    (int)p->dim, pair->queries.count, pair->keys.count, true});
        }
    }
    for (int n = 0; wanted.dq && n < tile_count(queries); n++)
        store_transposed(w, &b->job->bwd->dq, tile_of(queries, n), b->held[n].dq, p->dim, p->scale);
}

/* Visits every query of the keys' group of heads, and writes dk and dv. */
static void visit_keys(bwd_worker *b, const sequence *s, row_span keys, bool with_dq) {
    const tfan_attn_params *p = b->w.p;
    const tfan_attn_bwd_params *bwd = b->job->bwd;
    const goals wanted = {with_dq, bwd->dk.data != NULL, bwd->dv.data != NULL};
    const int group = (int)(p->heads / p->kv_heads), height = SPAN_TILES * TILE;
    const size_t column_bytes = sizeof(float) * round_up(keys.count, TILE_STEP);
    if (wanted.dk) memset(b->dk, 0, column_bytes * row_pitch(p->dim));
    if (wanted.dv) memset(b->dv, 0, column_bytes * row_pitch(p->dim_v));
    for (int head = keys.head * group; head < (keys.head + 1) * group && p->seq_q > 0; head++)
        for (int query = 0; query < s->queries.room; query += height)
            visit_queries(b, s, part_of(all_rows(s, s->queries, head), query, height), keys,
                          wanted);
    if (wanted.dk) store_rows(&b->w, &bwd->dk, keys, b->dk, p->dim, p->scale);
    if (wanted.dv) store_rows(&b->w, &bwd->dv, keys, b->dv, p->dim_v, dropout_gain(p));
}

static void dq_span(const void *job, int worker, const sequence *s, row_span queries) {
    bwd_worker b = start_bwd_worker(job, worker);
    const row_span keys = all_rows(s, s->keys, kv_head_of(b.w.p, queries.head));
    visit_queries(&b, s, queries, keys, (goals){.dq = true});
    finish_worker(&b.w);
}

static void dk_dv_span(const void *job, int worker, const sequence *s, row_span keys) {
    bwd_worker b = start_bwd_worker(job, worker);
    visit_keys(&b, s, keys, false);
    finish_worker(&b.w);
}

/* One key head of one sequence, or of a whole packed batch and the padding around it. */
static void whole_head_task(const void *job, int64_t task, int worker) {
    bwd_worker b = start_bwd_worker(job, worker);
    const tfan_attn_params *p = b.w.p;
    const int first = attn_is_packed(p) ? -1 : (int)(task / p->kv_heads);
    const int last = attn_is_packed(p) ? (int)p->batch : first;
    for (int number = first; number <= last; number++) {
        const sequence s = sequence_of(p, number);
        visit_keys(&b, &s, all_rows(&s, s.keys, (int)(task % p->kv_heads)), true);
    }
    finish_worker(&b.w);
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
static void add_to_dbias(bwd_worker *b, const sequence *s, int head, share queries, share keys) {
    tile_pair pair = {.p = b->w.p, .s = s};
    for (int query = queries.begin; query < queries.end; query += TILE) {
        pair.queries = real_rows(s, s->queries, head, query, queries.end);
        for (int key = keys.begin; key < keys.end; key += TILE) {
            pair.keys = real_rows(s, s->keys, kv_head_of(pair.p, head), key, keys.end);
            if (!any_visible(&pair)) continue;
            hold_queries(b, b->held, pair.queries, (goals){0});
            recompute_pair(b, &pair, load_keys(&b->w, pair.keys), b->held, DSCORES);
            for (int i = 0; i < pair.queries.count; i++)
                for (int j = 0; j < pair.keys.count; j++)
                    b->dbias[(queries.cells > 1 ? i * TILE : 0) + (keys.cells > 1 ? j : 0)] +=
                        b->dscores[j * PITCH + i];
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
    const tfan_attn_params *p = job->pool.p;
    const tfan_attn_matrix *dbias = &job->bwd->dbias;
    bwd_worker b = start_bwd_worker(job, worker);
    const share keys = take_share(&task, dbias->key_stride, p->seq_k, TILE);
    const share queries = take_share(&task, dbias->query_stride, p->seq_q, TILE);
    const share heads = take_share(&task, dbias->head_stride, p->heads, 1);
    const share batch = take_share(&task, dbias->batch_stride, p->batch, 1);

    memset(b.dbias, 0, sizeof(double) * queries.cells * TILE);
    const bool has_scores = p->heads > 0 && p->seq_q > 0 && p->seq_k > 0;
    for (int number = batch.begin; number < batch.end && has_scores; number++) {
        const sequence s = sequence_of(p, number);
        for (int head = heads.begin; head < heads.end; head++)
            add_to_dbias(&b, &s, head, queries, keys);
    }
    float *corner = (float *)dbias->data +
                    attn_matrix_offset(dbias, batch.begin, heads.begin, queries.begin, keys.begin);
    for (int i = 0; i < queries.cells; i++)
        for (int j = 0; j < keys.cells; j++)
            corner[attn_matrix_offset(dbias, 0, 0, i, j)] =
                (float)(b.dbias[i * TILE + j] * bias_factor(p));
    finish_worker(&b.w);
}

/* The sink is a key whose value is 0, so its dscore is -P * row sum. */
static void dsink_task(const void *argument, int64_t head, int worker) {
    (void)worker;
    const bwd_job *job = argument;
    const tfan_attn_params *p = job->pool.p;
    const float sink = p->sink[head];
    double sum = 0;
    for (int number = 0; number < p->batch && p->seq_q > 0 && sink != -INFINITY; number++) {
        const sequence s = sequence_of(p, number);
        const int64_t first = stat_index(p, real_rows(&s, s.queries, (int)head, 0, 0));
        for (int64_t index = first; index < first + s.queries.length; index++)
            sum -= exp((double)sink - p->lse[index]) * job->row_sums[index];
    }
    job->bwd->dsink[head] = (float)sum;
}

static int64_t key_head_count(const tfan_attn_params *p) {
    return attn_tensor_batch(p) * p->kv_heads;
}

/* Whether rounds of whole heads, with idle workers in the last, cost less than two passes. With no
 * more workers than heads, their sums are at most one fp32 copy of dk and dv. */
static bool takes_whole_heads(const tfan_attn_bwd_params *p, const tfan_device *device) {
    const int64_t heads = key_head_count(&p->fwd), workers = worker_count(device);
    return p->dq.data && (p->dk.data || p->dv.data) && p->fwd.seq_k > 0 && heads >= workers &&
           5 * round_up(heads, workers) <= 7 * heads;
}

static int64_t key_room(const tfan_attn_bwd_params *p, const tfan_device *device) {
    return takes_whole_heads(p, device) ? round_up(p->fwd.seq_k, TILE) : SPAN_TILES * TILE;
}

size_t attn_bwd_cpu_workspace(const tfan_attn_bwd_params *p, const tfan_device *device) {
    return worker_count(device) * bwd_worker_bytes(&p->fwd, key_room(p, device)) +
           sizeof(float) * attn_tensor_batch(&p->fwd) * p->fwd.heads * p->fwd.seq_q;
}

void attn_bwd_cpu(const tfan_attn_bwd_params *p, const tfan_device *device, void *workspace) {
    const tfan_attn_params *fwd = &p->fwd;
    const int64_t keys = key_room(p, device);
    const worker_pool pool = {fwd, chosen_path(), workspace, bwd_worker_bytes(fwd, keys)};
    float *row_sums = (float *)(pool.memory + worker_count(device) * pool.worker_bytes);
    const bwd_job job = {pool, p, row_sums, keys};
    run_spans(fwd, device, QUERY_TILES, row_sum_span, &job);
    if (takes_whole_heads(p, device)) {
        run_tasks(device, key_head_count(fwd), whole_head_task, &job);
    } else {
        if (p->dq.data) run_spans(fwd, device, QUERY_TILES, dq_span, &job);
        if (p->dk.data || p->dv.data) run_spans(fwd, device, KEY_TILES, dk_dv_span, &job);
    }
    if (p->dbias.data) run_tasks(device, dbias_task_count(fwd, &p->dbias), dbias_task, &job);
    if (p->dsink) run_tasks(device, fwd->heads, dsink_task, &job);
}
