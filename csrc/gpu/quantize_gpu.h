#pragma once

#include "../status.h"
#include "quantize.h"

/* `maxima` is the memory in which the job gathers its maxima, if it has any. */
tfan_status quantize_gpu(const quantize_job *job, tfan_workspace maxima, const tfan_device *device);
tfan_status dequantize_gpu(const tfan_dequantize_params *p, const tfan_device *device);
