"""What the library makes of failures, contexts and tensor maps, without a GPU. Stand-ins answer for CUDA."""

import subprocess

import pytest

from tools import build_library

pytestmark = pytest.mark.skipif(build_library.find_nvcc() is None, reason="needs CUDA's headers")

# An sm_120 that the build has no code for, and that refuses whatever it is asked to do.
PROGRAM = r"""
#include <stdio.h>
#include "core/gpu/runtime_cuda.c"

const void *const probe_kernel = NULL;
const gpu_facts *selected_facts(const tfan_device *device) { return NULL; }
cudaError_t cudaGetLastError(void) { return cudaSuccess; }
const char *cudaGetErrorString(cudaError_t error) { return "its reason"; }
cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int gpu) {
    *value = attribute == cudaDevAttrComputeCapabilityMajor ? 12 : 0;
    return cudaSuccess;
}
cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *kernel) {
    return cudaErrorNoKernelImageForDevice;
}
cudaError_t cudaFuncSetAttribute(const void *kernel, enum cudaFuncAttribute attribute, int value) {
    return cudaErrorInvalidValue;
}
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *kernel, void **args) {
    return cudaErrorInvalidConfiguration;
}

static void report(tfan_status status) {
    const tfan_code code = status.code;
    const char *kind = code == TFAN_RUNTIME ? "runtime" : code == TFAN_UNSUPPORTED ? "unsupported" : "other";
    printf("%s: %s\n", kind, status.why);
}

int main(void) {
    const tfan_device device = {0};
    report(read_gpu_facts(0, &(gpu_facts){0}));
    report(gpu_run(&(gpu_launch){.blocks = INT32_MAX}, &device));
    report(gpu_run(&(gpu_launch){.blocks = 1, .shared_bytes = 1 << 20}, &device));
    report(gpu_run(&(gpu_launch){.blocks = (1LL << 32) + 1}, &device));
}
"""


# Two H100s. A context is its GPU's number plus 1, or GREEN; streams and green contexts are their SMs.
CONTEXTS = r"""
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include "core/gpu/runtime.c"
#include "core/gpu/runtime_cuda.c"

enum { NONE, FIRST, SECOND, GREEN = 32 };
static uintptr_t context;

static CUresult get_context(CUcontext *current) { return *current = (CUcontext)context, CUDA_SUCCESS; }
static CUresult get_green(CUstream stream, CUgreenCtx *green) {
    *green = stream ? (CUgreenCtx)stream : context == GREEN ? (CUgreenCtx)GREEN : NULL;
    return CUDA_SUCCESS;
}
static CUresult get_resource(CUgreenCtx green, CUdevResource *resource, CUdevResourceType type) {
    return resource->sm.smCount = (uintptr_t)green, CUDA_SUCCESS;
}
void *dlopen(const char *name, int flags) { return &context; }
void *dlsym(void *library, const char *name) {
    if (!strcmp(name, "cuCtxGetCurrent")) return get_context;
    if (!strcmp(name, "cuStreamGetGreenCtx")) return get_green;
    return strcmp(name, "cuGreenCtxGetDevResource") ? NULL : get_resource;
}

const void *const probe_kernel = NULL;
cudaError_t cudaGetLastError(void) { return cudaSuccess; }
const char *cudaGetErrorString(cudaError_t error) { return ""; }
cudaError_t cudaGetDevice(int *gpu) { return *gpu = context == SECOND, cudaSuccess; }
cudaError_t cudaSetDevice(int gpu) { return context = FIRST + gpu, cudaSuccess; }
cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int gpu) {
    return *value = attribute == cudaDevAttrMultiProcessorCount ? 132 : 0, cudaSuccess;
}
cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *kernel) {
    return attributes->ptxVersion = 90, cudaSuccess;
}
cudaError_t cudaFuncSetAttribute(const void *kernel, enum cudaFuncAttribute attribute, int value) {
    return cudaErrorUnknown;
}
cudaError_t cudaOccupancyMaxActiveClusters(int *count, const void *kernel, const cudaLaunchConfig_t *config) {
    return cudaErrorUnknown;
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *count, const void *kernel, int threads,
                                                          size_t bytes) {
    return *count = 10, cudaSuccess;
}

static void call(uintptr_t current, int gpu, uintptr_t stream) {
    const tfan_device device = {.gpu = gpu, .stream = (void *)stream};
    gpu_facts facts = {0};
    int resident = 0;
    context = current;
    gpu_select(&device, &facts);
    gpu_resident_blocks(&(gpu_launch){.kernel = &context}, &device, &resident);
    printf("context %d, %d of %d SMs, clusters of %d, %d blocks\n", (int)context, facts.sms,
           facts.all_sms, facts.max_cluster, resident);
}

int main(void) {
    call(GREEN, 0, 0);
    call(FIRST, 0, 0);
    call(FIRST, 0, 16);
    call(NONE, 0, 0);
    call(NONE, 1, 0);
    call(FIRST, 1, 0);
}
"""


