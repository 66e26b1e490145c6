/* The router's CPU kernels. */
#pragma once

#include "common.h"
#include "turbofan/router.h"

/* The params have been checked. */
size_t route_fwd_cpu_workspace(const tfan_route_fwd_params *p);
void route_fwd_cpu(const tfan_route_fwd_params *p, const tfan_device *device, float *partials);
void route_bwd_cpu(const tfan_route_bwd_params *p, const tfan_device *device);
void balance_loss_cpu(const tfan_balance_params *p);
void gating_factors_cpu(const tfan_gating_factors_params *p, const tfan_device *device);
