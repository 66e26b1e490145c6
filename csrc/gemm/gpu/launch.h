#pragma once

#include "turbofan/gemm.h"

/* The portable kernel, for checked products whose c is not empty. */
tfan_status gemm_gpu(const tfan_gemm_params *p, const tfan_device *device);
