/* Plans and launches sm_90's norms that quantise. The params have been checked. */
#pragma once

#include "core/gpu/runtime.h"
#include "gpu/norm/sm90/produce.h"
#include "quantize/producer.h"

/* `args` has the call: its members up to `job`. `result` is y or dx, which may be absent. */
bool norm_produce_takes(const norm_produce_args *args, const tfan_rows *result);

/* Whether it also beats the norm and then the quantiser. */
bool norm_produce_pays(const norm_produce_args *args, const tfan_rows *result,
                       const tfan_quantize_request *request, const gpu_facts *facts);

/* `divider` has served the plan. `accumulation` is the backward's. */
tfan_status norm_produce_sm90(norm_produce_args *args, tfan_accumulation accumulation,
                              const production *plan, scratch_divider divider,
                              const tfan_device *device, scratch memory);
