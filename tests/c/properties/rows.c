/* The norms and softmax. */
#include "harness.h"

/* Whether the trial's operands suit the GPU's kernels that read 16 bytes at a time. */
static bool in_packets;

static tfan_row_shape draw_shape(void) {
    const int64_t cols = round_up(draw_size(one_in(4) ? 4200 : 130), in_packets ? 8 : 1);
    const int64_t inner = draw_size(cols > 130 ? 3 : 80);
    if (inner == 0 || one_in(2)) return (tfan_row_shape){inner, cols, {0, 0}};
    const int64_t middle = between(0, 2);
    return (tfan_row_shape){inner * max_i64(middle, 1) * draw_size(2), cols, {inner, middle}};
}

static tfan_rows draw_rows(role use, int type, const tfan_row_shape *shape) {
    extents sizes = {1, {shape->rows}, shape->cols, in_packets};
    for (; sizes.rank < 3 && shape->fold[sizes.rank - 1]; sizes.rank++) {
        sizes.sizes[sizes.rank] = sizes.sizes[sizes.rank - 1] / shape->fold[sizes.rank - 1];
        sizes.sizes[sizes.rank - 1] = shape->fold[sizes.rank - 1];
    }
    tfan_rows rows = {.dtype = type};
    rows.data = strided(use, type, sizes, rows.stride);
    return rows;
}

static tfan_rows maybe_rows(role use, int type, const tfan_row_shape *shape) {
    return one_in(3) ? (tfan_rows){0} : draw_rows(use, type, shape);
}

static tfan_vector draw_vector(role use, tfan_dtype dtype, const tfan_row_shape *shape) {
    return (tfan_vector){(in_packets ? aligned : dense)(use, dtype, shape->cols), dtype};
}

static bool has_elements(const tfan_row_shape *shape) { return shape->rows > 0 && shape->cols > 0; }

static void refuse_shape(api_call call, tfan_row_shape *shape) {
    REFUSES(call, shape->rows, shape->cols && one_in(2) ? INT64_MAX : BELOW(0));
    REFUSES(call, shape->cols, OUTSIDE(0, 1 << 30));
    REFUSES(call, shape->fold[0], OUTSIDE(0, INT32_MAX));
    REFUSES(call, shape->fold[1], shape->fold[0] ? OUTSIDE(0, INT32_MAX) : 1);
}

static void refuse_rows(api_call call, tfan_rows *rows, const tfan_row_shape *shape,
                        bool is_required) {
    if (!has_elements(shape) || !rows->data) return;
    REFUSES(call, rows->dtype, NOT_AN_ENUM);
    if (is_required) REFUSES(call, rows->data, NULL);
}

static void scramble_shape(tfan_row_shape *shape) {
    SCRAMBLE(&shape->rows, &shape->cols);
    shape->fold[0] = one_in(4) ? wild() : 0;
    shape->fold[1] = one_in(8) ? wild() : 0;
}

/* ---- Norms ---- */

static int norm_count;

static tfan_status norm_fwd(const void *p, const tfan_device *device, tfan_workspace unused) {
    (void)unused;
    return tfan_norm_fwd(p, norm_count, device);
}

static tfan_status norm_bwd(const void *p, const tfan_device *device, tfan_workspace workspace) {
    return tfan_norm_bwd(p, norm_count, device, workspace);
}

static tfan_status norm_bwd_query(const void *p, const tfan_device *device, size_t *bytes) {
    return tfan_norm_bwd_workspace(p, norm_count, device, bytes);
}

/* What two norms in one call share. */
typedef struct {
    bool subtract_mean, has_residual;
    tfan_dtype dtype, sum_dtype;
} norm_kind;

static tfan_norm draw_norm(norm_kind kind) {
    const tfan_row_shape shape = draw_shape();
    const tfan_dtype weight_dtype = one_in(2) ? kind.dtype : draw_dtype();
    return (tfan_norm){shape,
                       one_in(4) ? (tfan_vector){0} : draw_vector(INPUT, weight_dtype, &shape),
                       ONE_OF(float, 0, 1e-6f, 3e38f), kind.subtract_mean, one_in(2)};
}

