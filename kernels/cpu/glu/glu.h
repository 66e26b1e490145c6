#pragma once

#include "shared/glu.h"

void glu_cpu(const glu_job *job, const tfan_device *device);
