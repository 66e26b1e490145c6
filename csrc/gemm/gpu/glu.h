/* The GLU after a grouped product, as a kernel of its own. */
#pragma once

#include "gpu/gemm/glu.h"
#include "quantize/groups.h"

typedef struct {
    bool in_bands;
    bool casts[GLU_RESULTS]; /* the kernel writes that result's copies, if it has any */
    int64_t partials_bytes;
} grouped_glu_plan;

/* The job's matrices that are not set yet will be aligned. */
tfan_status plan_grouped_glu_gpu(grouped_glu_plan *plan, const grouped_glu *job, bool is_backward,
                                 const tfan_device *device);

tfan_status grouped_glu_gpu(const grouped_glu_plan *plan, const grouped_glu *job,
                            const grouped_plan copies[GLU_RESULTS], float *partials,
                            const tfan_device *device);
