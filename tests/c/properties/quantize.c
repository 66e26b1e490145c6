/* The quantisers and dequantisers. */
#include "harness.h"

static tfan_status quantize(const void *p, const tfan_device *device, tfan_workspace workspace) {
    return tfan_quantize(p, device, workspace);
}

static tfan_status quantize_query(const void *p, const tfan_device *device, size_t *bytes) {
    return tfan_quantize_workspace(p, device, bytes);
}

static tfan_status dequantize(const void *p, const tfan_device *device, tfan_workspace unused) {
    (void)unused;
    return tfan_dequantize(p, device);
}

static tfan_format draw_format(void) { return one_in(3) ? TFAN_E2M1 : (tfan_format)between(0, 3); }

static tfan_scaling draw_scaling(tfan_format format) {
    return (tfan_scaling)between(format == TFAN_E2M1 ? TFAN_PER_BLOCK : 0, TFAN_PER_TILE);
}

static void *draw_scales(role use, tfan_format format, tfan_scaling scaling, bool for_gemm,
                         int64_t rows, int64_t cols) {
    if (format == TFAN_E2M1) return dense(use, BYTES, rows * cols / 32);
    const int64_t across = ceil_div(cols, 128);
    const int64_t counts[] = {1, rows, rows * across,
                              ceil_div(rows, 128) * round_up(across, for_gemm ? 4 : 1)};
    return dense(use, FLOATS, counts[scaling]);
}

static tfan_quantized draw_copy(const tfan_quantized_tensor *p, int64_t rows, int64_t cols) {
    if (one_in(4)) return (tfan_quantized){0};
    const bool is_mx = p->format == TFAN_E2M1;
    rows = round_up(rows + (one_in(3) ? draw_size(130) : 0), is_mx && p->gemm_scales ? 128 : 1);
    cols = round_up(cols + (one_in(3) ? draw_size(130) : 0), !is_mx           ? 1
                                                             : p->gemm_scales ? 128
                                                                              : 32);
    return (tfan_quantized){aligned(OUTPUT, BYTES, rows * cols / (is_mx ? 2 : 1)),
                            draw_scales(OUTPUT, p->format, p->scaling, p->gemm_scales, rows, cols),
                            rows, cols, is_mx && p->scaling == TFAN_PER_BLOCK && one_in(2)};
}

tfan_quantize_request draw_request(int64_t rows, int64_t cols) {
    tfan_quantize_request request = {.y = {.format = draw_format(), .gemm_scales = one_in(3)}};
    tfan_quantized_tensor *y = &request.y;
    y->scaling = draw_scaling(y->format);
    y->plain = draw_copy(y, rows, cols);
    y->transposed = draw_copy(y, cols, rows);
    if (y->scaling == TFAN_PER_TENSOR) y->amax = dense(OUTPUT, FLOATS, 1);
    if (y->scaling == TFAN_PER_TENSOR && one_in(2)) request.given_amax = dense(INPUT, FLOATS, 1);
    if (y->format == TFAN_E2M1) request.scale_rule = (tfan_scale_rule)between(0, 2);
    if (y->format == TFAN_E2M1 && one_in(2)) request.seed = dense(INPUT, LONGS, 1);
    return request;
}

static void draw_source(tfan_quantize_params *p) {
    const bool has_rows = one_in(2), is_aligned = has_rows && one_in(2);
    p->rows = draw_size(one_in(4) ? 260 : 40);
    p->cols = round_up(draw_size(260), is_aligned ? 8 : 1);
    p->dtype = draw_dtype();
    int64_t strides[2] = {0, 1};
    const extents shape = {
        has_rows ? 1 : 2, {p->rows, p->cols}, has_rows ? p->cols : 1, is_aligned};
    p->x = strided(INPUT, p->dtype, shape, strides);
    p->row_stride = strides[0], p->col_stride = strides[1];
}

