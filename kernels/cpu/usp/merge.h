/* Merging the blocks of a ring on the CPU. The params have been checked. */
#pragma once

#include "turbofan/usp.h"

void attn_merge_cpu(const tfan_attn_merge_params *p, const tfan_device *device);
