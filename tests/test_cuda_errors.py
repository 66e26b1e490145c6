"""What the library makes of failures that a working GPU cannot show. Stand-ins answer for CUDA's runtime."""

import subprocess

import pytest

from tools import build_library

pytestmark = pytest.mark.skipif(build_library.find_nvcc() is None, reason="needs CUDA's headers")

# An sm_120 that the build has no code for, and that refuses whatever it is asked to do.
PROGRAM = r"""
#include <stdio.h>
#include "gpu/runtime_cuda.c"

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


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    cuda = build_library.Cuda(build_library.find_nvcc(), ["sm_80", "sm_90a"])
    csrc, program = build_library.ROOT / "csrc", tmp_path_factory.mktemp("cuda") / "program"
    flags = [*build_library.c_flags(cuda), f"-I{csrc}", "-w", "-ffunction-sections", "-Wl,--gc-sections"]
    command = ["cc", *flags, csrc / "status.c", "-xc", "-", "-o", program]
    subprocess.run(command, input=PROGRAM, text=True, check=True)
    return subprocess.check_output([program], text=True).splitlines()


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
