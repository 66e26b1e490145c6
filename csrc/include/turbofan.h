/* Turbofan's C API: fused transformer operators for the CPU and for GPUs.
 *
 * Every call takes a params struct and a device, and returns a status. Zero-initialise the structs:
 * fields are only ever added, and zero means off. Strides count elements. The library allocates
 * nothing and never waits for a GPU, so its calls can be captured in a graph. Outputs may not
 * overlap inputs or each other unless their field says so. */
#ifndef TURBOFAN_H
#define TURBOFAN_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define TFAN_API __attribute__((visibility("default")))

/* ---- Status, types and devices ----------------------------------------------------------------
 */

typedef enum {
    TFAN_OK,
    TFAN_INVALID,       /* a size, stride or value is wrong */
    TFAN_INVALID_DTYPE, /* an element type is wrong */
    TFAN_UNSUPPORTED,   /* a valid call for which this device or build has no kernel */
    TFAN_RUNTIME,       /* the GPU runtime refused */
} tfan_code;

typedef struct {
    tfan_code code;
    char why[252]; /* the argument, its value and what is allowed; set unless code is TFAN_OK */
} tfan_status;

typedef enum { TFAN_F32, TFAN_BF16, TFAN_F16 } tfan_dtype;

typedef enum { TFAN_CPU, TFAN_GPU } tfan_device_kind;

typedef void (*tfan_worker_fn)(int64_t first_worker, int64_t end_worker, void *job);

/* Where a call runs. All zeros is the CPU, on the calling thread. */
typedef struct {
    tfan_device_kind kind;

    int gpu;      /* ordinal; a call makes it current, unless one of its contexts is */
    void *stream; /* a cudaStream_t */

    /* Keeps a kernel from starting while the one ahead of it drains (programmatic dependent
     * launch). Results are the same either way. */
    bool serial_launches;

    int threads; /* how many workers a CPU kernel may use */
    /* Calls `work` on ranges that cover [0, workers) once, on any threads, and waits for them. */
    void (*run_workers)(int64_t workers, tfan_worker_fn work, void *job);
} tfan_device;

/* Scratch memory on the call's device, aligned to 16 bytes. Its contents do not matter. The
 * operator's `_workspace` function gives the size for the same params and device; it validates them
 * too, and looks at their pointers only to see which are set and how they are aligned. */
typedef struct {
    void *data;
    size_t bytes;
} tfan_workspace;

/* The GPU architectures in this build, such as "sm_80 sm_90a compute_90"; empty for none. */
TFAN_API const char *tfan_gpu_architectures(void);

/* ---- Attention --------------------------------------------------------------------------------
 */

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
    float scale;      /* finite and not negative; usually 1 / sqrt(dim) */
    bool causal;      /* hides keys with ahead > 0 */
    /* Asks for the same bits in dq and dbias on every run, as the other results always have. The
     * backward gives TFAN_UNSUPPORTED where that cannot be had. */
    bool deterministic;

    tfan_attn_sequences queries, keys;
    int64_t reach_left, reach_right; /* hide keys with -ahead >= reach_left, ahead >= reach_right */
    tfan_attn_matrix mask; /* bytes, whatever its dtype says: 0 hides a key. Not when packed */

    float softcap; /* cap(x) = softcap * tanh(x / softcap) */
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
     * handed out as processors become free. Results are the same either way. */
    bool overlapped;

    /* Runs the kernels that every GPU has, even where there are faster ones. The CPU refuses it. */
    bool portable;

    /* Optional [batch], on the call's device and clamped to +-2^28: added to each sequence's
     * `ahead`, which makes the call one block of a longer problem. Not with probs. */
    const int32_t *shifts;
} tfan_attn_params;

typedef struct {
    tfan_attn_params fwd;        /* as given to tfan_attn_fwd; out and lse are read */
    tfan_attn_tensor dout;       /* gradient of out */
    const float *dlse;           /* gradient of lse, dense; optional */
    tfan_attn_tensor dq, dk, dv; /* results, each optional */
    /* Optional result in fp32. It is dense in the order of its strides, except that it is summed
     * over the dimensions whose stride is 0. */
    tfan_attn_matrix dbias;
    float *dsink; /* [heads]; optional result */
} tfan_attn_bwd_params;

/* Whether the device's kernels can address `tensor`; if not, pass a dense copy. Give dimensions of
 * size 1 any positive multiple of 8 as their stride. */
