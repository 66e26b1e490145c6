/* Attention's four calls. */
#include <stdlib.h>

#include "harness.h"
#include "shared/attention.h"

static int by_value(const void *a, const void *b) {
    return *(const int32_t *)a - *(const int32_t *)b;
}

tfan_attn_sequences draw_sequences(int64_t batch, int64_t rows, bool packed, int step) {
    int32_t *offsets = packed ? dense(INPUT, INTS, batch + 1) : NULL;
    int32_t *lengths = one_in(2) ? dense(INPUT, INTS, batch) : NULL;
    for (int b = 0; offsets && b <= batch; b++)
        offsets[b] = (int32_t)(one_in(4) ? between(0, 1) * rows : between(0, rows / step) * step);
    if (offsets) qsort(offsets, batch + 1, sizeof *offsets, by_value);
    for (int b = 0; lengths && b < batch; b++)
        lengths[b] = (int32_t)between(0, offsets ? offsets[b + 1] - offsets[b] : rows);
    return (tfan_attn_sequences){offsets, lengths};
}

/* Values in range but out of order are the hardest: sequences then overlap. */
static void spoil_values(const int32_t *values, int64_t count, int64_t rows) {
    const int64_t odds = between(1, 3);
    for (int i = 0; values && i < count; i++)
        if (one_in(odds))
            ((int32_t *)values)[i] =
                (int32_t)ONE_OF(int64_t, wild(), between(-9, rows + 9), i % 2 * rows);
}

void spoil_sequences(const tfan_attn_sequences *s, int64_t batch, int64_t rows) {
    spoil_values(s->offsets, batch + 1, rows);
    spoil_values(s->lengths, batch, rows);
}

tfan_attn_tensor draw_tensor(role use, tfan_dtype dtype, extents shape) {
    int64_t strides[3];
    void *data = strided(use, dtype, shape, strides);
    return (tfan_attn_tensor){data, strides[0], strides[1], strides[2]};
}

static tfan_attn_tensor like_queries(role use, const tfan_attn_params *p, int64_t dim) {
    return draw_tensor(use, p->dtype,
                       (extents){3, {attn_tensor_batch(p), p->seq_q, p->heads}, dim, on_gpu});
}

static tfan_attn_tensor like_keys(role use, const tfan_attn_params *p, int64_t dim) {
    return draw_tensor(use, p->dtype,
                       (extents){3, {attn_tensor_batch(p), p->seq_k, p->kv_heads}, dim, on_gpu});
}

static int64_t query_count(const tfan_attn_params *p) {
    return attn_tensor_batch(p) * p->heads * p->seq_q;
}

static tfan_attn_matrix draw_matrix(const tfan_attn_params *p, int type) {
    const bool has_rows = one_in(2);
    const extents shape = {has_rows ? 3 : 4,
                           {p->batch, p->heads, p->seq_q, p->seq_k},
                           has_rows ? p->seq_k : 1,
                           has_rows && one_in(2)};
    int64_t strides[4] = {[3] = 1};
    void *data = strided(INPUT, type, shape, strides);
    return (tfan_attn_matrix){data, type, strides[0], strides[1], strides[2], strides[3]};
}

static tfan_attn_matrix draw_dbias(const tfan_attn_params *p) {
    const int64_t sizes[] = {p->batch, p->heads, p->seq_q, p->seq_k}, start = between(0, 3);
    int64_t strides[4] = {0}, count = 1;
    for (int i = 0; i < 4; i++) {
        const int64_t at = (start + 4 - i) % 4;
        if (one_in(3) && !(at == 3 && p->deterministic && on_gpu)) continue;
        strides[at] = max_i64(count, 1);
        count *= sizes[at];
    }
    return (tfan_attn_matrix){
        dense(OUTPUT, FLOATS, count), TFAN_F32, strides[0], strides[1], strides[2], strides[3]};
}

static int64_t draw_dim(void) {
    const int64_t dim =
        one_in(8) ? between(1, TFAN_ATTN_MAX_DIM) : between(1, one_in(3) ? 128 : 40);
    return on_gpu ? round_up(dim, 8) : dim;
}

