/* FP8 attention for kernels that know no FP8: copies of q, k and v, rounded to it and widened. */
#pragma once

#include "core/status.h"

/* Lays the copies out in `memory`, which may be NULL, and returns how many bytes they take. */
size_t attn_place_rounded(const tfan_attn_params *p, void *memory, tfan_attn_tensor rounded[3]);

/* The params have been checked. */
tfan_status attn_round_fp8(const tfan_attn_params *p, const tfan_attn_tensor rounded[3],
                           const tfan_device *device);
