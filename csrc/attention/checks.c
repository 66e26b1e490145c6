#include "checks.h"

#include <math.h>

#include "shared/attention_remainder.h"

tfan_status check_attn_size(const char *name, int64_t size, int64_t least, int64_t most) {
    REQUIRE(size >= least && size <= most, TFAN_INVALID, "%s is %lld; it must be from %lld to %lld",
            name, (long long)size, (long long)least, (long long)most);
    return success();
}

static int64_t query_rows(const tfan_attn_params *p) {
    return attn_tensor_batch(p) * p->heads * p->seq_q;
}

static int64_t key_rows(const tfan_attn_params *p) {
    return attn_tensor_batch(p) * p->kv_heads * p->seq_k;
}

static bool has_scores(const tfan_attn_params *p) { return query_rows(p) > 0 && p->seq_k > 0; }

tfan_status check_attn_score_shape(const tfan_attn_params *p) {
    REQUIRE(!p->queries.offsets == !p->keys.offsets, TFAN_INVALID,
            "only %s is given; a packed batch needs both cu_seqlens_q and cu_seqlens_k",
            p->queries.offsets ? "cu_seqlens_q" : "cu_seqlens_k");
    TRY(check_attn_size("the batch size", p->batch, 0,
                        attn_is_packed(p) ? ATTN_MAX_SEQ : INT32_MAX));
    TRY(check_attn_size("q's sequence length", p->seq_q, 0, ATTN_MAX_SEQ));
    TRY(check_attn_size("k's sequence length", p->seq_k, 0, ATTN_MAX_SEQ));
    return check_attn_size("q's number of heads", p->heads, 0, INT32_MAX);
}

static tfan_status check_row_count(const tfan_attn_params *p, int64_t heads) {
    REQUIRE((double)attn_tensor_batch(p) * (double)heads * (double)max_i64(p->seq_q, p->seq_k) <
                0x1p48,
            TFAN_INVALID, "batch * heads * sequence length must be below 2^48");
    return success();
}

static tfan_status check_dropout(double dropout) {
    REQUIRE(dropout >= 0 && dropout <= 1, TFAN_INVALID, "dropout_p is %g; it must be from 0 to 1",
            dropout);
    return success();
}

/* Kernels fold the factor into an exponent in base 2. */
static tfan_status check_factor(const char *name, double factor) {
    REQUIRE(factor >= 0 && isfinite((float)factor * LOG2_E), TFAN_INVALID,
            "%s is %g; it must be finite and not negative, up to about 2.35e38", name, factor);
    return success();
}

/* A side of window_size is its reach minus 1. */
static tfan_status check_reach(const char *side, int64_t reach) {
    REQUIRE(reach >= 0, TFAN_INVALID,
            "the %s side of window_size is %lld; it must be 0 or more, or -1 for no limit", side,
            (long long)((uint64_t)reach - 1));
    return success();
}

tfan_status check_attn_reaches(int64_t left, int64_t right) {
    TRY(check_reach("left", left));
    return check_reach("right", right);
}

tfan_status tfan_attn_check_scalars(const tfan_attn_scalars *s) {
    REQUIRE(s, TFAN_INVALID, "scalars must not be NULL");
    TRY(check_attn_size("q's head dim", s->dim, 1, TFAN_ATTN_MAX_DIM));
    TRY(check_attn_size("v's head dim", s->dim_v, 1, TFAN_ATTN_MAX_DIM));
    REQUIRE(s->kv_heads > 0 ? s->heads % s->kv_heads == 0 : s->heads == 0, TFAN_INVALID,
            "k and v have %lld heads, which must divide q's %lld", (long long)s->kv_heads,
            (long long)s->heads);
    TRY(check_dropout(s->dropout));
    TRY(check_factor("softmax_scale", s->scale));
    TRY(check_factor("softcap", s->softcap));
    REQUIRE(s->softcap == 0 || (float)s->softcap > 0, TFAN_INVALID,
            "softcap is %g, which is 0 in float32; it must be larger, or 0 for no cap", s->softcap);
    return check_attn_reaches(s->reach_left, s->reach_right);
}

/* `scalars` has the options that the entry point reads. */
static tfan_status check_problem(const tfan_attn_params *p, tfan_attn_scalars scalars,
                                 const tfan_device *device) {
    TRY(check_dtype("q", p->dtype));
    TRY(check_attn_score_shape(p));
    TRY(check_attn_size("k's number of heads", p->kv_heads, 0, INT32_MAX));
    scalars.heads = p->heads;
    scalars.kv_heads = p->kv_heads;
    scalars.dim = p->dim;
    scalars.dim_v = p->dim_v;
    TRY(tfan_attn_check_scalars(&scalars));
    TRY(check_row_count(p, max_i64(p->heads, p->kv_heads)));
    REQUIRE(!is_gpu(device) || (p->dim % 8 == 0 && p->dim_v % 8 == 0), TFAN_UNSUPPORTED,
            "the head dims are %lld (q, k) and %lld (v); attention on a GPU takes multiples of 8 "
            "up to %d",
            (long long)p->dim, (long long)p->dim_v, TFAN_ATTN_MAX_DIM);
    return success();
}