static void draw_options(tfan_attn_params *p) {
    const bool is_dense = !attn_is_packed(p);
    if (is_dense && one_in(2)) p->mask = draw_matrix(p, BYTES);
    if (is_dense && one_in(2)) p->bias = draw_matrix(p, draw_dtype());
    p->bias_before_scale = one_in(2);
    if (one_in(3)) p->softcap = ONE_OF(float, 1e-40f, 5, 1e38f);
    if (one_in(3)) {
        p->slopes_batch_stride = one_in(2) ? p->heads : 0;
        p->slopes = dense(INPUT, FLOATS, (p->slopes_batch_stride ? p->batch : 1) * p->heads);
    }
    if (one_in(3)) {
        p->dropout = ONE_OF(float, 1e-9f, 0.3f, 1);
        p->seeds = dense(INPUT, LONGS, p->batch * p->heads);
    }
}

/* All but the results. */
static tfan_attn_params draw_problem(bool packed) {
    const int64_t kv_heads = draw_size(2), most_rows = packed || one_in(6) ? 300 : 70;
    const int64_t most_packed = one_in(3) ? 50 : 9; /* from about 20 on, a GPU has a short pack */
    tfan_attn_params p = {.batch = draw_size(packed ? most_packed : 2),
                          .seq_q = draw_size(most_rows),
                          .seq_k = draw_size(most_rows),
                          .heads = kv_heads * draw_size(2),
                          .kv_heads = kv_heads,
                          .dim = draw_dim(),
                          .dim_v = draw_dim(),
                          .dtype = on_gpu ? (tfan_dtype)between(TFAN_BF16, TFAN_F16) : draw_dtype(),
                          .scale = one_in(8) ? ONE_OF(float, 0, 1e-40f, 1e38f) : 0.2f,
                          .causal = one_in(2),
                          .deterministic = one_in(3),
                          .reach_left = one_in(3) ? ONE_OF(int64_t, 1, 70, INT64_MAX) : 0,
                          .reach_right = one_in(3) ? ONE_OF(int64_t, 1, 9, 1 << 29) : 0,
                          .fp8 = one_in(4),
                          .overlapped = one_in(4)};
    p.queries = draw_sequences(p.batch, p.seq_q, packed, 1);
    p.keys = draw_sequences(p.batch, p.seq_k, packed, 1);
    p.q = like_queries(INPUT, &p, p.dim);
    p.k = like_keys(INPUT, &p, p.dim);
    p.v = like_keys(INPUT, &p, p.dim_v);
    if (one_in(3)) p.sink = dense(INPUT, FLOATS, p.heads);
    if (one_in(4)) p.shifts = dense(INPUT, INTS, p.batch);
    if (one_in(2)) spoil_values(p.shifts, p.batch, p.seq_k);
    if (one_in(2)) draw_options(&p);
    return p;
}

/* One struct serves all four calls. */
typedef struct {
    tfan_attn_bwd_params bwd;
    tfan_attn_tensor rounded[3];
    uint8_t *keep;
} attention_args;

static tfan_status fwd(const void *p, const tfan_device *device, tfan_workspace workspace) {
    return tfan_attn_fwd(p, device, workspace);
}

static tfan_status fwd_query(const void *p, const tfan_device *device, size_t *bytes) {
    return tfan_attn_fwd_workspace(p, device, bytes);
}

static tfan_status bwd(const void *p, const tfan_device *device, tfan_workspace workspace) {
    return tfan_attn_bwd(p, device, workspace);
}

static tfan_status bwd_query(const void *p, const tfan_device *device, size_t *bytes) {
    return tfan_attn_bwd_workspace(p, device, bytes);
}

static tfan_status round_fp8(const void *p, const tfan_device *device, tfan_workspace unused) {
    (void)unused;
    return tfan_attn_round_fp8(p, p ? ((const attention_args *)p)->rounded : NULL, device);
}

