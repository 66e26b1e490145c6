#pragma once

#include "quantize/producer.h"
#include "shared/glu.h"

typedef struct {
    bool in_packets, in_tiles;
    int tile_bytes; /* the shared memory of the kernel that stages tiles; 0 if that cannot run */
    producer_role most;     /* for plan_production() */
    int64_t partials_bytes; /* dbias's */
} glu_gpu_plan;

tfan_status plan_glu_gpu(glu_gpu_plan *plan, const glu_job *job, const tfan_device *device);
tfan_status glu_gpu(const glu_gpu_plan *plan, const glu_job *job, const quantize_job *quantize,
                    float *partials, const tfan_device *device);
