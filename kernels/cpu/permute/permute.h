#pragma once

#include "shared/permute.h"

void group_offsets_cpu(const tfan_group_offsets_params *p);
void sort_routes_cpu(const tfan_sort_routes_params *p);
void combine_cpu(const tfan_combine_params *p, const tfan_device *device);
void row_dots_cpu(const tfan_row_dots_params *p, const tfan_device *device);
void group_sums_cpu(const tfan_group_sums_params *p, const tfan_device *device);
void add_rows_cpu(const tfan_add_rows_params *p, const tfan_device *device);