static tfan_status dropout_mask(const void *p, const tfan_device *device, tfan_workspace unused) {
    (void)unused;
    return tfan_attn_dropout_mask(p, p ? ((const attention_args *)p)->keep : NULL, device);
}

static void draw_gradients(tfan_attn_bwd_params *b) {
    const tfan_attn_params *p = &b->fwd;
    b->dout = like_queries(INPUT, p, p->dim_v);
    if (one_in(3)) b->dlse = dense(INPUT, FLOATS, query_count(p));
    if (!one_in(5)) b->dq = like_queries(OUTPUT, p, p->dim);
    if (!one_in(5)) b->dk = like_keys(OUTPUT, p, p->dim);
    if (!one_in(5)) b->dv = like_keys(OUTPUT, p, p->dim_v);
    if (p->bias.data && !one_in(3)) b->dbias = draw_dbias(p);
    if (p->sink && one_in(2)) b->dsink = dense(OUTPUT, FLOATS, p->heads);
}

int8_t *draw_remainder(role use, int64_t rows, int64_t dim) {
    return aligned(use, BYTES, rows * tfan_attn_remainder_bytes(dim));
}

static api_call draw_call(attention_args *a) {
    tfan_attn_params *p = &a->bwd.fwd;
    if (one_in(10)) {
        a->keep = dense(OUTPUT, BYTES, query_count(p) * p->seq_k);
        return (api_call){a, dropout_mask, NULL};
    }
    if (one_in(10)) {
        a->rounded[0] = like_queries(OUTPUT, p, p->dim);
        a->rounded[1] = like_keys(OUTPUT, p, p->dim);
        a->rounded[2] = like_keys(OUTPUT, p, p->dim_v);
        return (api_call){a, round_fp8, NULL};
    }
    const role use = one_in(2) ? INPUT : OUTPUT;
    p->out = like_queries(use, p, p->dim_v);
    p->lse = dense(use, FLOATS, query_count(p));
    if (p->dtype != TFAN_F32 && one_in(2))
        p->remainder = draw_remainder(use, query_count(p), p->dim_v);
    if (use == INPUT) return draw_gradients(&a->bwd), (api_call){a, bwd, bwd_query};
    if (!attn_is_packed(p) && !p->shifts && one_in(4))
        p->probs = dense(OUTPUT, FLOATS, query_count(p) * p->seq_k);
    return (api_call){a, fwd, fwd_query};
}

static void refuse_sequences(api_call call, const tfan_attn_sequences *s, int batch, int rows) {
    int32_t *offsets = (int32_t *)s->offsets, *lengths = (int32_t *)s->lengths;
    const int b = (int)between(0, max_i64(batch - 1, 0));
    if (offsets) REFUSES(call, offsets[b], ONE_OF(int, -1, rows + 1, INT32_MIN, INT32_MAX));
    if (offsets && batch > 0) REFUSES(call, offsets[b + 1], offsets[b] - 1);
    if (!lengths || batch == 0) return;
    const int room = offsets ? offsets[b + 1] - offsets[b] : rows;
    REFUSES(call, lengths[b], ONE_OF(int, -1, room + 1, INT32_MIN, INT32_MAX));
}

static void refuse_problem(api_call call, tfan_attn_params *p) {
    REFUSES(call, p->batch, OUTSIDE(0, INT32_MAX));
    REFUSES(call, p->heads, OUTSIDE(0, INT32_MAX));
    REFUSES(call, p->seq_q, OUTSIDE(0, 1 << 29));
    REFUSES(call, p->seq_k, OUTSIDE(0, 1 << 29));
    if (attn_is_packed(p)) REFUSES(call, p->keys.offsets, NULL);
    if (!on_gpu) refuse_sequences(call, &p->queries, (int)p->batch, (int)p->seq_q);
    if (!on_gpu) refuse_sequences(call, &p->keys, (int)p->batch, (int)p->seq_k);
    if (call.run == dropout_mask) return;
    REFUSES(call, p->kv_heads, one_in(2) && p->heads ? p->heads + 1 : OUTSIDE(0, INT32_MAX));
    REFUSES(call, p->dim, OUTSIDE(1, 512));
    REFUSES(call, p->dim_v, OUTSIDE(1, 512));
    REFUSES(call, p->dtype, NOT_AN_ENUM);
    if (query_count(p) == 0) return;
    REFUSES(call, p->q.data, NULL);
    if (on_gpu && call.query) REFUSES(call, p->q.data, (char *)p->q.data + 2);
    if (p->seq_k > 0) REFUSES(call, p->v.data, NULL);
}

