/* The products that sm_90's kernels take. A job has been checked, and its c is not empty. */
#pragma once

#include "core/gpu/runtime.h"

/* A product, and at most one epilogue, whose own `gemm` is not read. */
typedef struct {
    const tfan_gemm_params *gemm;
    const tfan_gemm_glu_fwd_params *glu;
    const tfan_gemm_glu_bwd_params *glu_bwd;
} gemm_job;

/* It looks at pointers only to see which are set and how they are aligned. */
bool sm90_takes_gemm(const gemm_job *job, const gpu_facts *facts);

int64_t sm90_gemm_scratch_bytes(const gemm_job *job);

tfan_status run_gemm_sm90(const gemm_job *job, void *memory, const tfan_device *device);
