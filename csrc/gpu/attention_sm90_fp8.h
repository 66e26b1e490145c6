/* The pass that turns q, k and v into the FP8 forward's tiles. */
#pragma once

#include "attention_sm90_plan.h"

attn_fp8_args plan_fp8_tiles(const tfan_attn_params *p, int dim, scratch_divider *divider);

tfan_status run_fp8_quantizer(const attn_fp8_args *args, const attn_variant *variant,
                              const tfan_device *device);