# A driver that prints what it is asked to encode: an FP8 matrix, 16-bit matrices and an fp32 vector.
TENSOR_MAPS = r"""
#include <stdio.h>
#include "core/gpu/runtime_cuda.c"

static CUresult encode(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *data,
                       const cuuint64_t *sizes, const cuuint64_t *strides, const cuuint32_t *box,
                       const cuuint32_t *steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                       CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
    printf("type %d, swizzle %d at %p: %lu in boxes of %u", type, swizzle, data, sizes[0], box[0]);
    for (int i = 1; i < rank; i++)
        printf("; %lu in boxes of %u, %lu apart", sizes[i], box[i], strides[i - 1]);
    printf("\n");
    return CUDA_SUCCESS;
}

int main(void) {
    const tensor_map_spec specs[] = {
        {(void *)0x1000, 1, 2, .sizes = {7168, 300}, {7184}, {128, 256}, .swizzle_bytes = 128},
        {(void *)0x2000, 2, 3, .sizes = {40, 9, 2}, {48, 1LL << 33}, {32, 8, 1}, .swizzle_bytes = 64},
        {(void *)0x3000, 4, 1, .sizes = {100}, .box = {64}},
    };
    driver.encode_tensor_map = encode;
    for (int i = 0; i < 3; i++) gpu_encode_tensor_map(&(tensor_map){0}, &specs[i]);
}
"""


def lines_from(source, program):
    cuda = build_library.Cuda(build_library.find_nvcc(), ["sm_80", "sm_90a"])
    csrc = build_library.ROOT / "csrc"
    flags = [*build_library.c_flags(cuda), "-w", "-ffunction-sections", "-Wl,--gc-sections"]
    command = ["cc", *flags, "-pthread", csrc / "core" / "status.c", "-xc", "-", "-o", program]
    subprocess.run(command, input=source, text=True, check=True)
    return subprocess.check_output([program], text=True).splitlines()


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    return lines_from(PROGRAM, tmp_path_factory.mktemp("cuda") / "program")


def test_a_call_keeps_its_gpus_context_and_plans_for_the_streams_sms(tmp_path):
    whole = "132 of 132 SMs, clusters of 8, 1320 blocks"
    assert lines_from(CONTEXTS, tmp_path / "program") == [
        "context 32, 32 of 132 SMs, clusters of 2, 320 blocks",
        f"context 1, {whole}",
        "context 1, 16 of 132 SMs, clusters of 2, 160 blocks",
        f"context 1, {whole}",
        f"context 2, {whole}",
        f"context 2, {whole}",
    ]


def test_a_gpu_that_the_build_has_no_code_for_gets_the_command_that_rebuilds(reports):
    assert reports[0] == (
        "unsupported: this build of turbofan (sm_80 sm_90a) has no code for sm_120. Rebuild: "
        "TORCH_CUDA_ARCH_LIST=12.0 pip install --force-reinstall --no-deps <turbofan's source>"
    )


def test_a_launch_that_fails_is_an_error(reports):
    assert reports[1:] == [
        "runtime: CUDA failed while launching a kernel: its reason",
        "runtime: CUDA failed while reserving shared memory: its reason",
        "unsupported: the call needs 4294967297 blocks; a launch can have 2^31 - 1",
    ]


def test_a_tensor_map_describes_any_tensor(tmp_path):
    """The driver counts strides in bytes. Its types 0, 1 and 2 have 1, 2 and 4; swizzle n spans 16 << n."""
    assert lines_from(TENSOR_MAPS, tmp_path / "program") == [
        "type 0, swizzle 3 at 0x1000: 7168 in boxes of 128; 300 in boxes of 256, 7184 apart",
        "type 1, swizzle 2 at 0x2000: 40 in boxes of 32; 9 in boxes of 8, 96 apart; 2 in boxes of 1, "
        "17179869184 apart",
        "type 2, swizzle 0 at 0x3000: 100 in boxes of 64",
    ]
