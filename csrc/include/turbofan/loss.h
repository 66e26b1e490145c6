/* Cross-entropy. A row holds one token's logits, and for its target t among all V classes
 *
 *     z    = cap(logit_scale * logits),   cap(x) = softcap * tanh(x / softcap)
 *     loss = lse(z) - (1 - label_smoothing) * z[t] - label_smoothing * mean(z) + z_loss * lse(z)^2
 *
 * in fp32. An ignored token's row is not read, and its loss and gradient are 0. Any other target
 * outside 0 to V - 1 is refused on the CPU, and on a GPU makes its loss and gradient NaN. Arrays
 * have one dense element for each row, and are on the call's device. */
#ifndef TURBOFAN_LOSS_H
#define TURBOFAN_LOSS_H

#include "rows.h"

typedef struct {
    float logit_scale;     /* not negative; 1 for none */
    float label_smoothing; /* from 0 to 1 */
    float softcap, z_loss; /* not negative */
} tfan_loss_options;

/* The classes may be split into parts, such as one for each rank. A call's logits are then those of
 * the classes from offsets[part] up to offsets[part + 1], and V is offsets[parts], below 2^31. */
typedef struct {
    const int64_t *target;
    int64_t ignore_index;
    const int64_t *offsets; /* NULL if the logits have all classes */
    int part, parts;
} tfan_loss_targets;

/* Of some of a row's u. That is z without its last factor: the logit itself, or its tanh. */
typedef struct {
    float maximum;
    float sum;        /* of exp(z - the largest z) */
    float gap, count; /* under label smoothing, the sum of maximum - u and its number of terms */
    float at_target;  /* u[t], or 0 if that is not among them */
    uint32_t argmax;  /* the first column with the maximum, if that was asked for */
} tfan_loss_stats;

enum { TFAN_TARGET_ELSEWHERE = -1, TFAN_TARGET_IGNORED = -2 };

/* What the backward needs of a token: dz = factor * exp(z - the largest z) - spread, which is lower
 * by 1 - label_smoothing in the target's column. `maximum` is that of u. */
typedef struct {
    float maximum, factor, spread;
    int32_t column; /* among the call's own, or one of the two above */
} tfan_loss_token;

typedef struct {
    float *losses;
    tfan_loss_token *tokens;
    int64_t *argmax; /* optional: the first class with the largest z, or 0 for an ignored token */
} tfan_loss_results;

typedef struct {
    tfan_row_shape shape;
    tfan_rows logits;
    tfan_loss_targets targets;
    tfan_loss_options options;
    /* With all classes it writes `results`, and `dlogits` if that is set: the gradient of each
     * token's own loss, for little more than the cost of writing it. */
    tfan_loss_results results;
    tfan_rows dlogits; /* in logits' dtype; it may be `logits` itself */
    /* With a part it writes only these, which have an argmax if `results` has one. */
    tfan_loss_stats *stats;
} tfan_loss_fwd_params;

/* The results for one part, from the stats of all. Every part gets the same losses. */
typedef struct {
    int64_t rows;
    const tfan_loss_stats *stats; /* [parts][rows] */
    tfan_loss_targets targets;
    tfan_loss_options options;
    tfan_loss_results results;
} tfan_loss_merge_params;

/* The sum of the losses, in a fixed order, over a divisor. */
typedef struct {
    int64_t rows;
    const float *losses;
    const tfan_loss_token *tokens;
    float *loss; /* result, one element */
    /* Result, one element: how many tokens are not ignored, or 1 if all are. NULL for a sum. */
    float *divisor;
} tfan_loss_reduce_params;

typedef struct {
    tfan_row_shape shape;
    tfan_rows logits;
    const tfan_loss_token *tokens;
    tfan_loss_options options;
    const float *dlosses; /* the gradient of each token's loss; NULL for ones */
    int64_t dlosses_stride;
    tfan_rows dlogits; /* result in logits' dtype; it may be `logits` itself */
} tfan_loss_bwd_params;

/* Every call checks its options so. */
TFAN_API tfan_status tfan_check_loss_options(const tfan_loss_options *options);

TFAN_API tfan_status tfan_loss_fwd(const tfan_loss_fwd_params *p, const tfan_device *device);
TFAN_API tfan_status tfan_loss_merge(const tfan_loss_merge_params *p, const tfan_device *device);
TFAN_API tfan_status tfan_loss_reduce(const tfan_loss_reduce_params *p, const tfan_device *device);
TFAN_API tfan_status tfan_loss_bwd(const tfan_loss_bwd_params *p, const tfan_device *device);

#endif
