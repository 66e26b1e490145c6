/* Grouped products with a GLU. These trials also check each result: against fp64, and the FP8
 * copies against tfan_quantize on the dense results. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "grouped_fp8.h"

static tfan_status gemm_glu_fwd(const void *p, const tfan_device *device,
                                tfan_workspace workspace) {
    return tfan_gemm_glu_fwd(p, device, workspace);
}

static tfan_status gemm_glu_fwd_query(const void *p, const tfan_device *device, size_t *bytes) {
    return tfan_gemm_glu_fwd_workspace(p, device, bytes);
}

static tfan_status gemm_glu_bwd(const void *p, const tfan_device *device,
                                tfan_workspace workspace) {
    return tfan_gemm_glu_bwd(p, device, workspace);
}

static tfan_status gemm_glu_bwd_query(const void *p, const tfan_device *device, size_t *bytes) {
    return tfan_gemm_glu_bwd_workspace(p, device, bytes);
}

/* ---- Draws ---- */

/* Whether the call is to suit sm_90's epilogues, and the kernels that move 16 bytes at a time. */
static bool is_regular;

static void *draw_matrix(role use, const tfan_gemm_params *p, int64_t rows, int64_t cols) {
    return (is_regular ? aligned : dense)(use, p->c.dtype, rows * cols);
}

/* Its n is `sides` times y's width. */
static tfan_gemm_params draw_product(int sides) {
    is_regular = !one_in(6);
    if (is_regular && !one_in(4)) emulate_sm90();
    tfan_gemm_params p = {.m = draw_size(one_in(3) ? 300 : 40),
                          .k = draw_size(one_in(4) ? 140 : 20)};
    const int64_t width = one_in(4) ? between(257, 300) : draw_size(140);
    p.n = sides * round_up(width, is_regular ? ONE_OF(int, 8, 8, 128) : 1);
    p.groups = draw_groups(p.m);
    draw_factors(&p, is_regular);
    /* Only 16 bits have a fused backward. */
    if (sides == 1 && p.a.scales) p.a = p.b = (tfan_factor){0}, draw_factors(&p, is_regular);
    if (is_regular && !one_in(8) && p.c.dtype == TFAN_F32) p.c.dtype = p.a.dtype;
    return p;
}

static tfan_glu_options draw_options(void) {
    const tfan_activation activation = one_in(2) ? TFAN_SILU : (tfan_activation)between(0, 2);
    return (tfan_glu_options){activation, activation == TFAN_SILU && one_in(2) ? 1.702f : 1,
                              ONE_OF(float, 0, 0, 1.5f), ONE_OF(float, 0, 1, -0.5f)};
}

static int64_t routed_rows(const tfan_gemm_params *p) { return offset(p, p->groups.count); }

/* Rows from `real` on are NaN. */
static void draw_elements(const void *data, tfan_dtype dtype, int64_t rows, int64_t real,
                          int64_t cols) {
    for (int64_t at = 0; at < rows * cols; at++)
        set_value(data, dtype, at, at < real * cols ? (float)between(-3000, 3000) / 1000 : NAN);
}

/* The quantiser's call that would give a result's copies, but for x. */
static tfan_quantize_groups_params draw_copies(const tfan_gemm_params *p, int64_t cols) {
    tfan_quantize_groups_params copies = {.dtype = p->c.dtype,
                                          .rows = p->m,
                                          .cols = cols,
                                          .row_stride = cols,
                                          .col_stride = 1,
                                          .groups = p->groups};
    if (!one_in(3)) copies.y = draw_grouped_fp8(&copies);
    return copies;
}

/* ---- The reference ---- */

typedef struct {
    double value, error; /* the second bounds a kernel's */
} estimate;

static estimate rounded(estimate x, tfan_dtype dtype) {
    const double rounding = (double[]){0x1p-24, 0x1p-8, 0x1p-11}[dtype];
    return (estimate){x.value, x.error + rounding * (fabs(x.value) + x.error) + 0x1p-25};
}

