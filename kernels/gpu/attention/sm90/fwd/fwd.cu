/* The forward's 16-bit kernels. */
#include "block.cuh"

template <tfan_dtype T, int DIM, int CONSUMERS, bool GENERAL>
static __global__ void __launch_bounds__((CONSUMERS + 1) * WARPGROUP, 1)
    attn_fwd(KERNEL_ARGS(attn_fwd_args) a) {
    run_block<T, DIM, CONSUMERS, GENERAL ? KIND_GENERAL : KIND_PLAIN>(&a);
}

#define VARIANT(T, DIM, CONSUMERS, GENERAL)                                                        \
    FWD_VARIANT(T, DIM, CONSUMERS, (GENERAL) ? KIND_GENERAL : KIND_PLAIN,                          \
                (attn_fwd<T, DIM, CONSUMERS, GENERAL>))

#define VARIANTS(T)                                                                                \
    VARIANT(T, 64, 2, false), VARIANT(T, 64, 3, false), VARIANT(T, 128, 2, false),                 \
        VARIANT(T, 192, 2, false), VARIANT(T, 256, 2, false), VARIANT(T, 64, 2, true),             \
        VARIANT(T, 128, 2, true), VARIANT(T, 256, 2, true)

const attn_variant attn_fwd_sm90_variants[] = {VARIANTS(TFAN_BF16), VARIANTS(TFAN_F16), {}};
