/* Quantised tensors, the quantisers, and delayed scaling. */
#ifndef TURBOFAN_QUANTIZE_H
#define TURBOFAN_QUANTIZE_H

#include "core.h"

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

/* One copy of a matrix: its source, padded with zeros to [rows, cols] and quantised. */
typedef struct {
    void *data;         /* dense, aligned to 16 bytes */
    void *scales;       /* NULL leaves this copy out */
    int64_t rows, cols; /* at least the source's; for MXFP4, cols is a multiple of 32 */
    /* 1 x 32 MXFP4 only. Each 16 of a row are first multiplied by 1/4, and then, for d = 1, 2, 4
     * and 8 in turn, each (a, b) that lie d apart become (a + b, a - b), all in fp32. */
    bool hadamard;
} tfan_quantized;

/* A quantised matrix. Scales run along a copy's rows, so a product that sums over the other
 * dimension needs the transposed copy, which is quantised from the source with scales of its own.
 */
typedef struct {
    tfan_format format;
    tfan_scaling scaling;
    tfan_quantized plain, transposed;
    /* Lays scales out as cuBLASLt's GEMMs read them. FP8 blocks: column by column. FP8 tiles: rows
     * padded with zeros to a multiple of 4. MXFP4, whose copies must then be multiples of 128 both
     * ways: 512 bytes for each 128 x 128 elements, row r and block b of which are at
     * r % 32 * 16 + r / 32 * 4 + b. */
    bool gemm_scales;
    float *amax; /* TFAN_PER_TENSOR only: the source's own, or NaN if that is not finite */
} tfan_quantized_tensor;

/* In fp32, with amax the largest magnitude among the elements that share a scale:
 *     scale = max(amax, 1e-10) / the format's largest value, or for MXFP4 by `scale_rule`
 *     data  = x / scale, clamped to the format's range and rounded to nearest, ties to even
 * A NaN or an infinity makes its scale NaN, and the data under that scale NaN (MXFP4: 0). */
typedef struct {
    const void *x; /* [rows, cols] */
    tfan_dtype dtype;
    int64_t rows, cols, row_stride, col_stride;
    /* The result, whole or field by field. TFAN_PER_TENSOR needs its amax. */
    __extension__ union {
        tfan_quantized_tensor y;
        struct {
            tfan_format format;
            tfan_scaling scaling;
            tfan_quantized plain, transposed;
            bool gemm_scales;
            float *amax;
        };
    };

    /* Delayed scaling, optional with TFAN_PER_TENSOR, on the call's device. If it is positive and
     * finite it replaces amax in the scale, and x is read only once. A NaN or an infinity in x then
     * changes no other element's data. */
    const float *given_amax;

    /* MXFP4 only. */
    tfan_scale_rule scale_rule;
    const int64_t *seed; /* on the call's device; optional: rounds stochastically */
} tfan_quantize_params;

/* For an operator that can also quantise a result of its own. The fields and the bits are those of
 * tfan_quantize on that result, rounded to its dtype. All zeros asks for nothing. */
typedef struct {
    tfan_quantized_tensor y;
    const float *given_amax;
    tfan_scale_rule scale_rule;
    const int64_t *seed;
} tfan_quantize_request;

/* y = data * scale, in fp32, rounded to y's dtype. All three are dense. */
typedef struct {
    const void *data, *scales;
    int64_t rows, cols;
    tfan_format format;
    tfan_scaling scaling;
    void *y; /* result [rows, cols], aligned to 16 bytes */
    tfan_dtype dtype;
} tfan_dequantize_params;

/* Whether the format, the scaling and the copies' sizes go together. It reads no pointer. */
TFAN_API tfan_status tfan_check_quantized(const tfan_quantized_tensor *t);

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
 * entries all in flight takes unknown amaxes, as its recompute then does. Forwards with one hash
 * are told apart by their `number`. With none, they share their amaxes until all that are
 * checkpointed have had their backward.
 */

enum { TFAN_AMAX_LOG_BYTES = 14424 };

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
    tfan_dtype dtype;
} tfan_amax_operand;

/* A prediction is the largest amax of a row's history, or its newest, times 2^margin. */
typedef struct {
    tfan_amax_history history;
    bool most_recent;
    int64_t margin; /* from -126 to 127 */
    /* x, or any matrix that it is made from, and the weight. Read only for `in_force` with a log.
     */
    tfan_amax_operand operands[2];
    bool is_checkpointed; /* a recompute may follow, so the log keeps this forward's amaxes */
    bool is_recompute;    /* takes the amaxes that are logged for them, or else unknown ones */
    bool keeps_graph;     /* of a recompute: another may follow its backward */
    /* Optional result [3], for a forward pass: the amaxes for x and the weight, and their place in
     * the log. */
    float *in_force;
    float *gradient_amax; /* optional result: the prediction for dy */
    /* Optional, from 1 to 2^55: rises from one checkpoint to the next. A recompute's is at least
     * its forward's, and below that of the next checkpoint's first. */
    uint64_t number;
    /* From this call on, the log's new entries have unknown amaxes, which cannot go stale. For a
     * caller that has no numbers, and may drop a checkpointed forward. */
    bool stops_predicting;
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

#endif
