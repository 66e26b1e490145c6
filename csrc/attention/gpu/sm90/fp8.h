/* The pass that turns attention's operands into the tiles of an FP8 variant. */
#pragma once

#include "plan.h"

/* Fills in `tiles` too. The backward passes `dout`, and gets rounded copies of what it multiplies
 * in 16 bits. */
attn_fp8_args plan_fp8_tiles(const tfan_attn_params *p, const tfan_attn_tensor *dout, int dim,
                             fp8_tiles tiles[OPERANDS], scratch_divider *divider);

tfan_status run_fp8_quantizer(const attn_fp8_args *args, const attn_variant *variant,
                              const tfan_device *device);
