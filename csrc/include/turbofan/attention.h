/* Attention. */
#ifndef TURBOFAN_ATTENTION_H
#define TURBOFAN_ATTENTION_H

#include "core.h"

/* A [batch, seq, heads, dim] tensor whose last dimension is dense. */
typedef struct {
    void *data;
    int64_t batch_stride, seq_stride, head_stride;
} tfan_attn_tensor;

/* A [batch, heads, seq_q, seq_k] tensor with any alignment. A stride of 0 broadcasts. */
typedef struct {
    void *data;
    tfan_dtype dtype;
    int64_t batch_stride, head_stride, query_stride, key_stride;
} tfan_attn_matrix;

/* Where the sequences of the queries, or of the keys, lie. Both arrays are optional, and on the
 * call's device. Rows outside every sequence are padding, whose contents do not matter.
 *
 * The CPU refuses values that are out of order or range. A GPU cannot without a wait: it clamps
 * them, so that it stays within the tensors. */
typedef struct {
    /* [batch + 1], not decreasing; given for both sides or neither. It packs the batch: tensors are
     * then [1, seq, heads, dim] and lse is [heads, seq_q], where seq counts all rows, and sequence
     * b has the rows from offsets[b] up to offsets[b + 1]. */
    const int32_t *offsets;
    const int32_t *lengths; /* [batch]: only this many of a sequence's rows are real */
} tfan_attn_sequences;

/* out = dropout(softmax(score)) v, where query head n uses key head n / (heads / kv_heads). For
 * query i and key j of a sequence whose real lengths are sq and sk, with ahead = j - (i + sk - sq):
 *
 *     score = cap(scale * q.k) + bias - slope * |ahead|
 *
 * A query that sees no key gets out = 0, and lse = its sink or -inf. Padding gets out = 0,
 * lse = -inf and gradients of 0. */
typedef struct {
    tfan_attn_tensor q;   /* [batch, seq_q, heads, dim] */
    tfan_attn_tensor k;   /* [batch, seq_k, kv_heads, dim] */
    tfan_attn_tensor v;   /* [batch, seq_k, kv_heads, dim_v] */
    tfan_attn_tensor out; /* [batch, seq_q, heads, dim_v] */
    float *lse;           /* [batch, heads, seq_q], dense: log of each row's sum of exp(score) */
    int64_t batch, seq_q, seq_k, heads, kv_heads, dim, dim_v;
    tfan_dtype dtype; /* of every tfan_attn_tensor */
    float scale;      /* from 0 to about 2.35e38; usually 1 / sqrt(dim) */
    bool causal;      /* hides keys with ahead > 0 */
    /* Asks for the same bits in dq and dbias on every run, as the other results always have. The
     * backward gives TFAN_UNSUPPORTED where that cannot be had. */
    bool deterministic;

    tfan_attn_sequences queries, keys;
    int64_t reach_left, reach_right; /* hide keys with -ahead >= reach_left, ahead >= reach_right */
    tfan_attn_matrix mask; /* bytes, whatever its dtype says: 0 hides a key. Not when packed */

    float softcap; /* cap(x) = softcap * tanh(x / softcap); in the range of `scale` */
    /* A bias at or below -1e9, or at its dtype's minimum, hides its key. Not when packed. */
    tfan_attn_matrix bias;
    bool bias_before_scale;      /* multiplies the bias by `scale` */
    const float *slopes;         /* [batch, heads] */
    int64_t slopes_batch_stride; /* 0 shares them */
    const float *sink;           /* [heads]: one more logit in each row, with no value */

    float dropout;        /* the chance that a weight is dropped, from 0 to 1, rounded to 2^-15 */
    const int64_t *seeds; /* [batch, heads], dense; given with dropout */

    /* Optional result of the forward: [batch, heads, seq_q, seq_k], dense, the weights after
     * dropout. Not when packed. */
    float *probs;

    /* Both passes first round q, k and v as tfan_attn_round_fp8 does, and the gradients are those
     * of the rounded values. On FP8 tensor cores, a forward also rounds the weights to E4M3, and a
     * backward rounds dout as it does q. */
    bool fp8;

    /* A kernel on another stream, such as an exchange, may hold part of the GPU. Work is then
     * handed out as SMs become free. Results are the same either way. */
    bool overlapped;

    /* Runs the kernels that every GPU has, even where there are faster ones. The CPU refuses it. */
    bool portable;

    /* Optional [batch], on the call's device and clamped to +-2^28: added to each sequence's
     * `ahead`, which makes the call one block of a longer problem. Not with probs. */
    const int32_t *shifts;

    /* Optional result of a 16-bit forward, for its backward: what rounding took off `out`. It is
     * dense and 16-byte aligned, with tfan_attn_remainder_bytes for each element of lse. Zeros mean
     * that nothing was taken off. Without it, dq and dk lose accuracy where the values share a
     * large part. */
    int8_t *remainder;
} tfan_attn_params;

