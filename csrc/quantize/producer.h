/* Producers: operators that quantise their own result, with the quantiser's bits.
 *
 * One plans, claims its scratch memory, begins, runs its own kernel and finishes. That kernel does
 * as `job.producer` says, and the quantiser then does whatever is left. */
#pragma once

#include "core/scratch.h"
#include "shared/quantize.h"

typedef struct {
    void *data; /* NULL if the caller wants only the copies */
    tfan_dtype dtype;
    int64_t rows, cols, row_stride;
    bool is_scratch; /* the caller wants only the copies, and lends `data` for the values */
} produced_matrix;

typedef struct {
    /* The producer writes its values to job.p.x, with job.p.row_stride. That is the caller's matrix
     * or else dense scratch memory, which is left out where the copies are sure to need none. */
    quantize_job job;
    tfan_workspace maxima;
    bool is_requested;
} production;

static inline bool is_requested(const tfan_quantize_request *request) {
    const tfan_quantized_tensor *y = &request->y;
    return has_copies(y) || y->plain.data || y->transposed.data || y->amax;
}

/* Checks the request. `most` is the largest role that the producer has a kernel for, which on the
 * CPU is none. A kernel that casts has to visit each of tiles_of_source(). */
tfan_status plan_production(production *plan, const tfan_quantize_request *request,
                            produced_matrix x, producer_role most, scratch_divider *memory);

tfan_status begin_production(const production *plan, const tfan_device *device);
tfan_status finish_production(const production *plan, const tfan_device *device);
