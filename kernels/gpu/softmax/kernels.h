/* What softmax's launcher and its kernels agree on. */
#pragma once

#include "gpu/rows/kernels.h"
#include "shared/softmax.h"

typedef struct {
    tfan_softmax_fwd_params p;
    row_plan plan;
} softmax_fwd_args;

typedef struct {
    tfan_softmax_bwd_params p;
    row_plan plan;
} softmax_bwd_args;

/* Their key is y's dtype. */
EXTERN_C const row_variant softmax_fwd_variants[];
EXTERN_C const row_variant softmax_bwd_variants[];
