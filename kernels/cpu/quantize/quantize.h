#pragma once

#include "shared/bands.h"

/* `maxima` is the memory in which the job gathers its maxima, if it has any. */
void quantize_cpu(const quantize_job *job, tfan_workspace maxima, const tfan_device *device);
/* A pass that `measures` raises the maxima, and writes no copy. */
void quantize_groups_cpu(const grouped_job *job, bool measures, const tfan_device *device);
void dequantize_cpu(const dequantize_job *job, const tfan_device *device);
