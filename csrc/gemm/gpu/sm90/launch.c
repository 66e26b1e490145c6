#include "launch.h"

bool sm90_takes_gemm(const gemm_job *job, const gpu_facts *facts) {
    return (void)job, (void)facts, false;
}

int64_t sm90_gemm_scratch_bytes(const gemm_job *job) { return (void)job, 0; }

tfan_status run_gemm_sm90(const gemm_job *job, void *memory, const tfan_device *device) {
    (void)job, (void)memory, (void)device;
    return with_code(TFAN_UNSUPPORTED, explained("sm_90 has no kernel for this product"));
}
