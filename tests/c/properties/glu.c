/* Gated linear units. */
#include "harness.h"

static tfan_status glu_fwd(const void *p, const tfan_device *device, tfan_workspace workspace) {
    return tfan_glu_fwd(p, device, workspace);
}

static tfan_status glu_fwd_query(const void *p, const tfan_device *device, size_t *bytes) {
    return tfan_glu_fwd_workspace(p, device, bytes);
}

static tfan_status glu_bwd(const void *p, const tfan_device *device, tfan_workspace workspace) {
    return tfan_glu_bwd(p, device, workspace);
}

static tfan_status glu_bwd_query(const void *p, const tfan_device *device, size_t *bytes) {
    return tfan_glu_bwd_workspace(p, device, bytes);
}

/* Whether the trial's operands suit the GPU's kernels that move 16 bytes at a time. */
static bool in_packets;

static void *draw_dense(role use, const tfan_glu *glu, int64_t count) {
    return (in_packets ? aligned : dense)(use, glu->gate.dtype, count);
}

static tfan_rows draw_input(const tfan_row_shape *shape, tfan_dtype dtype, int64_t cols) {
    const int64_t fold = shape->fold[0];
    const extents sizes = {
        fold ? 2 : 1, {fold ? fold : shape->rows, fold ? shape->rows / fold : 0}, cols, in_packets};
    tfan_rows rows = {.dtype = dtype};
    rows.data = strided(INPUT, dtype, sizes, rows.stride);
    return rows;
}

static tfan_glu draw_glu(void) {
    in_packets = !one_in(3);
    const int64_t rows = draw_size(one_in(3) ? 140 : 20);
    const int64_t cols = round_up(draw_size(140), in_packets ? ONE_OF(int, 8, 128) : 1);
    const bool is_folded = rows > 0 && one_in(4);
    tfan_glu glu = {.shape = {rows << is_folded, cols, {is_folded ? rows : 0}},
                    .interleaved = one_in(3),
                    .options = {(tfan_activation)between(0, 2), 1, ONE_OF(float, 0, 1), 0.5f}};
    glu.gate = draw_input(&glu.shape, draw_dtype(), cols << glu.interleaved);
    if (!glu.interleaved) glu.up = draw_input(&glu.shape, glu.gate.dtype, cols);
    if (one_in(2)) glu.bias = draw_dense(INPUT, &glu, 2 * cols);
    return glu;
}

static void refuse_glu(api_call call, tfan_glu *glu, tfan_quantize_request *request) {
    REFUSES(call, glu->gate.dtype, NOT_AN_ENUM);
    REFUSES(call, glu->options.activation, NOT_AN_ENUM);
    REFUSES(call, glu->options.alpha, one_in(2) ? 0 : NOT_A_FACTOR);
    REFUSES(call, glu->options.limit, NOT_A_FACTOR);
    REFUSES(call, glu->options.offset, NAN);
    if (glu->shape.rows == 0 || glu->shape.cols == 0) return;
    REFUSES(call, glu->shape.rows, one_in(2) ? INT64_MAX : BELOW(0));
    REFUSES(call, glu->shape.cols, OUTSIDE(0, 1 << 29));
    REFUSES(call, glu->gate.data, NULL);
    REFUSES(call, glu->up.data, glu->interleaved ? glu->gate.data : NULL);
    if (request->y.plain.scales) REFUSES(call, request->y.plain.rows, glu->shape.rows - 1);
    for (int round = 0; round < 20; round++) {
        SCRAMBLE(&glu->shape.rows, &glu->shape.cols);
        expect_an_answer(call, false);
    }
}

static bool asks_for_copies(const tfan_quantize_request *request) {
    return request->y.plain.scales || request->y.transposed.scales;
}

TRIAL(glu_fwd) {
    tfan_glu_fwd_params p = {.glu = draw_glu()};
    const int64_t rows = p.glu.shape.rows, cols = p.glu.shape.cols;
    if (!one_in(3)) p.quantized = draw_request(rows, cols);
    if (!asks_for_copies(&p.quantized) || one_in(2)) p.y = draw_dense(OUTPUT, &p.glu, rows * cols);
    const api_call call = {&p, glu_fwd, glu_fwd_query};
    expect_results(call);
    refuse_glu(call, &p.glu, &p.quantized);
}

TRIAL(glu_bwd) {
    tfan_glu_bwd_params p = {.glu = draw_glu()};
    const api_call call = {&p, glu_bwd, glu_bwd_query};
    const int64_t rows = p.glu.shape.rows, cols = p.glu.shape.cols;
    p.dy = draw_input(&p.glu.shape, p.glu.gate.dtype, cols);
    if (one_in(3)) {
        if (one_in(2)) p.dup = draw_dense(OUTPUT, &p.glu, rows * cols);
        if (!p.dup || one_in(2)) p.dgate = draw_dense(OUTPUT, &p.glu, rows * cols);
    } else {
        if (!one_in(3)) p.quantized = draw_request(rows, 2 * cols);
        if (!asks_for_copies(&p.quantized) || one_in(2))
            p.dh = draw_dense(OUTPUT, &p.glu, 2 * rows * cols);
        if (one_in(2)) p.dbias = draw_dense(OUTPUT, &p.glu, 2 * cols);
    }
    expect_results(call);
    if (p.dh) REFUSES(call, p.dup, p.dh);
    REFUSES(call, p.dy.dtype, NOT_AN_ENUM);
    refuse_glu(call, &p.glu, &p.quantized);
}
