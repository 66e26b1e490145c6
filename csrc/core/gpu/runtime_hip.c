/* runtime.h on the HIP runtime. That is a shared library, and must be the one that made the
 * caller's streams. */
#include <hip/hip_runtime_api.h>
#include <string.h>

#include "runtime_vendor.h"

/* gfx950 has more, but runs the same variants. */
enum { USED_SHARED_BYTES = 64 << 10 };

static tfan_status from_hip(hipError_t error, const char *doing) {
    if (error == hipSuccess) return success();
    (void)hipGetLastError();
    return with_code(TFAN_RUNTIME,
                     explained("HIP failed while %s: %s", doing, hipGetErrorString(error)));
}

tfan_status make_gpu_current(int gpu) { return from_hip(hipSetDevice(gpu), "selecting the GPU"); }

static bool is_built_for(const char *target) {
    const size_t length = strlen(target);
    for (const char *word = TFAN_ARCHITECTURES; *word; word += strspn(word, " ")) {
        if (strcspn(word, " ") == length && strncmp(word, target, length) == 0) return true;
        word += strcspn(word, " ");
    }
    return false;
}

tfan_status read_gpu_facts(int gpu, gpu_facts *facts) {
    hipDeviceProp_t chip;
    TRY(from_hip(hipGetDeviceProperties(&chip, gpu), "reading the GPU's properties"));
    /* By name, since some runtimes abort when asked about a kernel that has no code for the GPU.
     * Features follow the name, as in gfx942:sramecc+:xnack-. */
    char *target = chip.gcnArchName;
    target[strcspn(target, ":")] = '\0';
    REQUIRE(is_built_for(target), TFAN_UNSUPPORTED,
            "this build of turbofan (%.30s) has no code for %.12s. Rebuild: "
            "PYTORCH_ROCM_ARCH=%.12s pip install --force-reinstall --no-deps <turbofan's source>",
            TFAN_ARCHITECTURES, target, target);
    *facts =
        (gpu_facts){.sms = chip.multiProcessorCount,
                    .lanes = chip.warpSize,
                    .max_cluster = 1,
                    .shared_bytes = USED_SHARED_BYTES,
                    .bytes_per_us = 2 * (chip.memoryClockRate / 1000) * (chip.memoryBusWidth / 8)};
    return success();
}

/* A stream's mask of compute units only slows a grid that was planned for all of them. */
void narrow_to_stream(const tfan_device *device, gpu_facts *facts) { (void)device, (void)facts; }

tfan_status gpu_run(const gpu_launch *launch, const tfan_device *device) {
    if (launch->blocks == 0) return success();
    REQUIRE(launch->blocks <= UINT32_MAX / launch->threads, TFAN_UNSUPPORTED,
            "the call needs %lld blocks of %d threads; a launch can have 2^32 - 1 threads",
            (long long)launch->blocks, launch->threads);
    const dim3 grid = {(uint32_t)launch->blocks, 1, 1}, block = {(uint32_t)launch->threads, 1, 1};
    void *args[] = {(void *)launch->args};
    return from_hip(hipLaunchKernel(launch->kernel, grid, block, args, (size_t)launch->shared_bytes,
                                    device->stream),
                    "launching a kernel");
}

tfan_status ask_resident_blocks(const gpu_launch *launch, const tfan_device *device, int sms,
                                int *blocks) {
    (void)device;
    int count = 0;
    TRY(from_hip(hipOccupancyMaxActiveBlocksPerMultiprocessor(
                     &count, launch->kernel, launch->threads, (size_t)launch->shared_bytes),
                 "counting resident blocks"));
    *blocks = count * sms;
    return success();
}

tfan_status gpu_zero(void *data, size_t bytes, const tfan_device *device) {
    return from_hip(hipMemsetAsync(data, 0, bytes, device->stream), "zeroing memory");
}
