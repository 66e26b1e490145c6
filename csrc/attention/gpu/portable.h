/* Plans and launches attention on any GPU with tensor cores. The params have been checked, and do
 * not have `fp8` set. */
#pragma once

#include "core/gpu/runtime.h"

tfan_status attn_fwd_portable(const tfan_attn_params *p, const tfan_device *device,
                              const gpu_facts *facts, scratch memory);
tfan_status attn_bwd_portable(const tfan_attn_bwd_params *p, const tfan_device *device,
                              const gpu_facts *facts, scratch memory);