static void refuse_norm(api_call call, tfan_norm *norm) {
    refuse_shape(call, &norm->shape);
    REFUSES(call, norm_count, ONE_OF(int, 0, 3, -1, INT32_MAX));
    REFUSES(call, norm->eps, NOT_A_FACTOR);
    REFUSES(call, norm->weight.dtype, NOT_AN_ENUM);
    if (norm_count == 2) REFUSES(call, norm->subtract_mean, !norm->subtract_mean);
}

static tfan_norm_fwd_params draw_norm_fwd(norm_kind kind) {
    tfan_norm_fwd_params p = {.norm = draw_norm(kind)};
    const tfan_row_shape *shape = &p.norm.shape;
    p.x = draw_rows(INPUT, kind.dtype, shape);
    if (kind.has_residual) p.residual = draw_rows(INPUT, kind.sum_dtype, shape);
    if (kind.has_residual) p.sum = draw_rows(OUTPUT, kind.sum_dtype, shape);
    if (kind.subtract_mean && one_in(2))
        p.bias = draw_vector(INPUT, one_in(2) ? p.norm.weight.dtype : draw_dtype(), shape);
    return p;
}

static tfan_norm_bwd_params draw_norm_bwd(norm_kind kind) {
    tfan_norm_bwd_params p = {.norm = draw_norm(kind)};
    const tfan_row_shape *shape = &p.norm.shape;
    p.s = draw_rows(INPUT, kind.sum_dtype, shape);
    p.dy = draw_rows(INPUT, kind.dtype, shape);
    if (kind.has_residual) p.dsum = maybe_rows(INPUT, kind.sum_dtype, shape);
    if (kind.has_residual && one_in(2)) p.dresidual = draw_rows(OUTPUT, kind.sum_dtype, shape);
    if (p.norm.weight.data && !one_in(4)) p.dweight = draw_vector(OUTPUT, draw_dtype(), shape);
    if (kind.subtract_mean && one_in(2)) p.dbias = draw_vector(OUTPUT, draw_dtype(), shape);
    return p;
}

static void norm_fwd_trial(norm_kind kind) {
    tfan_norm_fwd_params both[2] = {0}, *p = NULL;
    for (int i = 0; i < norm_count; i++) {
        p = &both[i];
        *p = draw_norm_fwd(kind);
        p->y = draw_rows(OUTPUT, kind.dtype, &p->norm.shape);
        /* Only its pointer says that an empty norm has a residual, like the other. */
        if (kind.has_residual && !p->residual.data) p->residual.data = p->sum.data = both;
    }
    if (!p) return;
    const api_call call = {both, norm_fwd, NULL};
    expect_results(call);

    refuse_norm(call, &p->norm);
    tfan_rows *operands[] = {&p->x, &p->y, &p->residual, &p->sum};
    for (int i = 0; i < COUNT_OF(operands); i++)
        refuse_rows(call, operands[i], &p->norm.shape, true);
    REFUSES(call, p->y.dtype, (kind.dtype + 1) % 3);
    if (!kind.subtract_mean) REFUSES(call, p->bias.data, both);
    for (int round = 0; round < 20; round++) {
        both[0] = both[1] = (tfan_norm_fwd_params){.norm.weight.data = both};
        scramble_shape(&p->norm.shape);
        expect_an_answer(call, true);
    }
}

