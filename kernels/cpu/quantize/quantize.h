#pragma once

#include "shared/quantize.h"

/* `maxima` is the memory in which the job gathers its maxima, if it has any. */
void quantize_cpu(const quantize_job *job, tfan_workspace maxima, const tfan_device *device);
void dequantize_cpu(const dequantize_job *job, const tfan_device *device);
