#pragma once

#include "core/scratch.h"
#include "shared/rope.h"

/* The pass has been checked, and has elements. */
tfan_status rope_gpu(const rope_pass *pass, const tfan_device *device, scratch memory);

tfan_status rope_clear_gpu(void *data, size_t bytes, const tfan_device *device);