/* Beside a size of 0, none is too large. */
static int64_t wrong_size(int64_t other) { return other > 0 ? OUTSIDE(0, 1ll << 56) : BELOW(0); }

static void refuse_copy(api_call call, tfan_quantized *copy, int64_t rows, int64_t cols) {
    if (!copy->scales || copy->rows == 0 || copy->cols == 0) return;
    REFUSES(call, copy->rows, one_in(2) ? BELOW(rows) : INT64_MAX);
    REFUSES(call, copy->cols, one_in(2) ? BELOW(cols) : INT64_MAX);
    REFUSES(call, copy->data, one_in(2) ? NULL : (char *)copy->data + 8);
    REFUSES(call, copy->scales, NULL);
}

TRIAL(quantize) {
    tfan_quantize_params p = {0};
    draw_source(&p);
    const tfan_quantize_request request = draw_request(p.rows, p.cols);
    p.y = request.y, p.given_amax = request.given_amax;
    p.scale_rule = request.scale_rule, p.seed = request.seed;
    const api_call call = {&p, quantize, quantize_query};
    expect_results(call);

    int64_t other;
    REFUSES(call, p.rows, wrong_size(p.cols));
    REFUSES(call, p.cols, wrong_size(p.rows));
    REFUSES(call, p.dtype, NOT_AN_ENUM);
    REFUSES(call, p.format, NOT_AN_ENUM);
    REFUSES(call, p.scaling, NOT_AN_ENUM);
    REFUSES(call, p.scale_rule, NOT_AN_ENUM);
    REFUSES(call, p.amax, p.amax ? NULL : (float *)&other);
    if (p.format != TFAN_E2M1) REFUSES(call, p.seed, &other);
    if (p.format != TFAN_E2M1) REFUSES(call, p.plain.hadamard, true);
    if (p.rows > 0 && p.cols > 0) REFUSES(call, p.x, NULL);
    refuse_copy(call, &p.plain, p.rows, p.cols);
    refuse_copy(call, &p.transposed, p.cols, p.rows);
    for (int round = 0; round < 40; round++) {
        SCRAMBLE(&p.rows, &p.cols, &p.row_stride, &p.col_stride);
        p.plain.rows = p.transposed.cols = p.rows;
        p.plain.cols = p.transposed.rows = p.cols;
        if (one_in(2)) SCRAMBLE(&p.plain.rows, &p.plain.cols, &p.transposed.rows);
        expect_an_answer(call, false);
    }
}

TRIAL(dequantize) {
    tfan_dequantize_params p = {
        .rows = draw_size(one_in(4) ? 260 : 20), .format = draw_format(), .dtype = draw_dtype()};
    const bool is_mx = p.format == TFAN_E2M1;
    p.cols = round_up(draw_size(260), is_mx ? 32 : 1);
    p.scaling = draw_scaling(p.format);
    p.data = dense(INPUT, BYTES, p.rows * p.cols / (is_mx ? 2 : 1));
    p.scales = draw_scales(INPUT, p.format, p.scaling, false, p.rows, p.cols);
    p.y = aligned(OUTPUT, p.dtype, p.rows * p.cols);
    const api_call call = {&p, dequantize, NULL};
    expect_results(call);

    REFUSES(call, p.rows, wrong_size(p.cols));
    REFUSES(call, p.cols, is_mx && one_in(2) ? p.cols + 16 : wrong_size(p.rows));
    REFUSES(call, p.dtype, NOT_AN_ENUM);
    REFUSES(call, p.format, NOT_AN_ENUM);
    REFUSES(call, p.scaling, is_mx && one_in(2) ? TFAN_PER_ROW : NOT_AN_ENUM);
    if (p.rows == 0 || p.cols == 0) return;
    REFUSES(call, p.data, NULL);
    REFUSES(call, p.scales, NULL);
    REFUSES(call, p.y, one_in(2) ? NULL : (char *)p.y + 8);
}
