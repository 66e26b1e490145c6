/* The optimiser: operators on lists of dense tensors, in two launches however long a list is. */
#ifndef TURBOFAN_OPTIM_H
#define TURBOFAN_OPTIM_H

#include "rows.h"

/* The work is dealt out in chunks of this many elements. Each tensor starts a new one. */
enum { TFAN_CHUNK_ELEMENTS = 16384 };

/* A list has fewer than 2^31 entries, and fewer than 2^31 chunks. */
typedef struct {
    int64_t count;
    const void *entries;        /* in the host's memory, and read only during the call */
    const void *device_entries; /* on a GPU, a copy in its memory, made ahead on the stream */
} tfan_list;

/* It stands for g = values / loss_scale * min(1, max_norm / (norm + 1e-6)), in fp32. */
typedef struct {
    tfan_vector values;
    int64_t elements;
    int64_t first_chunk;     /* how many chunks the list's earlier entries have */
    const float *loss_scale; /* optional */
    const float *norm;       /* optional: without it nothing is clipped */
    float max_norm;
} tfan_gradient;

/* One pass over every g. The sum's order depends only on the sizes, dtypes and alignments. */
typedef struct {
    tfan_list gradients;   /* of tfan_gradient */
    float *sum_of_squares; /* result; optional */
    int64_t *zeros;        /* result; optional */
    bool overwrite;        /* g replaces the values */
} tfan_scan_gradients_params;

typedef struct {
    double lr, beta1, beta2, eps, weight_decay;
    const float *device_lr; /* optional, in place of lr */
    bool coupled_decay;     /* plain Adam: weight_decay * w is added to g */
} tfan_adamw_options;

/* How a moment or a master weight is stored. It continues tfan_dtype. */
typedef enum {
    TFAN_STATE_F32 = TFAN_F32,
    TFAN_STATE_BF16 = TFAN_BF16,
    /* An element stands for its product with its group's scale: the power of two that puts the
     * group's largest finite magnitude from 2^14 up to 2^15. Only 0 is stored as 0. */
    TFAN_STATE_SCALED_F16 = TFAN_F16,
    /* Of an fp32 weight beside its bf16 parameter: the int16_t to add to the bits of the widened
     * parameter. That is the weight rounded to nearest, with ties away from 0. */
    TFAN_STATE_REMAINDER,
} tfan_state_format;

/* The neighbouring elements that share a scale. */
enum { TFAN_STATE_GROUP = 128 };

typedef struct {
    void *data;
    tfan_state_format format;
    float *scales; /* only for TFAN_STATE_SCALED_F16: [ceil(elements / TFAN_STATE_GROUP)] */
} tfan_state;

/* All have the gradient's elements, and all but the gradient are updated in place. */
typedef struct {
    tfan_gradient gradient;
    tfan_state weight;
    /* Optional: the 16-bit parameter whose master `weight` is. A 16-bit gradient has its dtype. */
    tfan_vector rounded;
    tfan_state exp_avg, exp_avg_sq; /* not remainders */
    float *step;                    /* one count, which no other entry shares */
    tfan_adamw_options options;
} tfan_adamw_tensor;

/* step += 1                     w *= 1 - lr * weight_decay
 * m += (1 - beta1) * (g - m)    v = beta2 * v + (1 - beta2) * g^2
 * w -= lr * m / (1 - beta1^step) / (sqrt(v / (1 - beta2^step)) + eps)
 *
 * All of that is in fp32. What is then stored in bf16 or fp16 is rounded stochastically, by a hash
 * of its own bits and `step`, so that changes below its last place add up.
 *
 * An element of `rounded` that is not its weight's rounding has been edited, and first replaces
 * that weight. Beside remainders it is a part of the weight anyway. */
typedef struct {
    tfan_list tensors;   /* of tfan_adamw_tensor */
    const float *skip;   /* optional: unless it is 0, nothing is written */
    bool trusts_weights; /* no edit is looked for */
} tfan_adamw_params;

/* Stores the same values in another format, rounded to nearest. The two do not overlap. */
typedef struct {
    tfan_state to, from;
    const void *rounded; /* the bf16 parameter, if either is remainders */
    int64_t elements;    /* at most 2^40 */
} tfan_copy_state_params;

/* Every call checks its options so: all are finite and not negative, and the betas are below 1. */
TFAN_API tfan_status tfan_check_adamw_options(const tfan_adamw_options *options);

TFAN_API tfan_status tfan_scan_gradients_workspace(const tfan_scan_gradients_params *p,
                                                   const tfan_device *device, size_t *bytes);
TFAN_API tfan_status tfan_scan_gradients(const tfan_scan_gradients_params *p,
                                         const tfan_device *device, tfan_workspace workspace);

TFAN_API tfan_status tfan_adamw(const tfan_adamw_params *p, const tfan_device *device);
TFAN_API tfan_status tfan_copy_state(const tfan_copy_state_params *p, const tfan_device *device);

#endif