TFAN_API bool tfan_attn_layout_ok(const tfan_attn_tensor *tensor, const tfan_device *device);

/* The smallest head dim from `dim` on that the device's kernels take. Pad with zeros up to it. */
TFAN_API int64_t tfan_attn_padded_dim(int64_t dim, const tfan_device *device);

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

/* ---- Attention over many ranks (USP) ----------------------------------------------------------
 */

/* The caller does the exchanges; these calls say what to exchange and to compute. Rows are sharded
 * over N = ring_size * ulysses_size ranks. Number c = ring_rank * ulysses_size + Ulysses rank has
 * chunk c of N, or under `zigzag` chunks c and 2N-1-c of 2N, of each sequence's room when packed.
 *
 * A rank *holds* the rows of its whole Ulysses group, for some of the heads. They form piece
 * ring_rank of ring_size, or under `zigzag` that piece of 2 * ring_size and then its mirror image.
 * Each piece is a dense or packed batch of its own. A ring of one holds the unsplit rows. */
typedef struct {
    /* The unsplit call for the held heads, with at most 2^28 rows. Only batch, seq_q, seq_k, heads,
     * the sequences, causal, the reaches and seeds are read, and whether slopes and sink are set.
     */
    tfan_attn_params whole;
    int ulysses_size, ring_size, ring_rank;
    bool zigzag;
    /* The queries' offsets and lengths equal the keys'. It may spare blocks, but changes no
     * exchange, so ranks need not agree on it. */
    bool same_sequences;
} tfan_usp_params;

typedef struct {
    int64_t first, count;
} tfan_range;

/* One call of tfan_attn_fwd. Its tfan_attn_bwd takes the merged out and lse of these queries. */
typedef struct {
    tfan_range queries, keys;   /* among the held rows of this rank, and of the step's source */
    int query_piece, key_piece; /* of their first rows */
    bool is_banded;             /* it takes `causal` and the reaches */
    bool is_placed;             /* it takes shifts and lengths, and offsets when packed */
    bool has_sink;
} tfan_usp_block;

/* In step s, a rank attends to the keys of ring rank `source`, s places before it, and lends its
 * own to `target`, s places after. Their gradients go the opposite way. */
typedef struct {
    int source, target;
    tfan_range received, sent; /* the held keys that travel */
    bool exchanges;            /* some rank of the ring receives keys */
    int block_count;
    tfan_usp_block blocks[4];
} tfan_usp_step;

/* A block's own arrays, shaped as in tfan_attn_params and on the device. Each is optional. */
typedef struct {
    int32_t *offsets_q, *offsets_k, *lengths_q, *lengths_k, *shifts;
    int64_t *seeds;
} tfan_usp_tables;

/* The three calls after it make the same checks, except that only this one reads the offsets and
 * lengths, and only on the CPU. */
TFAN_API tfan_status tfan_usp_check(const tfan_usp_params *p, const tfan_device *device);

/* `number` is below ring_size. It runs on the host, and reads through no pointer. */
TFAN_API tfan_status tfan_usp_plan(const tfan_usp_params *p, int number, tfan_usp_step *step);

TFAN_API tfan_status tfan_usp_describe(const tfan_usp_params *p, const tfan_usp_block *block,
                                       const tfan_usp_tables *tables, const tfan_device *device);

/* For `zigzag`, with n = seq / ring_size rows of the queries, or of the keys. When the shards of a
 * Ulysses group lie end to end, held row i is their row order[i], and order[n + order[i]] is i. */
TFAN_API tfan_status tfan_usp_order(const tfan_usp_params *p, bool of_keys, int32_t *order,
                                    const tfan_device *device);

/* What one block gave for some rows of a result. */
typedef struct {
    tfan_attn_tensor values; /* [batch, rows.count, heads, dim] */
    const float *lse;        /* [batch, heads, rows.count], dense; given if the result has one */
    tfan_range rows;         /* with a count of 0, the part is absent */
} tfan_attn_part;

enum { TFAN_MERGED_PARTS = 4 };

/* In fp32, over the parts that cover a row; with none, out = 0 and lse = -inf:
 *     lse = log(sum(exp(part's lse)))        out = sum(exp(part's lse - lse) * part's values)
 * Without lse, out is the plain sum, as for gradients. Any strides and alignment will do. */
