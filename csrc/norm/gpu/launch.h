/* Plans and launches the norm kernels on a GPU. The params have been checked. */
#pragma once

#include "core/scratch.h"

tfan_status norm_fwd_gpu(const tfan_norm_fwd_params *p, int count, const tfan_device *device);
tfan_status norm_bwd_gpu(const tfan_norm_bwd_params *p, int count, const tfan_device *device,
                         scratch memory);
