#include "launch.h"

#include "core/status.h"

tfan_status gemm_gpu(const tfan_gemm_params *p, const tfan_device *device) {
    (void)p, (void)device;
    return with_code(TFAN_UNSUPPORTED, explained("this GPU has no kernel for this product"));
}
