/* Grouped products. This trial also checks each result, against a loop in fp64. */
#include <stdio.h>
#include <stdlib.h>

#include "cpu/common/elements.h"
#include "harness.h"

static tfan_status gemm(const void *p, const tfan_device *device, tfan_workspace workspace) {
    return tfan_gemm(p, device, workspace);
}

static tfan_status gemm_query(const void *p, const tfan_device *device, size_t *bytes) {
    return tfan_gemm_workspace(p, device, bytes);
}

static double get(const void *data, tfan_dtype dtype, int64_t index) {
    float value;
    widen(&value, element_at(data, dtype, index), dtype, 1);
    return value;
}

static void put(const void *data, tfan_dtype dtype, int64_t index, float value) {
    narrow(element_at(data, dtype, index), dtype, &value, 1);
}

/* ---- Layouts, as the headers state them ---- */

static bool is_by_m(const tfan_gemm_params *p) { return p->ragged == TFAN_RAGGED_M; }
static int64_t grouped_rows(const tfan_gemm_params *p) { return is_by_m(p) ? p->m : p->k; }
static bool is_stack(const tfan_gemm_params *p, const tfan_factor *f) {
    return is_by_m(p) && f == &p->b;
}

static int64_t offset(const tfan_gemm_params *p, int64_t group) {
    return p->groups.offsets ? p->groups.offsets[group] : group * grouped_rows(p);
}

typedef struct {
    int64_t first_row, rows, first_term, terms;
} part;

/* What of a factor belongs to a group. */
static part part_of(const tfan_gemm_params *p, const tfan_factor *f, int64_t group) {
    const int64_t first = offset(p, group), count = offset(p, group + 1) - first;
    if (!is_by_m(p)) return (part){0, f == &p->a ? p->m : p->n, first, count};
    return f == &p->a ? (part){first, count, 0, p->k} : (part){0, p->n, 0, p->k};
}

typedef struct {
    bool exists;
    int64_t element, scale;
} place;

static place place_of(const tfan_gemm_params *p, const tfan_factor *f, int64_t g, int64_t i,
                      int64_t k) {
    int64_t rows = f == &p->a ? p->m : p->n;
    if (f->gather) {
        int64_t *row = is_by_m(p) ? &i : &k;
        *row = f->gather[*row], rows = f->source_rows;
        if (*row < 0 || *row >= rows) return (place){0};
    }
    const int64_t matrix = is_stack(p, f) ? g : 0;
    if (!f->scales)
        return (place){true, matrix * f->group_stride + i * f->stride + k * f->depth_stride, 0};
    if (!is_by_m(p)) {
        const int64_t term = k - offset(p, g), band = offset(p, g) / 128 + g + term / 128;
        const int64_t scales[] = {g, g * rows + i, band * rows + i};
        return (place){true, (band * rows + i) * 128 + term % 128, scales[f->scaling]};
    }
    const int64_t scales[] = {g, matrix * rows + i, k / 128 * rows + i,
                              (g * ceil_div(rows, 128) + i / 128) * ceil_div(p->k, 128) + k / 128};
    return (place){true, (matrix * rows + i) * round_up(p->k, 16) + k, scales[f->scaling]};
}

static int64_t place_in_c(const tfan_gemm_params *p, int64_t g, int64_t i, int64_t j) {
    return (is_by_m(p) ? 0 : g * p->c.group_stride) + i * p->c.stride + j;
}

/* ---- Draws ---- */

/* Whether the call is to suit sm_90's kernel. */
static bool is_regular;

static int64_t draw_extent(int64_t most) {
    return one_in(on_gpu ? 3 : 8) ? between(120, most) : draw_size(40);
}

static tfan_groups draw_groups(int64_t rows) {
    if (one_in(8)) return (tfan_groups){NULL, 1};
    const int64_t count = between(1, one_in(8) ? 36 : 4),
                  used = one_in(2) ? rows : between(0, rows);
    int32_t *offsets = dense(INPUT, INTS, count + 1);
    offsets[0] = 0;
    for (int64_t g = 1; g < count; g++) {
        const int64_t size = one_in(4) ? 0 : one_in(8) ? 128 : between(0, 2 * used / count + 1);
        offsets[g] = (int32_t)min_i64(offsets[g - 1] + size, used);
    }
    offsets[count] = (int32_t)used;
    return (tfan_groups){offsets, count};
}

