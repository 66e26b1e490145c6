/* Plans and launches attention on sm_90. The params have been checked. */
#pragma once

#include "core/gpu/runtime.h"

/* Whether the pass takes this call with `fp8` set. */
bool attn_fwd_sm90_takes_fp8(const tfan_attn_params *p);
bool attn_bwd_sm90_takes_fp8(const tfan_attn_params *p);

tfan_status attn_fwd_sm90(const tfan_attn_params *p, const tfan_device *device,
                          const gpu_facts *facts, scratch memory);
tfan_status attn_bwd_sm90(const tfan_attn_bwd_params *p, const tfan_device *device,
                          const gpu_facts *facts, scratch memory);