static void norm_bwd_trial(norm_kind kind) {
    tfan_norm_bwd_params both[2] = {0}, *p = NULL;
    for (int i = 0; i < norm_count; i++) {
        p = &both[i];
        *p = draw_norm_bwd(kind);
        p->dx = maybe_rows(OUTPUT, kind.dtype, &p->norm.shape);
    }
    if (!p) return;
    const api_call call = {both, norm_bwd, norm_bwd_query};
    expect_results(call);
    if (one_in(3)) {
        p->accumulation = (tfan_accumulation){true, draw_dtype()};
        expect_success(call);
        prepare_buffers(0);
        REFUSES(call, p->accumulation.rounding, NOT_AN_ENUM);
    }

    refuse_norm(call, &p->norm);
    tfan_rows *operands[] = {&p->s, &p->dy, &p->dx, &p->dsum, &p->dresidual};
    for (int i = 0; i < COUNT_OF(operands); i++)
        refuse_rows(call, operands[i], &p->norm.shape, i < 2);
    if (p->dweight.data) REFUSES(call, p->dweight.dtype, NOT_AN_ENUM);
    if (p->dweight.data && p->norm.shape.cols > 0) REFUSES(call, p->norm.weight.data, NULL);
    if (!kind.subtract_mean) REFUSES(call, p->dbias.data, both);
    for (int round = 0; round < 40; round++) {
        scramble_shape(&both[between(0, 1)].norm.shape);
        expect_an_answer(call, false);
    }
}

static norm_kind draw_kind(void) {
    norm_kind kind = {.subtract_mean = one_in(3), .dtype = draw_dtype()};
    kind.has_residual = one_in(2);
    kind.sum_dtype = kind.has_residual && one_in(2) ? TFAN_F32 : kind.dtype;
    return kind;
}

TRIAL(norm) {
    in_packets = one_in(2);
    norm_count = (int)between(1, 2);
    const norm_kind kind = draw_kind();
    (one_in(2) ? norm_fwd_trial : norm_bwd_trial)(kind);
}

/* ---- Norms that quantise ---- */

static bool is_backward;
static tfan_quantize_request request;

static tfan_status norm_quantize(const void *p, const tfan_device *device,
                                 tfan_workspace workspace) {
    return is_backward ? tfan_norm_quantize_bwd(p, &request, device, workspace)
                       : tfan_norm_quantize_fwd(p, &request, device, workspace);
}

static tfan_status norm_quantize_query(const void *p, const tfan_device *device, size_t *bytes) {
    return is_backward ? tfan_norm_quantize_bwd_workspace(p, &request, device, bytes)
                       : tfan_norm_quantize_fwd_workspace(p, &request, device, bytes);
}

/* Evenly spaced, whatever the fold. */
static tfan_rows draw_matrix(tfan_dtype dtype, const tfan_row_shape *shape) {
    tfan_rows rows =
        draw_rows(OUTPUT, dtype, &(tfan_row_shape){.rows = shape->rows, .cols = shape->cols});
    for (int i = 1; i < 3; i++) rows.stride[i] = rows.stride[i - 1] * shape->fold[i - 1];
    return rows;
}

TRIAL(norm_quantize) {
    in_packets = !one_in(4);
    const norm_kind kind = draw_kind();
    is_backward = one_in(2);
    tfan_norm_bwd_params bwd = is_backward ? draw_norm_bwd(kind) : (tfan_norm_bwd_params){0};
    tfan_norm_fwd_params fwd = is_backward ? (tfan_norm_fwd_params){0} : draw_norm_fwd(kind);
    tfan_norm *norm = is_backward ? &bwd.norm : &fwd.norm;
    tfan_rows *result = is_backward ? &bwd.dx : &fwd.y;
    request = draw_request(norm->shape.rows, norm->shape.cols);
    tfan_quantized_tensor *y = &request.y;
    const bool asks = y->plain.scales || y->transposed.scales || y->amax;
    if (!asks || one_in(2)) *result = draw_matrix(kind.dtype, &norm->shape);
    const api_call call = {is_backward ? (void *)&bwd : &fwd, norm_quantize, norm_quantize_query};
    expect_results(call);

    refuse_shape(call, &norm->shape);
    REFUSES(call, norm->eps, NOT_A_FACTOR);
    refuse_rows(call, is_backward ? &bwd.dy : &fwd.x, &norm->shape, true);
    refuse_rows(call, result, &norm->shape, !asks && !is_backward);
    if (result->data && norm->shape.fold[0])
        REFUSES(call, result->stride[1], result->stride[1] + 8);
    if (asks) REFUSES(call, y->scaling, NOT_AN_ENUM);
    if (y->plain.scales) REFUSES(call, y->plain.rows, BELOW(norm->shape.rows));
}

