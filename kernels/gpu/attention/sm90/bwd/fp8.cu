/* The backward's FP8 kernels. */
#include "block.cuh"

#define VARIANTS(T)                                                                                \
    BWD_VARIANT(T, 64, KIND_FP8), BWD_VARIANT(T, 128, KIND_FP8), BWD_VARIANT(T, 192, KIND_FP8),    \
        BWD_VARIANT(T, 256, KIND_FP8)

const attn_variant attn_bwd_sm90_fp8_variants[] = {VARIANTS(TFAN_BF16), VARIANTS(TFAN_F16), {}};
