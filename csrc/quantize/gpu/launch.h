#pragma once

#include "core/status.h"
#include "shared/bands.h"

/* `maxima` is the memory in which the job gathers its maxima, if it has any. */
tfan_status quantize_gpu(const quantize_job *job, tfan_workspace maxima, const tfan_device *device);
tfan_status quantize_groups_gpu(const grouped_job *job, bool measures, const tfan_device *device);
tfan_status zero_maxima_gpu(tfan_workspace maxima, const tfan_device *device);
tfan_status dequantize_gpu(const dequantize_job *job, const tfan_device *device);
tfan_status amax_predict_gpu(const tfan_amax_predict_params *p, const tfan_device *device);
tfan_status amax_record_gpu(const tfan_amax_record_params *p, const tfan_device *device);
