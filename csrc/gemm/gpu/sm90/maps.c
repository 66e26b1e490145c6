#include "maps.h"

/* `count` matrices of [rows, cols]. */
typedef struct {
    const void *data;
    int element_bytes;
    int64_t cols, rows, count, stride, matrix_stride;
} matrices;

static tensor_map_spec spec_of(matrices m) {
    return (tensor_map_spec){.data = (void *)m.data,
                             .element_bytes = m.element_bytes,
                             .rank = 3,
                             .sizes = {m.cols, m.rows, m.count},
                             .strides = {m.stride, m.matrix_stride},
                             .box = {PANEL_ROW_BYTES / m.element_bytes, PANEL_ROWS, 1},
                             .swizzle_bytes = PANEL_ROW_BYTES};
}

/* ---- Loads ---- */

static tfan_status map_source(tensor_map *map, matrices m) {
    tensor_map_spec spec = spec_of(m);
    spec.reads_ahead = true;
    return gpu_encode_tensor_map(map, &spec);
}

bool is_transposed(const tfan_gemm_params *p, factor_side side) {
    return !p->a.scales &&
           (p->ragged == TFAN_RAGGED_K || (side == FACTOR_B && p->b.depth_stride != 1));
}

static matrices matrices_of(const tfan_gemm_params *p, factor_side side) {
    const tfan_factor *f = side == FACTOR_A ? &p->a : &p->b;
    const int64_t rows = side == FACTOR_A ? p->m : p->n, groups = p->groups.count;
    if (p->ragged == TFAN_RAGGED_K && f->scales)
        return (matrices){f->data,
                          1,
                          TFAN_BAND_ROWS,
                          rows,
                          band_count(p->k, groups),
                          TFAN_BAND_ROWS,
                          rows * TFAN_BAND_ROWS};
    if (p->ragged == TFAN_RAGGED_K) /* a window */
        return (matrices){f->data, 2, rows, PANEL_ROWS, p->k, f->depth_stride, f->depth_stride};
    const int64_t count = side == FACTOR_B ? groups : 1, padded = fp8_row_bytes(p->k);
    const int64_t apart = side == FACTOR_B ? f->group_stride : 0;
    if (f->scales) return (matrices){f->data, 1, padded, rows, count, padded, rows * padded};
    if (is_transposed(p, side))
        return (matrices){f->data, 2, rows, p->k, count, f->depth_stride, apart};
    return (matrices){f->data, 2, p->k, rows, count, f->stride, apart};
}

tfan_status describe_factor(gemm_args *args, const tfan_gemm_params *p, factor_side side) {
    const tfan_factor *given = side == FACTOR_A ? &p->a : &p->b;
    const factor_scales scales = given->scales ? scales_of_factor(p, side) : (factor_scales){0};
    const matrices m = matrices_of(p, side);
    gemm_factor *factor = &args->factors[side != FACTOR_A];
    *factor = (gemm_factor){.is_transposed = is_transposed(p, side),
                            .scales = given->scales,
                            .by_group = (uint32_t)scales.by_group,
                            .by_row = (uint32_t)scales.by_row,
                            .by_block = (uint32_t)scales.by_block};
    if (!given->gather) return map_source(&factor->map, m);
    args->gather = (gemm_gather){.sources = given->gather,
                                 .data = given->data,
                                 .rows = (uint32_t)given->source_rows,
                                 .stride_bytes = (uint32_t)(m.stride * m.element_bytes),
                                 .row_bytes = (uint32_t)(m.cols * m.element_bytes)};
    return success();
}

tfan_status map_h(gemm_args *args, const void *h) {
    const int64_t cols = args->result_cols;
    return map_source(&args->h, (matrices){h, 2, cols, args->m, SIDES, SIDES * cols, cols});
}

/* ---- Stores ---- */

static tfan_status map_result(gemm_args *args, int result, matrices m, tfan_dtype dtype) {
    tensor_map_spec spec = spec_of(m);
    spec.is_summed = args->accumulates;
    spec.dtype = dtype;
    args->writes[result] = true;
    return gpu_encode_tensor_map(&args->results[result], &spec);
}

/* The window at position 0 has the 64 rows before the matrix, which no box ever reaches. */
static matrices window_over(const gemm_args *args, void *data, int element_bytes, int64_t stride) {
    const char *start = (const char *)data - PANEL_ROWS * stride * element_bytes;
    return (matrices){start,  element_bytes, args->result_cols, PANEL_ROWS, args->m + 1,
                      stride, stride};
}

tfan_status map_rows(gemm_args *args, int result, void *data, tfan_dtype dtype, int64_t stride) {
    if (!data) return success();
    return map_result(args, result, window_over(args, data, dtype_bytes(dtype), stride), dtype);
}

tfan_status map_halves(gemm_args *args, void *data, tfan_dtype dtype, int64_t stride) {
    if (!data) return success();
    TRY(map_rows(args, RESULT_GATE, data, dtype, stride));
    return map_rows(args, RESULT_UP, element_at(data, dtype, args->result_cols), dtype, stride);
}

tfan_status map_fp8_rows(gemm_args *args, void *data) {
    if (!data) return success();
    return map_result(args, RESULT_FP8, window_over(args, data, 1, args->result_cols), TFAN_F32);
}

tfan_status map_product(gemm_args *args, const tfan_product *c) {
    if (args->ragged == TFAN_RAGGED_M)
        return map_rows(args, RESULT_GATE, c->data, c->dtype, c->stride);
    const matrices stack = {c->data,
                            dtype_bytes(c->dtype),
                            args->result_cols,
                            args->transposes ? args->n : args->m,
                            args->groups.count,
                            c->stride,
                            c->group_stride};
    return map_result(args, RESULT_GATE, stack, c->dtype);
}
