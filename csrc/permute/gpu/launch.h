/* Plans and launches the permutation kernels on a GPU. The params have been checked. */
#pragma once

#include "core/scratch.h"

tfan_status group_offsets_gpu(const tfan_group_offsets_params *p, const tfan_device *device);
tfan_status sort_routes_gpu(const tfan_sort_routes_params *p, const tfan_device *device,
                            scratch memory);
tfan_status combine_gpu(const tfan_combine_params *p, const tfan_device *device);
tfan_status row_dots_gpu(const tfan_row_dots_params *p, const tfan_device *device);
tfan_status group_sums_gpu(const tfan_group_sums_params *p, const tfan_device *device,
                           scratch memory);
tfan_status add_rows_gpu(const tfan_add_rows_params *p, const tfan_device *device, scratch memory);
