/* What kernels for sm_90 and their launchers both know of the hardware. C11 and C++. */
#pragma once

#include <stdint.h>

enum {
    WARPGROUP = 128,       /* threads */
    PANEL_ROW_BYTES = 128, /* the span of the swizzle; see descriptors.cuh */
    SM90_SHARED_BYTES = 227 << 10,
};

/* A CUtensorMap, which gpu_encode_tensor_map fills. Kernels take it in their arguments. */
typedef struct __attribute__((aligned(64))) {
    uint64_t opaque[16];
} tensor_map;
