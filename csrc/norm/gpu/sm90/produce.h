/* Plans and launches sm_90's norms that quantise. The params have been checked. */
#pragma once

#include "gpu/norm/sm90/produce.h"
#include "quantize/producer.h"

/* `args` has the call: its members up to `job`. `result` is y or dx, which may be absent. */
bool norm_produce_takes(const norm_produce_args *args, const tfan_rows *result);

/* `divider` has served the plan. */
tfan_status norm_produce_sm90(norm_produce_args *args, const production *plan,
                              scratch_divider divider, const tfan_device *device, scratch memory);
