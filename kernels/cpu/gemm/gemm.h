#pragma once

#include "turbofan/gemm.h"

/* For checked products whose c is not empty. */
int64_t gemm_cpu_scratch_bytes(const tfan_gemm_params *p, const tfan_device *device);
void gemm_cpu(const tfan_gemm_params *p, void *memory, const tfan_device *device);
