/* Plans and launches the router's kernels on a GPU. The params have been checked. */
#pragma once

#include "core/scratch.h"

tfan_status route_fwd_gpu(const tfan_route_fwd_params *p, const tfan_device *device,
                          scratch memory);
tfan_status route_bwd_gpu(const tfan_route_bwd_params *p, const tfan_device *device);
tfan_status balance_loss_gpu(const tfan_balance_params *p, const tfan_device *device);
tfan_status gating_factors_gpu(const tfan_gating_factors_params *p, const tfan_device *device);
