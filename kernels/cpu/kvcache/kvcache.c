#include "kvcache.h"

#include "cpu/common/elements.h"
#include "cpu/common/tasks.h"

static void run_move(const tfan_kvcache_params *p, row_move move) {
    memcpy(move.to, move.from, (size_t)move.width * dtype_bytes(p->dtype));
    if (move.pairs == 0) return;
    const tfan_kvcache_rotation *rotation = &p->rotation;
    float x[TFAN_KVCACHE_MAX_DIM], cosines[TFAN_KVCACHE_MAX_DIM / 2],
        sines[TFAN_KVCACHE_MAX_DIM / 2];
    widen(x, move.from, p->dtype, 2 * (int64_t)move.pairs);
    widen(cosines, element_at(rotation->cos, rotation->dtype, move.entry), rotation->dtype,
          move.pairs);
    widen(sines, element_at(rotation->sin, rotation->dtype, move.entry), rotation->dtype,
          move.pairs);
    for (int pair = 0; pair < move.pairs; pair++) {
        const rope_turn turn = turn_by(cosines[pair], sines[pair]);
        float *first = &x[pair_column(rotation->interleaved, move.pairs, pair, 0)];
        float *second = &x[pair_column(rotation->interleaved, move.pairs, pair, 1)];
        const float a = *first, b = *second;
        *first = turned(&turn, 0, a, b);
        *second = turned(&turn, 1, a, b);
    }
    narrow(move.to, p->dtype, x, 2 * (int64_t)move.pairs);
}

typedef struct {
    const tfan_kvcache_params *p;
    void *copies;
    const cached_sequence *sequence;
} cache_job;

static void run_job(const cache_job *job, int64_t rows, int64_t cols,
                    void (*run)(const void *job, int64_t row), const tfan_device *device) {
    if (rows > 0) run_rows(device, &(tfan_row_shape){.rows = rows, .cols = cols}, run, job);
}

static void append_row(const void *job, int64_t number) {
    const tfan_kvcache_params *p = ((const cache_job *)job)->p;
    const row_move move = new_row_move(p, number);
    if (move.to) run_move(p, move);
}

void kvcache_append_cpu(const tfan_kvcache_params *p, const tfan_device *device) {
    run_job(&(cache_job){.p = p}, new_rows(p), p->dim, append_row, device);
}

static void turn_query(const void *untyped, int64_t number) {
    const cache_job *job = untyped;
    run_move(job->p, query_move(job->p, number, job->copies));
}

void kvcache_turn_queries_cpu(const tfan_kvcache_params *p, void *copies,
                              const tfan_device *device) {
    run_job(&(cache_job){.p = p, .copies = copies}, turned_queries(p), p->dim, turn_query, device);
}

/* Gathered rows lie as [keys][kv_heads][a key, and then its value]. */
static int64_t gathered_width(const tfan_kvcache_params *p) { return p->dim + p->dim_v; }

int64_t kvcache_gather_cpu_bytes(const tfan_kvcache_params *p) {
    const int64_t seen = window_side(p->reach_left) + p->seq_q;
    const int64_t keys = p->layout.is_paged ? min_i64(slot_positions(&p->layout), seen) : 0;
    /* Past 2^40 rows no memory is enough, and the product would overflow. */
    return min_i64(keys * p->kv_heads, (int64_t)1 << 40) * gathered_width(p) *
           dtype_bytes(p->dtype);
}

static void gather_key(const void *untyped, int64_t key) {
    const cache_job *job = untyped;
    const tfan_kvcache_params *p = job->p;
    const cache_place at =
        place_of(&p->layout, job->sequence->slot, job->sequence->first + (int)key);
    const size_t bytes = dtype_bytes(p->dtype);
    for (int64_t head = 0; head < p->kv_heads; head++) {
        char *to =
            element_at(job->copies, p->dtype, (key * p->kv_heads + head) * gathered_width(p));
        memcpy(to, head_row(&p->k_cache, p->dtype, at.page, at.row, head), p->dim * bytes);
        memcpy(to + p->dim * bytes, head_row(&p->v_cache, p->dtype, at.page, at.row, head),
               p->dim_v * bytes);
    }
}

void kvcache_gather_cpu(const tfan_kvcache_params *p, const cached_sequence *s, void *memory,
                        tfan_attn_tensor *k, tfan_attn_tensor *v, const tfan_device *device) {
    if (!p->layout.is_paged) {
        *k = p->k_cache, *v = p->v_cache;
        k->data = head_row(k, p->dtype, s->slot, s->first, 0);
        v->data = head_row(v, p->dtype, s->slot, s->first, 0);
        return;
    }
    const int64_t width = gathered_width(p);
    *k = *v = (tfan_attn_tensor){memory, 0, p->kv_heads * width, width};
    v->data = element_at(memory, p->dtype, p->dim);
    run_job(&(cache_job){p, memory, s}, s->band.seq_k, k->seq_stride, gather_key, device);
}
