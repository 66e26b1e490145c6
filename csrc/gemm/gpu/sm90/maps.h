/* The tensor maps of a product's operands. Each function fills its part of `args`, which already
 * has the sizes. A result without data is left out. */
#pragma once

#include "core/gpu/runtime.h"
#include "gpu/gemm/sm90/kernels.h"

/* Whether a panel's rows would go along the factor's depth. */
bool is_transposed(const tfan_gemm_params *p, factor_side side);

tfan_status describe_factor(gemm_args *args, const tfan_gemm_params *p, factor_side side);
tfan_status map_h(gemm_args *args, const void *h);

tfan_status map_product(gemm_args *args, const tfan_product *c);
tfan_status map_rows(gemm_args *args, int result, void *data, tfan_dtype dtype, int64_t stride);
tfan_status map_halves(gemm_args *args, void *data, tfan_dtype dtype, int64_t stride);
tfan_status map_fp8_rows(gemm_args *args, void *data);