static void draw_gather(const tfan_gemm_params *p, tfan_factor *f) {
    f->source_rows = max_i64(draw_size(60), p->a.scaling != TFAN_PER_TENSOR);
    int32_t *gather = dense(INPUT, INTS, grouped_rows(p));
    for (int64_t row = 0; row < grouped_rows(p); row++)
        gather[row] = (int32_t)(one_in(30) ? wild() : between(-1, f->source_rows));
    f->gather = gather;
}

/* Whatever no group has is NaN. */
static void draw_plain_storage(const tfan_gemm_params *p, tfan_factor *f) {
    int64_t sizes[] = {f == &p->a ? p->m : p->n, p->k}, strides[3];
    if (f->gather) sizes[!is_by_m(p)] = f->source_rows;
    const int64_t matrices = is_stack(p, f) ? p->groups.count : 1;
    const bool is_dense = is_regular || !one_in(3);
    const int inner = is_regular && !is_stack(p, f) ? is_by_m(p) : (int)between(0, 1);
    const extents shape = {is_dense ? 2 : 3,
                           {matrices, sizes[!inner], sizes[inner]},
                           is_dense ? sizes[inner] : 1,
                           is_regular || one_in(3)};
    f->data = strided(INPUT, f->dtype, shape, strides);
    if (is_dense) strides[2] = 1;
    f->group_stride = strides[0], f->stride = strides[2 - inner],
    f->depth_stride = strides[1 + inner];
    for (int64_t g = 0; g < matrices; g++)
        for (int64_t at = 0; at < sizes[0] * sizes[1]; at++)
            put(f->data, f->dtype,
                g * f->group_stride + at / sizes[1] * f->stride + at % sizes[1] * f->depth_stride,
                NAN);
}

static uint8_t fp8_code(const tfan_factor *f, float value) { return fp8_encode(f->format, value); }

/* The same, apart from the zeros that pad a group's rows and bands. */
static void draw_fp8_storage(const tfan_gemm_params *p, tfan_factor *f) {
    const int64_t rows = f->gather ? f->source_rows : f == &p->a ? p->m : p->n;
    const int64_t count = p->groups.count, matrices = is_stack(p, f) ? count : 1;
    const int64_t blocks = is_by_m(p) ? ceil_div(p->k, 128) : p->k / 128 + count;
    const int64_t bytes = rows * (is_by_m(p) ? matrices * round_up(p->k, 16) : blocks * 128);
    const int64_t scale_counts[] = {count, (is_by_m(p) ? matrices : count) * rows, blocks * rows,
                                    count * ceil_div(rows, 128) * blocks};
    uint8_t *codes = aligned(INPUT, BYTES, bytes);
    float *scales = (is_regular ? aligned : dense)(INPUT, FLOATS, scale_counts[f->scaling]);
    for (int64_t at = 0; at < bytes; at++) codes[at] = fp8_code(f, NAN);
    for (int64_t at = 0; at < scale_counts[f->scaling]; at++) scales[at] = NAN;
    f->data = codes, f->scales = scales;
}

/* FP8 values are small multiples of one power of two, so 13 bits hold a block's sums exactly. */
static void draw_values(const tfan_gemm_params *p, const tfan_factor *f) {
    const int least = 1 - fp8_bias(f->format) - fp8_mantissa_bits(f->format);
    const int most = ilogbf(fp8_largest(f->format) / 14);
    const float unit = ldexpf(1, ONE_OF(int, least, most, (int)between(least, most)));
    const int64_t spoilt_group = between(0, 4 * p->groups.count);
    for (int64_t g = 0; g < p->groups.count; g++) {
        const part own = part_of(p, f, g);
        const int64_t padded = !f->scales ? own.terms : round_up(own.terms, is_by_m(p) ? 16 : 128);
        for (int64_t at = 0; at < own.rows * padded; at++) {
            const place to =
                place_of(p, f, g, own.first_row + at / padded, own.first_term + at % padded);
            if (!to.exists) continue;
            const float drawn = (float)(f->scales ? between(-15, 15) : between(-2000, 2000));
            const float value = at % padded >= own.terms       ? 0
                                : g == spoilt_group && at == 0 ? NAN
                                                               : drawn;
            if (f->scales) {
                ((uint8_t *)f->data)[to.element] = fp8_code(f, value * unit);
                ((float *)f->scales)[to.scale] = (float)between(100, 400) / 2000 / unit;
            } else {
                put(f->data, f->dtype, to.element, value / 1000);
            }
        }
    }
}

