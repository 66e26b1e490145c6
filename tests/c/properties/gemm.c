/* Grouped products. This trial also checks each result, against a loop in fp64. */

/* For MAP_ANONYMOUS. NOLINTNEXTLINE(bugprone-reserved-identifier) */
#define _DEFAULT_SOURCE

#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "factors.h"

static tfan_status gemm(const void *p, const tfan_device *device, tfan_workspace workspace) {
    return tfan_gemm(p, device, workspace);
}

static tfan_status gemm_query(const void *p, const tfan_device *device, size_t *bytes) {
    return tfan_gemm_workspace(p, device, bytes);
}

enum { MOST_TERMS = 800 }; /* no other size is larger */

static int64_t draw_extent(int64_t most) {
    return one_in(on_gpu ? 3 : 8) ? between(120, most) : draw_size(40);
}

static tfan_gemm_params draw_gemm(void) {
    const bool is_regular = !one_in(4);
    tfan_gemm_params p = {.ragged = one_in(2) ? TFAN_RAGGED_M : TFAN_RAGGED_K,
                          .accumulates = one_in(3)};
    p.m = draw_extent(is_by_m(&p) ? 400 : 270);
    p.n = round_up(draw_extent(one_in(4) ? 530 : 270), is_regular ? 8 : 1);
    p.k = draw_extent(MOST_TERMS);
    /* sm_90 gathers only whole packets. */
    int64_t *width = is_by_m(&p) ? &p.k : &p.m;
    if (is_regular && !one_in(6)) *width = round_up(*width, 8);
    p.groups = draw_groups(grouped_rows(&p));
    draw_factors(&p, is_regular);
    int64_t strides[2];
    const extents shape = {
        2, {p.m, is_by_m(&p) ? 1 : p.groups.count}, p.n, is_regular || one_in(3)};
    p.c.data = strided(OUTPUT, p.c.dtype, shape, strides);
    p.c.stride = strides[0], p.c.group_stride = strides[1];
    p.zeros_rest = is_by_m(&p) && one_in(p.accumulates ? 6 : 2);
    if (is_by_m(&p) && one_in(3)) {
        p.bias = (is_regular ? aligned : dense)(INPUT, p.c.dtype, p.groups.count * p.n);
        for (int64_t at = 0; at < p.groups.count * p.n; at++)
            set_value(p.bias, p.c.dtype, at, (float)between(-2000, 2000) / 1000);
    }
    return p;
}

/* ---- The reference ---- */

static int64_t place_in_c(const tfan_gemm_params *p, int64_t g, int64_t i, int64_t j) {
    return (is_by_m(p) ? 0 : g * p->c.group_stride) + i * p->c.stride + j;
}

static float earlier_c(int64_t g, int64_t i, int64_t j) {
    return (float)((g + 3 * i + 5 * j) % 17) - 8.5f;
}

static tfan_status gemm_over_earlier_c(const void *params, const tfan_device *device,
                                       tfan_workspace workspace) {
    const tfan_gemm_params *p = params;
    for (int64_t g = 0; g < (is_by_m(p) ? 1 : p->groups.count); g++)
        for (int64_t i = 0; i < p->m; i++)
            for (int64_t j = 0; j < p->n; j++)
                set_value(p->c.data, p->c.dtype, place_in_c(p, g, i, j), earlier_c(g, i, j));
    return tfan_gemm(p, device, workspace);
}

static void expect_element(const tfan_gemm_params *p, int64_t g, int64_t i, int64_t j,
                           double expected, double tolerance) {
    const double found = value_at(p->c.data, p->c.dtype, place_in_c(p, g, i, j));
    if (isnan(expected) ? isnan(found) : fabs(found - expected) <= tolerance) return;
    char detail[200];
    (void)snprintf(detail, sizeof detail, "%s %d x %d x %d: group %d has c[%d, %d] = %g, not %g",
                   is_by_m(p) ? "RAGGED_M" : "RAGGED_K", (int)p->m, (int)p->n, (int)p->k, (int)g,
                   (int)i, (int)j, found, expected);
    fail("the reference's result", detail);
}

static void expect_group(const tfan_gemm_params *p, int64_t g) {
    const double rounding = (double[]){0x1p-24, 0x1p-8, 0x1p-11}[p->c.dtype];
    const part own = part_of(p, &p->a, g);
    double *a = values_of(p, &p->a, g), *b = values_of(p, &p->b, g);
    for (int64_t row = 0, i = own.first_row; row < own.rows; row++, i++) {
        for (int64_t j = 0; j < p->n; j++) {
            double sum = p->bias ? value_at(p->bias, p->c.dtype, g * p->n + j) : 0,
                   size = fabs(sum);
            for (int64_t k = 0; k < own.terms; k++) {
                const double term = a[row * own.terms + k] * b[j * own.terms + k];
                sum += term, size += fabs(term);
            }
            const double total = p->accumulates ? sum + earlier_c(is_by_m(p) ? 0 : g, i, j) : sum;
            const double rounded = fabs(sum) + (p->accumulates ? fabs(total) : 0);
            expect_element(p, g, i, j, total,
                           1.01 * rounding * rounded + 0x1p-19 * size + (size > 0 ? 0x1p-25 : 0));
        }
    }
    free(a), free(b);
}

