/* Between runtime.c and a vendor's file, runtime_cuda.c or runtime_hip.c, which also has the
 * launches of runtime.h. */
#pragma once

#include "runtime.h"

/* For a device that gpu_select has accepted. */
const gpu_facts *selected_facts(const tfan_device *device);

/* ---- The vendor's ---- */

tfan_status make_gpu_current(int gpu);

/* Fails if this build has no code for the GPU, which is current. */
tfan_status read_gpu_facts(int gpu, gpu_facts *facts);

tfan_status ask_resident_blocks(const gpu_launch *launch, const tfan_device *device, int *blocks);