static estimate times(estimate a, estimate b) {
    return (estimate){a.value * b.value,
                      fabs(a.value) * b.error + (fabs(b.value) + b.error) * a.error};
}

/* [m][n], rounded to c's dtype, for the caller to free. */
static estimate *product_of(const tfan_gemm_params *p) {
    estimate *c = calloc(p->m * p->n + 1, sizeof *c);
    EXPECT(c);
    for (int64_t g = 0; g < p->groups.count; g++) {
        double *a = values_of(p, &p->a, g), *b = values_of(p, &p->b, g);
        for (int64_t at = 0; at < (offset(p, g + 1) - offset(p, g)) * p->n; at++) {
            const int64_t i = at / p->n, j = at % p->n;
            double sum = p->bias ? value_at(p->bias, p->c.dtype, g * p->n + j) : 0,
                   size = fabs(sum);
            for (int64_t k = 0; k < p->k; k++) {
                const double term = a[i * p->k + k] * b[j * p->k + k];
                sum += term, size += fabs(term);
            }
            c[offset(p, g) * p->n + at] = rounded((estimate){sum, 0x1p-19 * size}, p->c.dtype);
        }
        free(a), free(b);
    }
    return c;
}

typedef struct {
    estimate y, slopes[2];
    bool is_clamped[2];
} unit;

static unit unit_of(const tfan_glu_options *o, double gate, double up) {
    const double limit = o->limit > 0 ? o->limit : INFINITY, pi = acos(-1);
    const double g = gate > limit ? limit : gate,
                 u = (fabs(up) > limit ? copysign(limit, up) : up) + o->offset;
    const bool is_tanh = o->activation == TFAN_GELU_TANH;
    const double linear = is_tanh ? sqrt(8 / pi) : o->alpha,
                 cubic = is_tanh ? 0.044715 * linear : 0;
    double weight = 1 / (1 + exp(-(linear + cubic * g * g) * g));
    double density = weight * (1 - weight) * (linear + 3 * cubic * g * g);
    if (o->activation == TFAN_GELU)
        weight = erfc(-g / sqrt(2)) / 2, density = exp(-g * g / 2) / sqrt(2 * pi);
    const estimate activated = {g * weight, 0x1p-20 * fabs(g)}, factor = {u, 0x1p-23 * fabs(u)};
    return (unit){times(activated, factor),
                  {times((estimate){weight + g * density, 0x1p-19}, factor), activated},
                  {gate > limit, fabs(up) > limit}};
}

static void expect_near(const char *name, const void *data, tfan_dtype dtype, int64_t at,
                        estimate expected) {
    const double found = value_at(data, dtype, at);
    if (isnan(expected.value) ? isnan(found) : fabs(found - expected.value) <= expected.error)
        return;
    char detail[200];
    (void)snprintf(detail, sizeof detail, "%s[%lld] is %g, not %g within %g", name, (long long)at,
                   found, expected.value, expected.error);
    fail("the reference's result", detail);
}

static void expect_no_other_rows(const tfan_gemm_params *p, const void *data, int64_t cols) {
    const int64_t row_bytes = cols * dtype_bytes(p->c.dtype);
    for (int64_t at = routed_rows(p) * row_bytes; at < p->m * row_bytes; at++)
        expect(((const uint8_t *)data)[at] == 0xFF, "rows in no group are not written", "");
}

static void expect_forward(const tfan_gemm_glu_fwd_params *p) {
    const tfan_product h = p->gemm.c;
    const int64_t n = p->gemm.n / 2;
    estimate *product = product_of(&p->gemm);
    for (int64_t at = 0; at < routed_rows(&p->gemm) * n; at++) {
        const int64_t i = at / n, gate = i * h.stride + at % n;
        for (int side = 0; side < 2; side++)
            expect_near("h", h.data, h.dtype, gate + side * n, product[at + (i + side) * n]);
        const unit r = unit_of(&p->options, value_at(h.data, h.dtype, gate),
                               value_at(h.data, h.dtype, gate + n));
        expect_near("y", p->y, h.dtype, at, rounded(r.y, h.dtype));
    }
    expect_no_other_rows(&p->gemm, p->y, n);
    free(product);
}

