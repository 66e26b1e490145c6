/* The grouped quantiser in steps, for operators that quantise a result of their own. */
#pragma once

#include "core/scratch.h"
#include "shared/bands.h"

typedef struct {
    grouped_job job;
    tfan_workspace maxima; /* empty if the scaling needs no pass to measure */
} grouped_plan;

static inline bool asks_for_copies(const tfan_grouped_fp8 *y) {
    return y->plain.scales || y->transposed.scales;
}

/* Checks all of the call but x's address. */
tfan_status plan_grouped(grouped_plan *plan, const tfan_quantize_groups_params *p,
                         scratch_divider *memory);

tfan_status zero_grouped_maxima(const grouped_plan *plan, const tfan_device *device);

/* The whole of the quantiser's work. */
tfan_status run_grouped(const grouped_plan *plan, const tfan_device *device);
