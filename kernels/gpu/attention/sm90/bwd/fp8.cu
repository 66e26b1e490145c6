/* The backward's FP8 kernels. */
#include "block.cuh"

const attn_variant attn_bwd_sm90_fp8_variants[] = {BWD_VARIANT(TFAN_BF16, FP8_BWD_DIM, KIND_FP8),
                                                   BWD_VARIANT(TFAN_F16, FP8_BWD_DIM, KIND_FP8),
                                                   {}};
