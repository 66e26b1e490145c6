#include "launch.h"

#include "core/gpu/runtime.h"
#include "gpu/gemm/kernels.h"

tfan_status gemm_gpu(const tfan_gemm_params *p, const tfan_device *device) {
    const int by_rows = lines_are_rows(p, FACTOR_A) + lines_are_rows(p, FACTOR_B);
    const gemm_variant variant =
        p->a.scales ? gemm_fp8_variant : gemm_variants[p->a.dtype][by_rows];
    const gpu_launch launch = {.kernel = variant.kernel,
                               .args = p,
                               .blocks = gemm_tile_count(p),
                               .threads = GEMM_THREADS,
                               .shared_bytes = variant.shared_bytes,
                               .pdl = true};
    return gpu_run(&launch, device);
}
