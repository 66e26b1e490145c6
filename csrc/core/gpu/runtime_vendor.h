/* Between runtime.c and a vendor's file, runtime_cuda.c or runtime_hip.c, which also has the
 * launches of runtime.h. */
#pragma once

#include "runtime.h"

/* The whole GPU's, for a device that gpu_select has accepted. */
const gpu_facts *selected_facts(const tfan_device *device);

/* ---- The vendor's ---- */

/* Leaves a context of that GPU in place. */
tfan_status make_gpu_current(int gpu);

/* Fails if this build has no code for the GPU, which is current. */
tfan_status read_gpu_facts(int gpu, gpu_facts *facts);

/* Takes from the whole GPU's facts what the device's stream may not use. */
void narrow_to_stream(const tfan_device *device, gpu_facts *facts);

tfan_status ask_resident_blocks(const gpu_launch *launch, const tfan_device *device, int sms,
                                int *blocks);