typedef struct {
    tfan_attn_part parts[TFAN_MERGED_PARTS];
    tfan_attn_part earlier; /* one more, in fp32 */
    tfan_attn_tensor out;   /* [batch, seq, heads, dim]; may be earlier.values itself */
    float *lse;             /* [batch, heads, seq], dense; optional */
    int64_t batch, seq, heads, dim;
    tfan_dtype dtype, out_dtype; /* of the parts, and of out: the same or fp32 */
} tfan_attn_merge_params;

TFAN_API tfan_status tfan_attn_merge(const tfan_attn_merge_params *p, const tfan_device *device);

/* ---- Rows: the operands of the norms and softmax------------------------------------------------
 */

/* `rows` rows of `cols` dense elements. Row r starts at r * stride[0], unless `fold` splits r into
 * up to three coordinates, innermost first, that each have their own stride:
 *     fold = {m, 0}: (r % m, r / m)        fold = {m, n}: (r % m, r / m % n, r / m / n)
 * Folded shapes have fewer than 2^31 rows. */
typedef struct {
    int64_t rows, cols;
    int64_t fold[2];
} tfan_row_shape;

typedef struct {
    void *data;
    tfan_dtype dtype;
    int64_t stride[3];
} tfan_rows;

/* `cols` dense elements. */
typedef struct {
    void *data;
    tfan_dtype dtype;
} tfan_vector;

/* ---- Norms ------------------------------------------------------------------------------------
 */

/* In fp32, over each row, with gain = weight, or 1 + weight when zero-centred:
 *     s = x, or x + residual rounded to the residual's dtype
 *     c = s - mean(s) for LayerNorm, s for RMSNorm
 *     y = c / sqrt(mean(c^2) + eps) * gain + bias */
typedef struct {
    tfan_row_shape shape;
    tfan_vector weight;
    float eps;
    bool subtract_mean; /* LayerNorm rather than RMSNorm */
    bool zero_centered;
} tfan_norm;

typedef struct {
    tfan_norm norm;
    tfan_rows x;
    tfan_rows residual; /* optional; x's dtype or fp32 */
    tfan_vector bias;   /* optional, LayerNorm only */
    tfan_rows y;        /* result in x's dtype; may be x itself */
    tfan_rows sum;      /* result s, given with residual and in its dtype; may be residual itself */
} tfan_norm_fwd_params;

/* The row statistics are computed again from s, so the forward saves nothing else. Weight and bias
 * gradients are the same bits on every run on one model of device. */
typedef struct {
    tfan_norm norm;
    tfan_rows s;         /* the forward's sum, or its x if it had none; dy's dtype or fp32 */
    tfan_rows dy;        /* gradient of y */
    tfan_rows dsum;      /* gradient of sum, in s's dtype; optional */
    tfan_rows dx;        /* result in dy's dtype; optional */
    tfan_rows dresidual; /* the same values in s's dtype; optional */
    tfan_vector dweight; /* optional */
    tfan_vector dbias;   /* optional, LayerNorm only */
} tfan_norm_bwd_params;

/* `p` points to `count` norms, 1 or 2. Two must agree in their kind and in the dtypes of their
 * rows, and share one GPU launch. */
TFAN_API tfan_status tfan_norm_fwd(const tfan_norm_fwd_params *p, int count,
                                   const tfan_device *device);
TFAN_API tfan_status tfan_norm_bwd_workspace(const tfan_norm_bwd_params *p, int count,
                                             const tfan_device *device, size_t *bytes);
TFAN_API tfan_status tfan_norm_bwd(const tfan_norm_bwd_params *p, int count,
                                   const tfan_device *device, tfan_workspace workspace);

/* ---- Softmax ----------------------------------------------------------------------------------
 */

/* y = softmax(scale * x + bias) over each row's visible columns, in fp32. Hidden columns, and rows
 * with none visible, get 0. A bias at or below -1e9, or at its dtype's minimum, hides its column.
 */
typedef struct {
    tfan_row_shape shape;
    tfan_rows x;
    tfan_rows mask; /* optional; bytes, whatever its dtype says: 0 hides a column */
    tfan_rows bias; /* optional */
    tfan_rows y;    /* result in x's dtype */
    float scale;
    /* Rows form matrices of this many, in which row i sees column j <= i + cols - causal_rows. */
    int64_t causal_rows;
    /* For a slice of causal matrices: how many rows follow it. Each hides one more column. */
    int64_t later_rows;
} tfan_softmax_fwd_params;

