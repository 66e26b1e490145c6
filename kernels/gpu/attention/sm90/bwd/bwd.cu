/* The backward's 16-bit kernels. */
#include "block.cuh"

#define VARIANTS(T)                                                                                \
    BWD_VARIANT(T, 64, KIND_PLAIN), BWD_VARIANT(T, 128, KIND_PLAIN),                               \
        BWD_VARIANT(T, 192, KIND_PLAIN), BWD_VARIANT(T, 256, KIND_PLAIN),                          \
        BWD_VARIANT(T, 64, KIND_GENERAL), BWD_VARIANT(T, 128, KIND_GENERAL),                       \
        BWD_VARIANT(T, 256, KIND_GENERAL), BWD_VARIANT(T, 256, KIND_CLUSTER)

const attn_variant attn_bwd_sm90_variants[] = {VARIANTS(TFAN_BF16), VARIANTS(TFAN_F16), {}};