static void expect_backward(const tfan_gemm_glu_bwd_params *p) {
    const tfan_dtype dtype = p->gemm.c.dtype;
    const int64_t n = p->gemm.n;
    estimate *gradient = product_of(&p->gemm);
    for (int64_t i = 0; i < routed_rows(&p->gemm); i++) {
        const estimate weight = {p->weights[i], 0x1p-22 * fabsf(p->weights[i])};
        estimate sum = {0, 0};
        for (int64_t j = 0, at = i * n; j < n; j++, at++) {
            const unit r = unit_of(&p->options, value_at(p->h, dtype, at + i * n),
                                   value_at(p->h, dtype, at + (i + 1) * n));
            expect_near("weighted_y", p->weighted_y, dtype, at, rounded(times(weight, r.y), dtype));
            for (int side = 0; side < 2; side++)
                expect_near(
                    "dh", p->dh, dtype, at + (i + side) * n,
                    r.is_clamped[side]
                        ? (estimate){0, 0}
                        : rounded(times(times(weight, gradient[at]), r.slopes[side]), dtype));
            const estimate term = times(gradient[at], r.y);
            sum.value += term.value, sum.error += term.error + 0x1p-19 * fabs(term.value);
        }
        expect_near("dweights", p->dweights, TFAN_F32, i, sum);
    }
    expect_no_other_rows(&p->gemm, p->weighted_y, n);
    expect_no_other_rows(&p->gemm, p->dh, 2 * n);
    free(gradient);
}

/* For the caller to free. */
static void *snapshot(const void *data, tfan_dtype dtype, int64_t count) {
    void *copy = malloc(count * dtype_bytes(dtype) + 1);
    EXPECT(copy);
    return count > 0 ? memcpy(copy, data, count * dtype_bytes(dtype)) : copy;
}

static bool has_copies(const tfan_grouped_fp8 *y) {
    return y->plain.scales || y->transposed.scales;
}

/* ---- The trials. Each asks for all results, and then for fewer, which must keep their bits. ----
 */

static void refuse_product(api_call call, tfan_gemm_params *p, tfan_glu_options *options,
                           tfan_grouped_fp8 *y) {
    prepare_buffers(0xFF);
    REFUSES(call, p->ragged, one_in(2) ? TFAN_RAGGED_K : NOT_AN_ENUM);
    REFUSES(call, p->accumulates, true);
    REFUSES(call, p->zeros_rest, true);
    REFUSES(call, p->m, OUTSIDE(0, 1 << 30));
    REFUSES(call, options->activation, NOT_AN_ENUM);
    REFUSES(call, options->limit, NOT_A_FACTOR);
    REFUSES(call, y->scaling, TFAN_PER_TILE);
    REFUSES(call, y->format, TFAN_E2M1);
    if (p->groups.offsets && one_in(4)) spoil_groups(p->groups, p->m), expect_success(call);
    for (int round = 0; round < 10; round++) {
        SCRAMBLE(&p->m, &p->n, &p->k, &p->groups.count);
        expect_an_answer(call, false);
    }
}

