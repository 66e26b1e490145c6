/* Plans and launches the loss's kernels on a GPU. The params have been checked. */
#pragma once

#include "core/status.h"

tfan_status loss_fwd_gpu(const tfan_loss_fwd_params *p, const tfan_device *device);
tfan_status loss_merge_gpu(const tfan_loss_merge_params *p, const tfan_device *device);
tfan_status loss_reduce_gpu(const tfan_loss_reduce_params *p, const tfan_device *device);
tfan_status loss_bwd_gpu(const tfan_loss_bwd_params *p, const tfan_device *device);
