/* What the products' entry points share: the checks, and the choice and running of a kernel. */
#pragma once

#include "gemm/gpu/sm90/launch.h"

typedef struct {
    gpu_facts facts;
    bool on_sm90; /* no other kernel takes a job that has an epilogue */
    int64_t scratch_bytes;
} gemm_plan;

/* All of a call but c's address and strides, which check_gemm_result() is for. */
tfan_status check_gemm(const tfan_gemm_params *p, const tfan_device *device);
tfan_status check_gemm_result(const tfan_gemm_params *p);

/* For checked jobs, which may be empty. `memory` has the plan's scratch_bytes. */
tfan_status plan_gemm(gemm_plan *plan, const gemm_job *job, const tfan_device *device);
tfan_status run_gemm(const gemm_plan *plan, const gemm_job *job, void *memory,
                     const tfan_device *device);