static void draw_factors(tfan_gemm_params *p) {
    const bool is_fp8 = one_in(2), is_fnuz = !is_regular && one_in(2);
    p->a.dtype = p->b.dtype = is_regular ? ONE_OF(tfan_dtype, TFAN_BF16, TFAN_F16) : draw_dtype();
    p->c.dtype = is_fp8 ? draw_dtype() : one_in(3) ? TFAN_F32 : p->a.dtype;
    if (is_fp8) {
        p->b.format = is_fnuz ? TFAN_E4M3_FNUZ : TFAN_E4M3;
        p->a.format = one_in(2) ? p->b.format : is_fnuz ? TFAN_E5M2_FNUZ : TFAN_E5M2;
        p->a.scaling = p->b.scaling = (tfan_scaling)between(TFAN_PER_TENSOR, TFAN_PER_BLOCK);
        if (is_by_m(p) && p->a.scaling == TFAN_PER_BLOCK) p->b.scaling = TFAN_PER_TILE;
    }
    const bool may_gather = !is_fp8 || (is_by_m(p) && p->a.scaling != TFAN_PER_TENSOR);
    if (may_gather && one_in(2)) draw_gather(p, is_by_m(p) || one_in(2) ? &p->a : &p->b);
    tfan_factor *const factors[] = {&p->a, &p->b};
    for (int side = 0; side < COUNT_OF(factors); side++) {
        (is_fp8 ? draw_fp8_storage : draw_plain_storage)(p, factors[side]);
        draw_values(p, factors[side]);
    }
}

static tfan_gemm_params draw_gemm(void) {
    is_regular = !one_in(3);
    tfan_gemm_params p = {.ragged = one_in(2) ? TFAN_RAGGED_M : TFAN_RAGGED_K,
                          .accumulates = one_in(3)};
    p.m = draw_extent(is_by_m(&p) ? 400 : 270);
    p.n = round_up(draw_extent(one_in(4) ? 530 : 270), is_regular ? 8 : 1);
    p.k = draw_extent(800);
    p.groups = draw_groups(grouped_rows(&p));
    draw_factors(&p);
    int64_t strides[2];
    const extents shape = {
        2, {p.m, is_by_m(&p) ? 1 : p.groups.count}, p.n, is_regular || one_in(3)};
    p.c.data = strided(OUTPUT, p.c.dtype, shape, strides);
    p.c.stride = strides[0], p.c.group_stride = strides[1];
    p.zeros_rest = is_by_m(&p) && one_in(2);
    if (is_by_m(&p) && one_in(3)) {
        p.bias = (is_regular ? aligned : dense)(INPUT, p.c.dtype, p.groups.count * p.n);
        for (int64_t at = 0; at < p.groups.count * p.n; at++)
            put(p.bias, p.c.dtype, at, (float)between(-2000, 2000) / 1000);
    }
    return p;
}

/* ---- The reference ---- */

static float earlier_c(int64_t g, int64_t i, int64_t j) {
    return (float)((g + 3 * i + 5 * j) % 17) - 8.5f;
}

static tfan_status gemm_over_earlier_c(const void *params, const tfan_device *device,
                                       tfan_workspace workspace) {
    const tfan_gemm_params *p = params;
    for (int64_t g = 0; g < (is_by_m(p) ? 1 : p->groups.count); g++)
        for (int64_t i = 0; i < p->m; i++)
            for (int64_t j = 0; j < p->n; j++)
                put(p->c.data, p->c.dtype, place_in_c(p, g, i, j), earlier_c(g, i, j));
    return tfan_gemm(p, device, workspace);
}

/* [rows][terms] of the group's part. */
static double *values_of(const tfan_gemm_params *p, const tfan_factor *f, int64_t g) {
    const part own = part_of(p, f, g);
    double *values = calloc(own.rows * own.terms + 1, sizeof *values);
    EXPECT(values);
    for (int64_t at = 0; at < own.rows * own.terms; at++) {
        const place from =
            place_of(p, f, g, own.first_row + at / own.terms, own.first_term + at % own.terms);
        if (from.exists && f->scales)
            values[at] = (double)fp8_decode(f->format, ((const uint8_t *)f->data)[from.element]) *
                         f->scales[from.scale];
        else if (from.exists)
            values[at] = get(f->data, f->dtype, from.element);
    }
    return values;
}

static void expect_element(const tfan_gemm_params *p, int64_t g, int64_t i, int64_t j,
                           double expected, double tolerance) {
    const double found = get(p->c.data, p->c.dtype, place_in_c(p, g, i, j));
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
            double sum = p->bias ? get(p->bias, p->c.dtype, g * p->n + j) : 0, size = fabs(sum);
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
