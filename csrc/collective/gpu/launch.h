#pragma once

#include "core/status.h"

/* For calls that fit, and are not empty. */
tfan_status reduce_norm_gpu(const tfan_reduce_norm_params *p, const tfan_peers *peers,
                            const tfan_device *device);
tfan_status gather_norm_gpu(const tfan_gather_norm_params *p, const tfan_peers *peers,
                            const tfan_device *device);
