#pragma once

#include "shared/gemm_glu.h"

void grouped_glu_cpu(const grouped_glu *job, const tfan_device *device);
