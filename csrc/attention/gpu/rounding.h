/* Launches the rounding of q, k and v to block-scaled E4M3, on any GPU. */
#pragma once

#include "core/gpu/runtime.h"

tfan_status attn_round_fp8_gpu(const tfan_attn_params *p, const tfan_attn_tensor rounded[3],
                               const tfan_device *device);