/* dlogits = y * (dy - sum(y * dy)), the gradient of scale * x + bias. */
typedef struct {
    tfan_row_shape shape;
    tfan_rows y, dy;
    tfan_rows dx;      /* result scale * dlogits, in y's dtype; optional */
    tfan_rows dlogits; /* result in any dtype; optional */
    float scale;
} tfan_softmax_bwd_params;

TFAN_API tfan_status tfan_softmax_fwd(const tfan_softmax_fwd_params *p, const tfan_device *device);
TFAN_API tfan_status tfan_softmax_bwd(const tfan_softmax_bwd_params *p, const tfan_device *device);

/* ---- Quantisers -------------------------------------------------------------------------------
 */

/* FP8 takes a byte for each element, and fp32 scales. TFAN_E2M1 is MXFP4: two elements to a byte,
 * the first in the low half, and scales of one byte b, which means 2^(b - 127), or NaN for 255. */
typedef enum { TFAN_E4M3, TFAN_E5M2, TFAN_E4M3_FNUZ, TFAN_E5M2_FNUZ, TFAN_E2M1 } tfan_format;

/* Which elements of a [rows, cols] matrix share a scale, and the dense shape of the scales. MXFP4
 * has only the last two, and for both its scales are [rows, cols / 32]. */
typedef enum {
    TFAN_PER_TENSOR, /* [1] */
    TFAN_PER_ROW,    /* [rows] */
    TFAN_PER_BLOCK,  /* FP8: 1 x 128, [rows, ceil(cols / 128)]. MXFP4: 1 x 32 */
    TFAN_PER_TILE,   /* FP8: 128 x 128, [ceil(rows / 128), ceil(cols / 128)]. MXFP4: 32 x 32 */
} tfan_scaling;

/* An MXFP4 scale is 2^(floor(log2(amax)) - 2), at least 2^-127, and twice that where the
 * significand of amax is: */
typedef enum {
    TFAN_SCALE_EVEN,  /* 1.75 or more */
    TFAN_SCALE_FLOOR, /* never; the OCP rule */
    TFAN_SCALE_CEIL,  /* above 1.5, so that nothing saturates */
} tfan_scale_rule;

/* One result of a quantiser: its source, padded with zeros to [rows, cols] and quantised. */
typedef struct {
    void *data;         /* dense, aligned to 16 bytes */
    void *scales;       /* NULL leaves this copy out */
    int64_t rows, cols; /* at least the source's; for MXFP4, cols is a multiple of 32 */
    /* 1 x 32 MXFP4 only. Each 16 of a row are first multiplied by 1/4, and then, for d = 1, 2, 4
     * and 8 in turn, each (a, b) that lie d apart become (a + b, a - b), all in fp32. */
    bool hadamard;
} tfan_quantized;

/* In fp32, with amax the largest magnitude among the elements that share a scale:
 *     scale = max(amax, 1e-10) / the format's largest value, or for MXFP4 by `scale_rule`
 *     data  = x / scale, clamped to the format's range and rounded to nearest, ties to even
 * A NaN or an infinity makes its scale NaN, and the data under that scale NaN (MXFP4: 0). */
typedef struct {
    const void *x; /* [rows, cols] */
    tfan_dtype dtype;
    int64_t rows, cols, row_stride, col_stride;
    tfan_format format;
    tfan_scaling scaling;
    tfan_quantized plain;      /* of x */
    tfan_quantized transposed; /* of x's transpose, with scales of its own */
    /* Lays scales out as cuBLASLt's GEMMs read them. FP8 blocks: column by column. FP8 tiles: rows
     * padded with zeros to a multiple of 4. MXFP4, whose copies must then be multiples of 128 both
     * ways: 512 bytes for each 128 x 128 elements, row r and block b of which are at
     * r % 32 * 16 + r / 32 * 4 + b. */
    bool gemm_scales;

    /* TFAN_PER_TENSOR only. Both are on the call's device. */
    float *amax; /* required result: x's own, or NaN if that is not finite */
    /* Delayed scaling, optional. If it is positive and finite it replaces amax in the scale, and x
     * is read only once. A NaN or an infinity in x then changes no other element's data. */
    const float *given_amax;

    /* MXFP4 only. */
    tfan_scale_rule scale_rule;
    const int64_t *seed; /* on the call's device; optional: rounds stochastically */
} tfan_quantize_params;