TRIAL(gemm_glu_fwd) {
    tfan_gemm_glu_fwd_params p = {.gemm = draw_product(2), .options = draw_options()};
    tfan_gemm_params *gemm = &p.gemm;
    const int64_t m = gemm->m, n = gemm->n / 2;
    gemm->c.data =
        strided(OUTPUT, gemm->c.dtype, (extents){1, {m}, 2 * n, is_regular}, &gemm->c.stride);
    if (one_in(2)) {
        gemm->bias = draw_matrix(INPUT, gemm, gemm->groups.count, 2 * n);
        draw_elements(gemm->bias, gemm->c.dtype, 1, 1, gemm->groups.count * 2 * n);
    }
    p.y = draw_matrix(OUTPUT, gemm, m, n);
    tfan_quantize_groups_params y = draw_copies(gemm, n);
    /* What an FP8 expert asks for. */
    if (gemm->a.scales && y.y.plain.scales && y.y.scaling == TFAN_PER_BLOCK && !one_in(4))
        y.y.format = TFAN_E4M3, y.y.transposed = (tfan_fp8_copy){0};
    p.quantized_y = y.y;
    const api_call call = {&p, gemm_glu_fwd, gemm_glu_fwd_query};
    expect_success(call);
    expect_forward(&p);
    y.x = snapshot(p.y, y.dtype, m * n);
    expect_grouped_fp8(&y);

    if (is_regular && one_in(2)) {
        if (one_in(2)) gemm->c.data = NULL;
        if (has_copies(&y.y)) p.y = NULL;
        expect_success(call);
        expect_grouped_fp8(&y);
        EXPECT(!p.y || memcmp(p.y, y.x, routed_rows(gemm) * n * dtype_bytes(y.dtype)) == 0);
    }
    free((void *)y.x);
    prepare_buffers(0xFF);
    REFUSES(call, gemm->n, 2 * n + 1);
    if (m * n > 0 && !has_copies(&y.y)) REFUSES(call, p.y, NULL);
    refuse_product(call, gemm, &p.options, &p.quantized_y);
}

TRIAL(gemm_glu_bwd) {
    tfan_gemm_glu_bwd_params p = {.gemm = draw_product(1), .options = draw_options()};
    tfan_gemm_params *gemm = &p.gemm;
    const int64_t m = gemm->m, n = gemm->n, routed = routed_rows(gemm);
    p.h = draw_matrix(INPUT, gemm, m, 2 * n), p.weights = dense(INPUT, FLOATS, m);
    draw_elements(p.h, gemm->c.dtype, m, routed, 2 * n);
    draw_elements(p.weights, TFAN_F32, m, routed, 1);
    p.dh = draw_matrix(OUTPUT, gemm, m, 2 * n), p.weighted_y = draw_matrix(OUTPUT, gemm, m, n);
    p.dweights = dense(OUTPUT, FLOATS, m);
    tfan_quantize_groups_params dh = {0}, y = {0};
    if (!one_in(3)) dh = draw_copies(gemm, 2 * n), y = draw_copies(gemm, n);
    p.quantized_dh = dh.y, p.quantized_y = y.y;
    const api_call call = {&p, gemm_glu_bwd, gemm_glu_bwd_query};
    expect_success(call);
    expect_backward(&p);
    dh.x = snapshot(p.dh, gemm->c.dtype, 2 * m * n),
    y.x = snapshot(p.weighted_y, gemm->c.dtype, m * n);
    void *dweights = snapshot(p.dweights, TFAN_F32, m);
    expect_grouped_fp8(&dh), expect_grouped_fp8(&y);

    if (is_regular && one_in(2)) {
        const int64_t bytes = routed * n * dtype_bytes(gemm->c.dtype);
        if (one_in(2)) p.dh = NULL;
        if (one_in(2)) p.weighted_y = NULL;
        if (one_in(3)) p.dweights = NULL;
        expect_success(call);
        expect_grouped_fp8(&dh), expect_grouped_fp8(&y);
        EXPECT(!p.dh || memcmp(p.dh, dh.x, 2 * bytes) == 0);
        EXPECT(!p.weighted_y || memcmp(p.weighted_y, y.x, bytes) == 0);
        EXPECT(!p.dweights || memcmp((void *)p.dweights, dweights, 4 * routed) == 0);
    }
    free((void *)dh.x), free((void *)y.x), free(dweights);
    prepare_buffers(0xFF);
    REFUSES(call, gemm->bias, &p);
    REFUSES(call, gemm->n, (1 << 29) + 1);
    if (m * n > 0) REFUSES(call, p.h, NULL);
    if (m * n > 0) REFUSES(call, p.weights, NULL);
    refuse_product(call, gemm, &p.options, one_in(2) ? &p.quantized_y : &p.quantized_dh);
}
