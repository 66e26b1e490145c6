/* Attention on the CPU, with fp32 sums and in memory linear in the sequence. The params have been
 * checked. A task owns what it writes and sums it in a fixed order, so results do not depend on the
 * number of threads. */
#pragma once

#include "shared/common.h"
#include "turbofan/attention.h"

size_t attn_fwd_cpu_workspace(const tfan_attn_params *p, const tfan_device *device);
void attn_fwd_cpu(const tfan_attn_params *p, const tfan_device *device, void *workspace);

size_t attn_bwd_cpu_workspace(const tfan_attn_bwd_params *p, const tfan_device *device);
void attn_bwd_cpu(const tfan_attn_bwd_params *p, const tfan_device *device, void *workspace);

void attn_dropout_mask_cpu(const tfan_attn_params *p, uint8_t *keep, const tfan_device *device);

void attn_round_fp8_cpu(const tfan_attn_params *p, const tfan_attn_tensor rounded[3],
                        const tfan_device *device);
