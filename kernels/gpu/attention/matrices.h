/* Kernels that write a whole [batch, heads, seq_q, seq_k] matrix. A block takes a query at a time.
 */
#pragma once

#include "shared/dropout.h"
#include "turbofan/attention.h"

enum { MATRIX_THREADS = 256 };

typedef struct {
    tfan_attn_params p;
    dropout_rule dropout;
    uint8_t *keep;
    int64_t rows; /* of all heads */
} attn_matrix_args;

EXTERN_C const void *const attn_probs_bf16_kernel;
EXTERN_C const void *const attn_probs_f16_kernel;
EXTERN_C const void *const attn_dropout_mask_kernel;
