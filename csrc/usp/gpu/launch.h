/* Launches the kernels around a ring's blocks, on any GPU. */
#pragma once

#include "core/gpu/runtime.h"
#include "gpu/usp/kernels.h"

tfan_status attn_merge_gpu(const tfan_attn_merge_params *p, const tfan_device *device);
tfan_status usp_describe_gpu(const usp_describe_args *args, const tfan_device *device);
tfan_status usp_order_gpu(const usp_order_args *args, const tfan_device *device);