static void refuse_options(api_call call, tfan_attn_bwd_params *b) {
    tfan_attn_params *p = &b->fwd;
    float other;
    REFUSES(call, p->scale, NOT_A_FACTOR);
    REFUSES(call, p->softcap, NOT_A_FACTOR);
    REFUSES(call, p->dropout, one_in(2) ? 1.001f : NOT_A_FACTOR);
    REFUSES(call, p->reach_left, BELOW(0));
    REFUSES(call, p->reach_right, BELOW(0));
    if (p->bias.data) REFUSES(call, p->bias.dtype, NOT_AN_ENUM);
    if (attn_is_packed(p)) REFUSES(call, p->mask.data, &other);
    if (attn_is_packed(p) || p->shifts) REFUSES(call, p->probs, &other);
    if (call.run == bwd && !p->sink) REFUSES(call, b->dsink, &other);
    if (query_count(p) == 0) return;
    REFUSES(call, p->lse, NULL);
    REFUSES(call, p->out.data, NULL);
    if (p->dropout > 0 && p->batch > 0) REFUSES(call, p->seeds, NULL);
    if (call.run == bwd) REFUSES(call, b->dout.data, NULL);
    if (b->dbias.data) REFUSES(call, b->dbias.dtype, TFAN_BF16);
    if (b->dbias.data && p->seq_k > 1)
        REFUSES(call, b->dbias.key_stride, ONE_OF(int64_t, -1, INT64_MAX, INT64_MIN));
}

/* Only queries can take wild sizes with memory that does not match. With none, calls can too. */
static void try_wild_sizes(api_call call, attention_args *a) {
    tfan_attn_params *p = &a->bwd.fwd;
    for (int round = 0; round < 40; round++) {
        const bool runs = round >= 36;
        if (runs) *a = (attention_args){.bwd.fwd.dtype = TFAN_BF16};
        p->dim = draw_dim(), p->dim_v = draw_dim(), p->fp8 = one_in(2);
        SCRAMBLE(&p->batch, &p->seq_q, &p->seq_k, &p->heads);
        p->kv_heads = ONE_OF(int64_t, p->heads, 1, wild());
        if (runs || call.query) expect_an_answer(call, runs);
    }
    const tfan_device device = draw_device();
    const int64_t dim = wild();
    EXPECT(tfan_attn_padded_dim(dim, &(tfan_device){.kind = TFAN_GPU}) >= dim);
    EXPECT(tfan_attn_padded_dim(dim, NULL) == dim);
    EXPECT(!tfan_attn_layout_ok(NULL, &device) && !tfan_attn_layout_ok(&p->q, NULL));
}

TRIAL(attention) {
    attention_args a = {.bwd.fwd = draw_problem(one_in(3))};
    const api_call call = draw_call(&a);
    expect_results(call);
    refuse_problem(call, &a.bwd.fwd);
    if (call.query) refuse_options(call, &a.bwd);
    try_wild_sizes(call, &a);
}

/* A GPU cannot refuse offsets and lengths, so it must stay within its tensors whatever they are. */
TRIAL(lengths) {
    attention_args a = {.bwd.fwd = draw_problem(!one_in(4))};
    const tfan_attn_params *p = &a.bwd.fwd;
    const api_call call = draw_call(&a);
    const int64_t sides = between(1, 3);
    if (sides & 1) spoil_sequences(&p->queries, p->batch, p->seq_q);
    if (sides & 2) spoil_sequences(&p->keys, p->batch, p->seq_k);
    if (on_gpu)
        expect_success(call);
    else
        expect_an_answer(call, true);
}
