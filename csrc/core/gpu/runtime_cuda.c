/* runtime.h on the CUDA runtime. The runtime is linked statically and the driver is found at run
 * time, so the library loads on a machine that has neither. */
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <pthread.h>

#include "runtime_vendor.h"
#include "shared/common.h"

enum {
    /* It includes static shared memory, of which a kernel with dynamic memory has at most half. */
    DEFAULT_SHARED_LIMIT = 48 << 10,
    /* A green context's SMs may be scattered over the chip, but they come in pairs. */
    GREEN_MAX_CLUSTER = 2,
};

extern const void *const probe_kernel; /* kernels/gpu/common/probe.cu */

/* What the runtime has no call for. Each is NULL if the driver lacks it, or there is no driver. */
static struct {
    __typeof__(cuCtxGetCurrent) *current_context;
    __typeof__(cuTensorMapEncodeTiled) *encode_tensor_map;
    __typeof__(cuStreamGetGreenCtx) *green_context_of;
    __typeof__(cuGreenCtxGetDevResource) *resource_of;
} driver;

/* Not through the runtime, which may make a context on GPU 0 before it answers. */
static void look_up_driver(void) {
    void *library = dlopen("libcuda.so.1", RTLD_LAZY);
    if (!library) return;
    driver.current_context = dlsym(library, "cuCtxGetCurrent");
    driver.encode_tensor_map = dlsym(library, "cuTensorMapEncodeTiled");
    driver.green_context_of = dlsym(library, "cuStreamGetGreenCtx");
    driver.resource_of = dlsym(library, "cuGreenCtxGetDevResource");
}

static tfan_status from_cuda(cudaError_t error, const char *doing) {
    if (error == cudaSuccess) return success();
    (void)cudaGetLastError();
    return with_code(TFAN_RUNTIME,
                     explained("CUDA failed while %s: %s", doing, cudaGetErrorString(error)));
}

static tfan_status read_attribute(int *value, enum cudaDeviceAttr attribute, int gpu) {
    return from_cuda(cudaDeviceGetAttribute(value, attribute, gpu), "reading the GPU's attributes");
}

/* cudaSetDevice would put the primary context in place of a green one, or any other. */
tfan_status make_gpu_current(int gpu) {
    static pthread_once_t looked_up = PTHREAD_ONCE_INIT;
    pthread_once(&looked_up, look_up_driver);
    CUcontext context = NULL;
    int current_gpu = -1;
    if (driver.current_context && driver.current_context(&context) == CUDA_SUCCESS && context)
        TRY(from_cuda(cudaGetDevice(&current_gpu), "finding the current GPU"));
    return current_gpu == gpu ? success() : from_cuda(cudaSetDevice(gpu), "selecting the GPU");
}

tfan_status read_gpu_facts(int gpu, gpu_facts *facts) {
    int major = 0, minor = 0;
    TRY(read_attribute(&facts->sms, cudaDevAttrMultiProcessorCount, gpu));
    TRY(read_attribute(&facts->lanes, cudaDevAttrWarpSize, gpu));
    TRY(read_attribute(&facts->shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, gpu));
    TRY(read_attribute(&major, cudaDevAttrComputeCapabilityMajor, gpu));
    TRY(read_attribute(&minor, cudaDevAttrComputeCapabilityMinor, gpu));
    facts->capability = 10 * major + minor;
    int memory_khz = 0, bus_bits = 0;
    TRY(read_attribute(&memory_khz, cudaDevAttrMemoryClockRate, gpu));
    TRY(read_attribute(&bus_bits, cudaDevAttrGlobalMemoryBusWidth, gpu));
    facts->bytes_per_us = 2 * (memory_khz / 1000) * (bus_bits / 8);

    /* Features follow the code that was loaded, not the chip: PTX for sm_80 runs on sm_90 too, but
     * without the instructions that clusters and dependent launches rely on. */
    struct cudaFuncAttributes probe;
    const cudaError_t error = cudaFuncGetAttributes(&probe, probe_kernel);
    if (error == cudaErrorNoKernelImageForDevice || error == cudaErrorInvalidDeviceFunction) {
        (void)cudaGetLastError();
        return with_code(
            TFAN_UNSUPPORTED,
            explained("this build of turbofan (%.60s) has no code for sm_%d. Rebuild: "
                      "TORCH_CUDA_ARCH_LIST=%d.%d pip install --force-reinstall --no-deps "
                      "<turbofan's source>",
                      TFAN_ARCHITECTURES, facts->capability, major, minor));
    }
    TRY(from_cuda(error, "loading turbofan's kernels"));
    facts->max_cluster = probe.ptxVersion >= 90 ? 8 : 1;
    facts->dependent_launch = probe.ptxVersion >= 90;
    return success();
}

/* The default stream is the current context's. No answer is kept, since handles are used again.
 * A driver that gives none has no green contexts. */
void narrow_to_stream(const tfan_device *device, gpu_facts *facts) {
    CUgreenCtx green = NULL;
    if (!driver.green_context_of ||
        driver.green_context_of(device->stream, &green) != CUDA_SUCCESS || !green)
        return;
    CUdevResource share = {0};
    if (driver.resource_of(green, &share, CU_DEV_RESOURCE_TYPE_SM) != CUDA_SUCCESS) return;
    if (share.sm.smCount == 0 || share.sm.smCount >= (unsigned)facts->sms) return;
    facts->sms = (int)share.sm.smCount;
    facts->max_cluster = (int)min_i64(facts->max_cluster, min_i64(GREEN_MAX_CLUSTER, facts->sms));
}