/* ---- Softmax ---- */

static tfan_status softmax_fwd(const void *p, const tfan_device *device, tfan_workspace unused) {
    (void)unused;
    return tfan_softmax_fwd(p, device);
}

static tfan_status softmax_bwd(const void *p, const tfan_device *device, tfan_workspace unused) {
    (void)unused;
    return tfan_softmax_bwd(p, device);
}

/* With no elements, no size is too large. */
static void refuse_softmax_shape(api_call call, tfan_row_shape *shape) {
    if (has_elements(shape)) refuse_shape(call, shape);
    REFUSES(call, shape->rows, BELOW(0));
    REFUSES(call, shape->cols, BELOW(0));
}

static void softmax_fwd_trial(tfan_row_shape shape, tfan_dtype dtype, float scale) {
    tfan_softmax_fwd_params p = {.shape = shape,
                                 .x = draw_rows(INPUT, dtype, &shape),
                                 .mask = maybe_rows(INPUT, BYTES, &shape),
                                 .bias = maybe_rows(INPUT, draw_dtype(), &shape),
                                 .y = draw_rows(OUTPUT, dtype, &shape),
                                 .scale = scale,
                                 .causal_rows = ONE_OF(int64_t, 0, 1, shape.rows, INT32_MAX)};
    if (p.causal_rows > 0) p.later_rows = ONE_OF(int64_t, 0, 0, 1, shape.cols / 2, INT32_MAX);
    const api_call call = {&p, softmax_fwd, NULL};
    expect_results(call);

    refuse_softmax_shape(call, &p.shape);
    refuse_rows(call, &p.x, &shape, true);
    refuse_rows(call, &p.y, &shape, true);
    refuse_rows(call, &p.bias, &shape, false);
    REFUSES(call, p.scale, ONE_OF(float, NAN, INFINITY));
    if (has_elements(&shape)) {
        REFUSES(call, p.causal_rows, OUTSIDE(0, INT32_MAX));
        REFUSES(call, p.later_rows, OUTSIDE(0, INT32_MAX));
        if (p.causal_rows == 0) REFUSES(call, p.later_rows, 1);
    }
    for (int round = 0; round < 20; round++) {
        p = (tfan_softmax_fwd_params){0};
        scramble_shape(&p.shape);
        expect_an_answer(call, true);
    }
}

static void softmax_bwd_trial(tfan_row_shape shape, tfan_dtype dtype, float scale) {
    tfan_softmax_bwd_params p = {.shape = shape,
                                 .y = draw_rows(INPUT, dtype, &shape),
                                 .dy = draw_rows(INPUT, dtype, &shape),
                                 .dx = maybe_rows(OUTPUT, dtype, &shape),
                                 .dlogits = maybe_rows(OUTPUT, draw_dtype(), &shape),
                                 .scale = scale};
    const api_call call = {&p, softmax_bwd, NULL};
    expect_results(call);

    refuse_softmax_shape(call, &p.shape);
    tfan_rows *operands[] = {&p.y, &p.dy, &p.dx, &p.dlogits};
    for (int i = 0; i < COUNT_OF(operands); i++) refuse_rows(call, operands[i], &shape, i < 2);
    REFUSES(call, p.scale, ONE_OF(float, NAN, -INFINITY));
}

TRIAL(softmax) {
    in_packets = one_in(2);
    const tfan_row_shape shape = draw_shape();
    const tfan_dtype dtype = draw_dtype();
    (one_in(2) ? softmax_fwd_trial : softmax_bwd_trial)(shape, dtype,
                                                        ONE_OF(float, 1, -0.3f, 0, 3e38f));
}
