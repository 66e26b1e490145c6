/* Attention on the CPU. The params have been checked. */
#pragma once

#include "common.h"

size_t attn_fwd_cpu_workspace(const tfan_device *device);
void attn_fwd_cpu(const tfan_attn_params *p, const tfan_device *device, void *workspace);

size_t attn_bwd_cpu_workspace(const tfan_attn_bwd_params *p, const tfan_device *device);
void attn_bwd_cpu(const tfan_attn_bwd_params *p, const tfan_device *device, void *workspace);