static tfan_status reserve_shared_memory(const gpu_launch *launch) {
    if (launch->shared_bytes <= DEFAULT_SHARED_LIMIT / 2) return success();
    return from_cuda(cudaFuncSetAttribute(launch->kernel,
                                          cudaFuncAttributeMaxDynamicSharedMemorySize,
                                          (int)max_i64(launch->shared_bytes, DEFAULT_SHARED_LIMIT)),
                     "reserving shared memory");
}

static tfan_status configure(const gpu_launch *launch, const tfan_device *device,
                             cudaLaunchConfig_t *config, cudaLaunchAttribute attributes[2]) {
    REQUIRE(launch->blocks <= INT32_MAX, TFAN_UNSUPPORTED,
            "the call needs %lld blocks; a launch can have 2^31 - 1", (long long)launch->blocks);
    TRY(reserve_shared_memory(launch));
    *config = (cudaLaunchConfig_t){
        .gridDim = {(unsigned)launch->blocks, 1, 1},
        .blockDim = {(unsigned)launch->threads, 1, 1},
        .dynamicSmemBytes = (size_t)launch->shared_bytes,
        .stream = device->stream,
        .attrs = attributes,
    };
    if (launch->cluster > 1)
        attributes[config->numAttrs++] =
            (cudaLaunchAttribute){.id = cudaLaunchAttributeClusterDimension,
                                  .val.clusterDim = {(unsigned)launch->cluster, 1, 1}};
    if (launch->pdl && !device->serial_launches && selected_facts(device)->dependent_launch)
        attributes[config->numAttrs++] =
            (cudaLaunchAttribute){.id = cudaLaunchAttributeProgrammaticStreamSerialization,
                                  .val.programmaticStreamSerializationAllowed = 1};
    return success();
}

tfan_status gpu_run(const gpu_launch *launch, const tfan_device *device) {
    if (launch->blocks == 0) return success();
    cudaLaunchConfig_t config;
    cudaLaunchAttribute attributes[2];
    TRY(configure(launch, device, &config, attributes));
    void *args[] = {(void *)launch->args};
    return from_cuda(cudaLaunchKernelExC(&config, launch->kernel, args), "launching a kernel");
}

tfan_status ask_resident_blocks(const gpu_launch *launch, const tfan_device *device, int sms,
                                int *blocks) {
    int count = 0;
    if (launch->cluster > 1) {
        const gpu_launch one_cluster = {.kernel = launch->kernel,
                                        .blocks = launch->cluster,
                                        .threads = launch->threads,
                                        .shared_bytes = launch->shared_bytes,
                                        .cluster = launch->cluster};
        cudaLaunchConfig_t config;
        cudaLaunchAttribute attributes[2];
        TRY(configure(&one_cluster, device, &config, attributes));
        TRY(from_cuda(cudaOccupancyMaxActiveClusters(&count, launch->kernel, &config),
                      "counting resident clusters"));
        *blocks = count * launch->cluster;
    } else {
        TRY(reserve_shared_memory(launch)); /* or the answer is 0 */
        TRY(from_cuda(cudaOccupancyMaxActiveBlocksPerMultiprocessor(
                          &count, launch->kernel, launch->threads, (size_t)launch->shared_bytes),
                      "counting resident blocks"));
        *blocks = count * sms;
    }
    return success();
}

tfan_status gpu_zero(void *data, size_t bytes, const tfan_device *device) {
    return from_cuda(cudaMemsetAsync(data, 0, bytes, device->stream), "zeroing memory");
}

tfan_status gpu_encode_tensor_map(tensor_map *map, const tensor_map_spec *spec) {
    REQUIRE(driver.encode_tensor_map, TFAN_RUNTIME,
            "the NVIDIA driver lacks cuTensorMapEncodeTiled; update it");
    cuuint64_t sizes[TENSOR_MAP_MAX_RANK], stride_bytes[TENSOR_MAP_MAX_RANK - 1];
    cuuint32_t box[TENSOR_MAP_MAX_RANK], steps[TENSOR_MAP_MAX_RANK];
    for (int i = 0; i < TENSOR_MAP_MAX_RANK; i++) {
        sizes[i] = spec->sizes[i], box[i] = spec->box[i], steps[i] = 1;
        if (i > 0) stride_bytes[i - 1] = spec->strides[i - 1] * spec->element_bytes;
    }
    static const CUtensorMapDataType float_types[] = {CU_TENSOR_MAP_DATA_TYPE_FLOAT32,
                                                      CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
                                                      CU_TENSOR_MAP_DATA_TYPE_FLOAT16};
    const CUtensorMapDataType type = spec->is_summed            ? float_types[spec->dtype]
                                     : spec->element_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                                     : spec->element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                                                : CU_TENSOR_MAP_DATA_TYPE_UINT32;
    const CUtensorMapSwizzle swizzle = spec->swizzle_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                                       : spec->swizzle_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                       : spec->swizzle_bytes == 32 ? CU_TENSOR_MAP_SWIZZLE_32B
                                                                   : CU_TENSOR_MAP_SWIZZLE_NONE;
    const CUresult result = driver.encode_tensor_map(
        (CUtensorMap *)map, type, spec->rank, spec->data, sizes, stride_bytes, box, steps,
        CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
        spec->reads_ahead ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    REQUIRE(result == CUDA_SUCCESS, TFAN_RUNTIME, "cuTensorMapEncodeTiled failed with error %d",
            (int)result);
    return success();
}
