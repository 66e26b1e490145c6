/* Plans and launches the softmax kernels on a GPU. The params have been checked. */
#pragma once

#include "core/status.h"

tfan_status softmax_fwd_gpu(const tfan_softmax_fwd_params *p, const tfan_device *device);
tfan_status softmax_bwd_gpu(const tfan_softmax_bwd_params *p, const tfan_device *device);
