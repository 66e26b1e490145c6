/* Random tfan_grouped_fp8 copies, and the bits that they must get. */
#pragma once

#include "factors.h"

/* For the call's sizes and groups. */
tfan_grouped_fp8 draw_grouped_fp8(const tfan_quantize_groups_params *p);

/* After expect_success(): each group has what tfan_quantize gives it alone, and the rest is as it
 * was. */
void expect_grouped_fp8(const tfan_quantize_groups_params *p);

/* Puts the offsets out of order and out of range. */
void spoil_groups(tfan_groups groups, int64_t rows);