/* y = data * scale, in fp32, rounded to y's dtype. All three are dense. */
typedef struct {
    const void *data, *scales;
    int64_t rows, cols;
    tfan_format format;
    tfan_scaling scaling;
    void *y; /* result [rows, cols], aligned to 16 bytes */
    tfan_dtype dtype;
} tfan_dequantize_params;

TFAN_API tfan_status tfan_quantize_workspace(const tfan_quantize_params *p,
                                             const tfan_device *device, size_t *bytes);
TFAN_API tfan_status tfan_quantize(const tfan_quantize_params *p, const tfan_device *device,
                                   tfan_workspace workspace);
TFAN_API tfan_status tfan_dequantize(const tfan_dequantize_params *p, const tfan_device *device);

/* ---- Delayed scaling --------------------------------------------------------------------------
 *
 * A linear layer's amaxes from earlier steps, for `given_amax`. 0 or infinity stands for an unknown
 * one. Each forward pass predicts those of x and the weight. Each backward pass predicts dy's, and
 * then records all three.
 *
 * The caller ends a step by setting state[2][0] to 0. A backward that finds the weight's amax
 * changed starts a step too. No scale waits for either, since predictions follow every backward.
 * With a log, a step also takes a new entry after 16 backwards, or 1024 if the caller ends steps.
 *
 * A forward pass has to give the same bits when checkpointing runs it again, which may be after
 * other microbatches' backward passes. So forwards' amaxes are logged under a hash of 256 elements
 * of x and 256 of the weight, where a recompute finds them. A forward that finds the log's 256
 * entries all in flight takes unknown amaxes, as its recompute then does.
 */

enum { TFAN_AMAX_LOG_BYTES = 8248 };

/* state[0] = x's floor,                      then x's amax in each step, newest first
 * state[1] = the weight's floor,             then the same for the weight
 * state[2] = negative until the step ends,   then dy's amax in each backward, newest first
 *
 * A step's entry is incomplete until it ends, so until then the entry that it displaced is a floor
 * under predictions. The floor is infinite, up to the next step's first backward, once the history
 * is of no use: from the fifth forward in a row, or after a prediction 64 times too large. */
typedef struct {
    float *state; /* dense [3, 1 + length], on the call's device; it starts as zeros */
    int64_t length;
    /* Optional: TFAN_AMAX_LOG_BYTES on the call's device, aligned to 8. It starts as zeros, and a
     * checkpoint need not keep it. Without it, a prediction writes only its results. */
    void *log;
} tfan_amax_history;

typedef struct {
    const void *data;
    int64_t rows, cols, row_stride, col_stride;
} tfan_amax_operand;

/* A prediction is the largest amax of a row's history, or its newest, times 2^margin. */
typedef struct {
    tfan_amax_history history;
    bool most_recent;
    int64_t margin;                /* from -126 to 127 */
    tfan_amax_operand operands[2]; /* x and the weight; read only for `in_force` with a log */
    tfan_dtype dtype;
    bool is_recompute; /* takes the amaxes that are logged for them, or else unknown ones */
    /* Optional result [3], for a forward pass: the amaxes for x and the weight, and their place in
     * the log. */
    float *in_force;
    float *gradient_amax; /* optional result: the prediction for dy */
} tfan_amax_predict_params;

/* Ends a backward pass. A step's first adds an entry for x and for the weight, and its others raise
 * those. Each adds one for dy. */
typedef struct {
    tfan_amax_history history;
    const float *in_force; /* as the forward pass had it */
    const float *seen[3];  /* the amaxes of x, the weight and dy; 0 is kept for any not finite */
    bool most_recent;      /* these two as for the predictions */
    int64_t margin;
} tfan_amax_record_params;

TFAN_API tfan_status tfan_amax_predict(const tfan_amax_predict_params *p,
                                       const tfan_device *device);
TFAN_API tfan_status tfan_amax_record(const tfan_amax_record_params *p, const tfan_device *device);

/* ---- Norms fused with collectives -------------------------------------------------------------
 */

enum { TFAN_MAX_PEERS = 16 };

/* Ranks whose GPUs can write to each other's memory. All make the same calls on it, with the same
 * sizes and dtypes, and each rank's calls must run one after another. A kernel that waits too long
 * for a rank, or meets it in a different call, prints that rank's number and traps. */