static void expect_values(const tfan_gemm_params *p) {
    expect_success((api_call){p, gemm_over_earlier_c, gemm_query});
    for (int64_t g = 0; g < p->groups.count; g++) expect_group(p, g);
    for (int64_t i = offset(p, p->groups.count); is_by_m(p) && i < p->m; i++)
        for (int64_t j = 0; j < p->n; j++)
            expect_element(p, p->groups.count, i, j, p->zeros_rest ? 0 : earlier_c(0, i, j), 0);
}

/* Spreads c's rows, and one factor's lines, past the reach of 32-bit offsets. The pages between
 * them are never touched. */
static void expect_values_far_apart(tfan_gemm_params p) {
    const int64_t apart = ONE_OF(int64_t, 1 << 28, 1ll << 31), room = 1 << 16;
    const size_t bytes = sizeof(float) * apart * MOST_TERMS;
    char *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    EXPECT(memory != MAP_FAILED);
    tfan_factor *f = one_in(2) ? &p.a : &p.b;
    if (!f->scales) {
        f->data = memory + sizeof(float) * room, f->group_stride = MOST_TERMS;
        f->stride = is_by_m(&p) ? apart : 1, f->depth_stride = is_by_m(&p) ? 1 : apart;
        draw_values(&p, f);
    }
    p.c = (tfan_product){memory, p.c.dtype, apart, MOST_TERMS};
    expect_values(&p);
    munmap(memory, bytes);
}

/* ---- Bad calls ---- */

static void refuse_factors(api_call call, tfan_gemm_params *p) {
    static const float scale = 1;
    tfan_factor *f = one_in(2) ? &p->a : &p->b;
    if (!f->gather || f->source_rows > 0) REFUSES(call, f->data, NULL);
    if (f->gather) REFUSES(call, f->source_rows, OUTSIDE(0, 1 << 30));
    REFUSES(call, f->scales, f->scales ? NULL : &scale);
    if (f->scales) {
        REFUSES(call, f->data, (const char *)f->data + 8);
        REFUSES(call, f->format, one_in(2) ? TFAN_E2M1 : NOT_AN_ENUM);
        REFUSES(call, f->scaling, one_in(2) ? (int)(f->scaling + between(1, 3)) % 4 : NOT_AN_ENUM);
        REFUSES(call, p->b.format, ONE_OF(tfan_format, TFAN_E5M2, TFAN_E5M2_FNUZ));
        if (!is_by_m(p) || f->scaling == TFAN_PER_TENSOR)
            REFUSES(call, f->gather, (const int32_t *)&scale);
    } else {
        REFUSES(call, f->dtype, one_in(2) ? (int)(f->dtype + 1) % 3 : NOT_AN_ENUM);
        REFUSES(call, p->c.dtype, f->dtype == TFAN_BF16 ? TFAN_F16 : TFAN_BF16);
    }
    if (is_by_m(p) || p->a.gather) REFUSES(call, p->b.gather, (const int32_t *)&scale);
}

static void refuse_gemm(api_call call, tfan_gemm_params *p) {
    prepare_buffers(0xFF);
    REFUSES(call, p->ragged, NOT_AN_ENUM);
    REFUSES(call, p->groups.count, p->groups.offsets ? OUTSIDE(1, TFAN_MAX_GROUPS) : 2);
    REFUSES(call, p->m, OUTSIDE(0, 1 << 30));
    REFUSES(call, p->n, OUTSIDE(0, 1 << 30));
    REFUSES(call, p->k, OUTSIDE(0, 1 << 30));
    REFUSES(call, p->c.dtype, NOT_AN_ENUM);
    if (!is_by_m(p)) REFUSES(call, p->zeros_rest, true);
    if (!is_by_m(p)) REFUSES(call, p->bias, p);
    if (p->m == 0 || p->n == 0) return;
    REFUSES(call, p->c.data, NULL);
    if (p->m > 1) REFUSES(call, p->c.stride, between(1 - p->n, p->n - 1));
    if (!is_by_m(p) && p->groups.count > 1) REFUSES(call, p->c.group_stride, p->n - 1);
    if (p->k > 0) refuse_factors(call, p);
}

TRIAL(gemm) {
    tfan_gemm_params p = draw_gemm();
    const api_call call = {&p, gemm, gemm_query};
    if (one_in(16))
        expect_values_far_apart(p);
    else
        expect_values(&p);
    refuse_gemm(call, &p);
    if (one_in(4)) {
        p.accumulates = false, p.zeros_rest = is_by_m(&p);
        expect_results(call);
    } else if (p.groups.offsets && one_in(3)) {
        for (int64_t g = 0; g <= p.groups.count; g++)
            ((int32_t *)p.groups.offsets)[g] =
                (int32_t)(one_in(3) ? wild() : between(0, grouped_rows(&p)));
        expect_success(call);
    }
    for (int round = 0; round < 10; round++) {
        SCRAMBLE(&p.m, &p.n, &p.k, &p.groups.count);
        expect_an_answer(call, false);
    }
}
