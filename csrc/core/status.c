#include "status.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "cpu/isa/paths.h"
#include "scratch.h"

tfan_status explained(const char *format, ...) {
    tfan_status status = {.code = TFAN_RUNTIME};
    va_list values;
    va_start(values, format);
    (void)vsnprintf(status.why, sizeof status.why, format, values);
    va_end(values);
    return status;
}

const char *dtype_name(tfan_dtype dtype) {
    return dtype == TFAN_F32 ? "float32" : dtype == TFAN_BF16 ? "bfloat16" : "float16";
}

static tfan_status check_cpu_path(void) {
    const char *name = getenv(PATH_VARIABLE);
    const path_number number = named_path(name);
    REQUIRE(number != PATH_COUNT, TFAN_INVALID,
            PATH_VARIABLE
            " is '%.60s'; it must be portable, avx2, avx512, avx512_bf16, amx or empty",
            name);
    REQUIRE(number <= best_path(), TFAN_UNSUPPORTED,
            PATH_VARIABLE " is '%s', but the best path that this machine and build can run is '%s'",
            path_name(number), path_name(best_path()));
    return success();
}

tfan_status check_call(const void *params, const tfan_device *device) {
    REQUIRE(params && device, TFAN_INVALID, "params and device must not be NULL");
    REQUIRE(device->kind == TFAN_CPU || device->kind == TFAN_GPU, TFAN_INVALID,
            "device kind is %d; it must be TFAN_CPU or TFAN_GPU", (int)device->kind);
    if (device->kind == TFAN_CPU) return check_cpu_path();
    REQUIRE(runs_on_gpu(device), TFAN_UNSUPPORTED,
            "this build of turbofan has no GPU code. Put nvcc or hipcc on PATH, leave "
            "TURBOFAN_CPU_ONLY unset and reinstall: pip install --force-reinstall --no-deps "
            "<turbofan's source>");
    return success();
}

tfan_status check_dtype(const char *name, tfan_dtype dtype) {
    REQUIRE(dtype == TFAN_F32 || dtype == TFAN_BF16 || dtype == TFAN_F16, TFAN_INVALID_DTYPE,
            "%s has dtype code %d; it must be TFAN_F32, TFAN_BF16 or TFAN_F16", name, (int)dtype);
    return success();
}

tfan_status check_workspace(tfan_workspace workspace, size_t needed) {
    if (needed == 0) return success();
    REQUIRE(workspace.bytes >= needed, TFAN_INVALID, "workspace has %zu bytes; this call needs %zu",
            workspace.bytes, needed);
    REQUIRE(workspace.data && aligned_16(workspace.data), TFAN_INVALID,
            "workspace is at %p; it must be aligned to 16 bytes and not NULL", workspace.data);
    return success();
}

const char *tfan_gpu_architectures(void) { return TFAN_ARCHITECTURES; }