static tfan_status check_seeds(const tfan_attn_params *p) {
    REQUIRE(p->dropout == 0 || p->seeds || p->batch * p->heads == 0, TFAN_INVALID,
            "dropout_p is %g, so seeds must not be NULL", (double)p->dropout);
    return success();
}

static tfan_status check_not_packed(const tfan_attn_params *p, const char *name, const void *data) {
    REQUIRE(!data || !attn_is_packed(p), TFAN_INVALID,
            "%s cannot be used with a packed batch (cu_seqlens_q); pad the batch and give "
            "seqlens_q and seqlens_k instead",
            name);
    return success();
}

static tfan_status check_optional_tensors(const tfan_attn_params *p) {
    TRY(check_not_packed(p, "mask", p->mask.data));
    TRY(check_not_packed(p, "bias", p->bias.data));
    TRY(check_not_packed(p, "return_attn_probs", p->probs));
    REQUIRE(!p->shifts || !p->probs, TFAN_INVALID, "probs is given; with shifts it must be NULL");
    if (p->bias.data) TRY(check_dtype("bias", p->bias.dtype));
    REQUIRE(p->slopes_batch_stride >= 0, TFAN_INVALID,
            "alibi_slopes has batch stride %lld; it must not be negative",
            (long long)p->slopes_batch_stride);
    return check_seeds(p);
}

bool tfan_attn_layout_ok(const tfan_attn_tensor *tensor, const tfan_device *device) {
    if (!tensor || !device) return false;
    if (!is_gpu(device)) return true;
    /* TMA takes 16-byte aligned rows and byte strides below 2^40. */
    const int64_t strides[] = {tensor->batch_stride, tensor->seq_stride, tensor->head_stride};
    for (int i = 0; i < 3; i++)
        if (strides[i] <= 0 || strides[i] % 8 != 0 || strides[i] >= (int64_t)1 << 39) return false;
    return aligned_16(tensor->data);
}

int64_t tfan_attn_padded_dim(int64_t dim, const tfan_device *device) {
    const bool pads = device && is_gpu(device) && dim > 0 && dim <= TFAN_ATTN_MAX_DIM;
    return pads ? round_up(dim, 8) : dim;
}

int64_t tfan_attn_remainder_bytes(int64_t dim_v) {
    return dim_v > 0 && dim_v <= TFAN_ATTN_MAX_DIM ? remainder_row_bytes((int)dim_v) : 0;
}

tfan_status check_attn_tensor(const char *name, const tfan_attn_tensor *tensor, int64_t rows,
                              const tfan_device *device) {
    if (rows == 0) return success();
    REQUIRE(tensor->data, TFAN_INVALID, "%s must not be NULL", name);
    REQUIRE(tfan_attn_layout_ok(tensor, device), TFAN_INVALID,
            "%s is at %p with strides (%lld, %lld, %lld); a GPU needs 16-byte alignment and "
            "strides that are positive multiples of 8",
            name, tensor->data, (long long)tensor->batch_stride, (long long)tensor->seq_stride,
            (long long)tensor->head_stride);
    return success();
}

static tfan_status check_qkv(const tfan_attn_params *p, const tfan_device *device) {
    TRY(check_attn_tensor("q", &p->q, query_rows(p), device));
    TRY(check_attn_tensor("k", &p->k, key_rows(p), device));
    return check_attn_tensor("v", &p->v, key_rows(p), device);
}

tfan_status check_attn_options(const tfan_attn_params *p, const tfan_device *device) {
    REQUIRE(device->kind == TFAN_CPU || p->dtype != TFAN_F32, TFAN_UNSUPPORTED,
            "q is float32; attention on a GPU takes bfloat16 or float16. Cast q, k and v, or use "
            "autocast");
    const tfan_attn_scalars options = {.scale = p->scale,
                                       .softcap = p->softcap,
                                       .dropout = p->dropout,
                                       .reach_left = p->reach_left,
                                       .reach_right = p->reach_right};
    TRY(check_problem(p, options, device));
    return check_optional_tensors(p);
}

tfan_status check_attn_fwd(const tfan_attn_params *p, const tfan_device *device) {
    TRY(check_call(p, device));
    TRY(check_attn_options(p, device));
    TRY(check_qkv(p, device));
    TRY(check_attn_tensor("out", &p->out, query_rows(p), device));
    REQUIRE(p->lse || query_rows(p) == 0, TFAN_INVALID, "lse must not be NULL");
    REQUIRE(!p->remainder || p->dtype != TFAN_F32, TFAN_INVALID,
            "remainder is given; in float32 it must be NULL");
    REQUIRE(aligned_16(p->remainder), TFAN_INVALID,
            "remainder is at %p; it must be 16-byte aligned", (void *)p->remainder);
    return success();
}

