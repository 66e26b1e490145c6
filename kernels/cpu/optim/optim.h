#pragma once

#include "shared/optim.h"

void scan_gradients_cpu(const scan_args *a, const tfan_device *device);
void adamw_cpu(const adamw_args *a, const tfan_device *device);
void copy_state_cpu(const tfan_copy_state_params *p, const tfan_device *device);
