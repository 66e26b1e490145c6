/* RMSNorm and LayerNorm on the CPU. The params have been checked. */
#pragma once

#include "shared/common.h"
#include "turbofan/norm.h"

void norm_fwd_cpu(const tfan_norm_fwd_params *p, const tfan_device *device);

size_t norm_bwd_cpu_workspace(const tfan_norm_bwd_params *p);
void norm_bwd_cpu(const tfan_norm_bwd_params *p, const tfan_device *device, void *workspace);

typedef struct {
    const tfan_norm_bwd_params *p;
    int64_t tasks;
    double *dweight, *dbias; /* [tasks, cols] partial sums, or NULL */
} norm_bwd_job;