/* Each stride that matters must be the product of the sizes that lie inside it. */
static bool dbias_is_dense(const tfan_attn_params *p, const tfan_attn_matrix *m) {
    const int64_t sizes[] = {p->batch, p->heads, p->seq_q, p->seq_k};
    const int64_t strides[] = {m->batch_stride, m->head_stride, m->query_stride, m->key_stride};
    for (int i = 0; i < 4; i++)
        if (strides[i] != 0 && sizes[i] == 0) return true;
    for (int i = 0; i < 4; i++) {
        double inside = 1;
        for (int j = 0; j < 4; j++)
            if (j != i && strides[j] != 0 && strides[j] <= strides[i]) inside *= (double)sizes[j];
        if (strides[i] != 0 && sizes[i] > 1 && (double)strides[i] != inside) return false;
    }
    return true;
}

static tfan_status check_dbias(const tfan_attn_params *p, const tfan_attn_matrix *dbias) {
    TRY(check_not_packed(p, "dbias", dbias->data));
    REQUIRE(p->bias.data || !has_scores(p), TFAN_INVALID, "dbias is given, but there is no bias");
    TRY(check_dtype("dbias", dbias->dtype));
    REQUIRE(dbias->dtype == TFAN_F32, TFAN_INVALID_DTYPE, "dbias is %s; it must be float32",
            dtype_name(dbias->dtype));
    REQUIRE(dbias_is_dense(p, dbias), TFAN_INVALID,
            "dbias has strides (%lld, %lld, %lld, %lld); it must be dense over the dimensions "
            "whose stride is not 0",
            (long long)dbias->batch_stride, (long long)dbias->head_stride,
            (long long)dbias->query_stride, (long long)dbias->key_stride);
    return success();
}

tfan_status check_attn_bwd(const tfan_attn_bwd_params *p, const tfan_device *device) {
    TRY(check_call(p, device));
    TRY(check_attn_fwd(&p->fwd, device));
    TRY(check_attn_tensor("dout", &p->dout, query_rows(&p->fwd), device));
    if (p->dq.data) TRY(check_attn_tensor("dq", &p->dq, query_rows(&p->fwd), device));
    if (p->dk.data) TRY(check_attn_tensor("dk", &p->dk, key_rows(&p->fwd), device));
    if (p->dv.data) TRY(check_attn_tensor("dv", &p->dv, key_rows(&p->fwd), device));
    if (p->dbias.data) TRY(check_dbias(&p->fwd, &p->dbias));
    REQUIRE(!p->dsink || p->fwd.sink, TFAN_INVALID, "dsink is given, but there is no sink");
    return success();
}

tfan_status check_attn_dropout_mask(const tfan_attn_params *p, const uint8_t *keep,
                                    const tfan_device *device) {
    TRY(check_call(p, device));
    TRY(check_attn_score_shape(p));
    TRY(check_row_count(p, p->heads));
    REQUIRE(keep || !has_scores(p), TFAN_INVALID, "keep must not be NULL");
    TRY(check_dropout(p->dropout));
    return check_seeds(p);
}

tfan_status check_attn_round_fp8(const tfan_attn_params *p, const tfan_attn_tensor rounded[3],
                                 const tfan_device *device) {
    TRY(check_call(p, device));
    TRY(check_problem(p, (tfan_attn_scalars){0}, device));
    TRY(check_qkv(p, device));
    REQUIRE(rounded, TFAN_INVALID, "rounded must not be NULL");
    TRY(check_attn_tensor("rounded[0]", &rounded[0], query_rows(p), device));
    TRY(check_attn_tensor("rounded[1]", &rounded[1], key_rows(p), device));
    return check_attn_tensor("rounded[2]", &rounded[2], key_rows(p), device);
}

/* `side` is "q" or "k", and `rows` that tensor's second dimension. */
static tfan_status check_side(const char *side, const tfan_attn_sequences *s, int batch, int rows) {
    for (int b = 0; s->offsets && b <= batch; b++) {
        REQUIRE(s->offsets[b] >= 0 && s->offsets[b] <= rows, TFAN_INVALID,
                "cu_seqlens_%s[%d] is %d; it must be from 0 to the %d rows of %s", side, b,
                s->offsets[b], rows, side);
        REQUIRE(b == 0 || s->offsets[b] >= s->offsets[b - 1], TFAN_INVALID,
                "cu_seqlens_%s[%d] is %d, after %d; it must not decrease", side, b, s->offsets[b],
                s->offsets[b - 1]);
    }
    for (int b = 0; s->lengths && b < batch; b++) {
        const int room = attn_span_of(s, batch, rows, b).room;
        REQUIRE(s->lengths[b] >= 0 && s->lengths[b] <= room, TFAN_INVALID,
                "seqlens_%s[%d] is %d; it must be from 0 to the %d rows that this sequence has",
                side, b, s->lengths[b], room);
    }
    return success();
}

tfan_status check_attn_sequences(const tfan_attn_params *p) {
    TRY(check_side("q", &p->queries, (int)p->batch, (int)p->seq_q));
    return check_side("k", &p->keys, (int)p->batch, (int)p->seq_k);
}

tfan_status tfan_attn_check_sequences(const tfan_attn_params *p) {
    REQUIRE(p, TFAN_INVALID, "params must not be NULL");
    TRY(check_attn_score_shape(p));
    return check_attn_sequences(p);
}