typedef struct {
    tfan_attn_params fwd;        /* as given to tfan_attn_fwd; its results are read */
    tfan_attn_tensor dout;       /* gradient of out */
    const float *dlse;           /* gradient of lse, dense; optional */
    tfan_attn_tensor dq, dk, dv; /* results, each optional */
    /* Optional result in fp32. It is dense in the order of its strides, except that it is summed
     * over the dimensions whose stride is 0. */
    tfan_attn_matrix dbias;
    float *dsink; /* [heads]; optional result */
} tfan_attn_bwd_params;

enum { TFAN_ATTN_MAX_DIM = 512 };

/* The numbers of a call that are right or wrong on every device. They are as in tfan_attn_params,
 * but not yet rounded to float. */
typedef struct {
    int64_t heads, kv_heads, dim, dim_v;
    double scale, softcap, dropout;
    int64_t reach_left, reach_right;
} tfan_attn_scalars;

/* Both passes make this check. It is for a caller that has no tensors yet, such as a compiler. */
TFAN_API tfan_status tfan_attn_check_scalars(const tfan_attn_scalars *scalars);

/* Refuses the offsets and lengths that a GPU would clamp, as the CPU does. They must be in host
 * memory. Only they, batch, seq_q, seq_k and heads are read. */
TFAN_API tfan_status tfan_attn_check_sequences(const tfan_attn_params *p);

/* Whether the device's kernels can address `tensor`; if not, pass a dense copy. Give dimensions of
 * size 1 any positive multiple of 8 as their stride. */
TFAN_API bool tfan_attn_layout_ok(const tfan_attn_tensor *tensor, const tfan_device *device);

/* The smallest head dim from `dim` on that the device's kernels take. Pad with zeros up to it. */
TFAN_API int64_t tfan_attn_padded_dim(int64_t dim, const tfan_device *device);

/* A byte for each column, in whole groups of 32. It is 0 for a head dim that is out of range. */
TFAN_API int64_t tfan_attn_remainder_bytes(int64_t dim_v);

/* Writes 1 where dropout keeps a weight, else 0, and 0 for padding and between sequences. `keep` is
 * dense: [batch, heads, seq_q, seq_k], or [heads, seq_q, seq_k] when packed. Only those sizes, the
 * sequences, `dropout` and `seeds` are read. It runs on every GPU. */
TFAN_API tfan_status tfan_attn_dropout_mask(const tfan_attn_params *p, uint8_t *keep,
                                            const tfan_device *device);

/* Writes q, k and v to `rounded`, in their own dtype and shapes, after a round trip through E4M3.
 * A block of 64 real rows of one head, counted from its sequence's start, shares the scale 2^e, for
 * the smallest e from -64 on with amax <= 448 * 2^e. Elements round to nearest even, but never past
 * the dtype's largest number. A block with a NaN or an infinity becomes NaN, and padding 0. Only q,
 * k, v, their sizes and dtype and the sequences are read. It runs on every GPU, in every dtype. */
TFAN_API tfan_status tfan_attn_round_fp8(const tfan_attn_params *p,
                                         const tfan_attn_tensor rounded[3],
                                         const tfan_device *device);

TFAN_API tfan_status tfan_attn_fwd_workspace(const tfan_attn_params *p, const tfan_device *device,
                                             size_t *bytes);
TFAN_API tfan_status tfan_attn_fwd(const tfan_attn_params *p, const tfan_device *device,
                                   tfan_workspace workspace);
TFAN_API tfan_status tfan_attn_bwd_workspace(const tfan_attn_bwd_params *p,
                                             const tfan_device *device, size_t *bytes);
TFAN_API tfan_status tfan_attn_bwd(const tfan_attn_bwd_params *p, const tfan_device *device,
                                   tfan_workspace workspace);

#endif
