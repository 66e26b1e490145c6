/* The forward's FP8 kernels. T is the output's type. */
#include "block.cuh"

template <tfan_dtype T, int DIM, int CONSUMERS>
static __global__ void __launch_bounds__((CONSUMERS + 1) * WARPGROUP, 1)
    attn_fwd_fp8( KERNEL_ARGS(attn_fwd_args) a) {
    run_block<T, DIM, CONSUMERS, KIND_FP8>(&a);
}

#define VARIANT(T, DIM, CONSUMERS)                                                                 \
    FWD_VARIANT(T, DIM, CONSUMERS, KIND_FP8, (attn_fwd_fp8<T, DIM, CONSUMERS>))
#define VARIANTS(T) VARIANT(T, 64, 3), VARIANT(T, 128, 2), VARIANT(T, 256, 2)

const attn_variant attn_fwd_sm90_fp8_variants[] = {VARIANTS(TFAN_BF16), VARIANTS(TFAN_F16), {}};
