#pragma once

#include "core/gpu/runtime.h"
#include "gpu/optim/kernels.h"

tfan_status scan_gradients_gpu(const scan_args *a, const tfan_device *device);
tfan_status adamw_gpu(const adamw_args *a, const tfan_device *device);
tfan_status copy_state_gpu(const tfan_copy_state_params *p, const tfan_device *device);
