/* The forward's FP8 kernels. T is the output's type. */
#include "fwd_block.cuh"

template <tfan_dtype T, int DIM>
static __global__ void __launch_bounds__(3 * WARPGROUP, 1) attn_fwd_fp8(
    KERNEL_ARGS(attn_fwd_args) a) {
    run_block<T, DIM, 2, KIND_FP8>(&a);
}

#define VARIANT(T, DIM) FWD_VARIANT(T, DIM, 2, KIND_FP8, (attn_fwd_fp8<T, DIM>))
#define VARIANTS(T) VARIANT(T, 64), VARIANT(T, 128), VARIANT(T, 256)

const attn_variant attn_fwd_sm90_fp8_variants[] = {VARIANTS(TFAN_BF16), VARIANTS(TFAN_F16), {}};
