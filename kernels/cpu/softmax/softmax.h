/* Softmax on the CPU. The params have been checked. */
#pragma once

#include "shared/common.h"
#include "turbofan/softmax.h"

void softmax_fwd_cpu(const tfan_softmax_fwd_params *p, const tfan_device *device);
void softmax_bwd_cpu(const tfan_softmax_bwd_params *p, const tfan_device *device);
