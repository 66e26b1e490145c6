#include "factors.h"

#include <stdlib.h>

#include "cpu/common/elements.h"

double value_at(const void *data, tfan_dtype dtype, int64_t index) {
    float value;
    widen(&value, element_at(data, dtype, index), dtype, 1);
    return value;
}

void set_value(const void *data, tfan_dtype dtype, int64_t index, float value) {
    narrow(element_at(data, dtype, index), dtype, &value, 1);
}

/* ---- Layouts, as the headers state them ---- */

static bool is_stack(const tfan_gemm_params *p, const tfan_factor *f) {
    return is_by_m(p) && f == &p->b;
}

part part_of(const tfan_gemm_params *p, const tfan_factor *f, int64_t group) {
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

double *values_of(const tfan_gemm_params *p, const tfan_factor *f, int64_t g) {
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
            values[at] = value_at(f->data, f->dtype, from.element);
    }
    return values;
}

/* ---- Draws ---- */

tfan_groups draw_groups(int64_t rows) {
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
static void draw_plain_storage(const tfan_gemm_params *p, tfan_factor *f, bool is_regular) {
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
            set_value(f->data, f->dtype,
                      g * f->group_stride + at / sizes[1] * f->stride +
                          at % sizes[1] * f->depth_stride,
                      NAN);
}

/* The same, apart from the zeros that pad a group's rows and bands. */
static void draw_fp8_storage(const tfan_gemm_params *p, tfan_factor *f, bool is_regular) {
    const int64_t rows = f->gather ? f->source_rows : f == &p->a ? p->m : p->n;
    const int64_t count = p->groups.count, matrices = is_stack(p, f) ? count : 1;
    const int64_t blocks = is_by_m(p) ? ceil_div(p->k, 128) : p->k / 128 + count;
    const int64_t bytes = rows * (is_by_m(p) ? matrices * round_up(p->k, 16) : blocks * 128);
    const int64_t scale_counts[] = {count, (is_by_m(p) ? matrices : count) * rows, blocks * rows,
                                    count * ceil_div(rows, 128) * blocks};
    uint8_t *codes = aligned(INPUT, BYTES, bytes);
    float *scales = (is_regular ? aligned : dense)(INPUT, FLOATS, scale_counts[f->scaling]);
    for (int64_t at = 0; at < bytes; at++) codes[at] = fp8_encode(f->format, NAN);
    for (int64_t at = 0; at < scale_counts[f->scaling]; at++) scales[at] = NAN;
    f->data = codes, f->scales = scales;
}

/* FP8 values are small multiples of one power of two, so 13 bits hold a block's sums exactly. */
void draw_values(const tfan_gemm_params *p, const tfan_factor *f) {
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
                ((uint8_t *)f->data)[to.element] = fp8_encode(f->format, value * unit);
                ((float *)f->scales)[to.scale] = (float)between(100, 400) / 2000 / unit;
            } else {
                set_value(f->data, f->dtype, to.element, value / 1000);
            }
        }
    }
}

void draw_factors(tfan_gemm_params *p, bool is_regular) {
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
        (is_fp8 ? draw_fp8_storage : draw_plain_storage)(p, factors[side], is_regular);
        draw_values(p, factors[side]);
    }
}