typedef struct {
    int rank, ranks;
    /* Each rank's buffer, as this GPU addresses it: tfan_peer_buffer_bytes(max_bytes) bytes,
     * aligned to 16, that were all zero before any rank's first call. */
    void *buffers[TFAN_MAX_PEERS];
    int64_t max_bytes; /* of a call's whole [rows, cols] matrix; the same on all ranks */
    int processors;    /* that a kernel may fill; the same on all ranks */
    double timeout_seconds;
} tfan_peers;

/* A norm's result, rounded to its dtype and then quantised as by TFAN_PER_BLOCK. */
typedef struct {
    void *data;    /* dense, aligned to 16 bytes; NULL for none */
    float *scales; /* that of row r and block b is at r + b * scale_stride */
    int64_t scale_stride;
    tfan_format format; /* TFAN_E4M3 or TFAN_E4M3_FNUZ */
} tfan_block_fp8;

/* Which rows a rank holds. x always has all of them. */
typedef enum {
    TFAN_ALL_REDUCE,         /* all rows of everything */
    TFAN_SCATTERED_RESIDUAL, /* its share of residual and sum, and all rows of y */
    TFAN_REDUCE_SCATTER,     /* its share of everything */
} tfan_reduction;

/* Adds up the ranks' x in fp32, in the order of their numbers, and rounds that to x's dtype; adds
 * add_in and rounds again; and then does as tfan_norm_fwd does with a residual. Here and in
 * tfan_gather_norm_params, rows are not folded, and every row and weight starts at a multiple of 16
 * bytes. */
typedef struct {
    tfan_norm norm; /* an RMSNorm, with the shape of x */
    tfan_reduction reduction;
    tfan_rows x;
    tfan_rows add_in;   /* optional, TFAN_REDUCE_SCATTER only; x's dtype */
    tfan_rows residual; /* optional; sum's dtype */
    tfan_rows sum;      /* result, in x's dtype or fp32; set its dtype even if it has no rows */
    tfan_rows y;        /* result in x's dtype; optional */
    tfan_rows own_y;    /* the rank's share of y; optional, not with TFAN_REDUCE_SCATTER */
    tfan_block_fp8 quantized_y;
} tfan_reduce_norm_params;

/* Gathers the ranks' shares of a matrix whose columns are [q | kv | the rest], and normalises q and
 * kv, each on its own. All operands have x's dtype. */
typedef struct {
    int64_t rows, cols;        /* of the whole matrix */
    tfan_norm q_norm, kv_norm; /* RMSNorms, of whose shapes only `cols` is read */
    tfan_rows x;               /* the rank's share */
    tfan_rows gathered;        /* result: the matrix, with its kv columns normalised */
    tfan_rows q;               /* result: the q columns, normalised; optional */
    tfan_rows raw_kv;          /* result: the kv columns as they came; optional */
    tfan_block_fp8 quantized_q;
} tfan_gather_norm_params;

/* Rows are dealt out in order: rows / ranks each, and one more to the first rows % ranks. All zeros
 * for a rank that is not from 0 to ranks - 1. */
TFAN_API tfan_range tfan_share_of(int64_t rows, int rank, int ranks);

/* For a max_bytes from 1 to 2^34. */
TFAN_API tfan_status tfan_peer_buffer_bytes(int64_t max_bytes, size_t *bytes);
TFAN_API tfan_status tfan_check_peers(const tfan_peers *peers);

/* Whether a call is within max_bytes, with widths that are multiples of 8 and rows of at most 16384
 * elements. Only sizes and x's dtype are read, so all ranks get the same answer. Any other call is
 * TFAN_UNSUPPORTED: run a library's collective, and then tfan_norm_fwd. */
TFAN_API bool tfan_reduce_norm_fits(const tfan_reduce_norm_params *p, const tfan_peers *peers);
TFAN_API bool tfan_gather_norm_fits(const tfan_gather_norm_params *p, const tfan_peers *peers);

/* Each is one kernel, and only for GPUs. */
TFAN_API tfan_status tfan_reduce_norm(const tfan_reduce_norm_params *p, const tfan_peers *peers,
                                      const tfan_device *device);
TFAN_API tfan_status tfan_gather_norm(const tfan_gather_norm_params *p, const tfan_peers *peers,
                                      const tfan_device *device);

#ifdef __cplusplus
}
#endif
#endif
