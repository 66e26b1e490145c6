/* RMSNorm's arithmetic, y = s * rstd * gain, for any kernel that holds a row. How the squares are
 * added up over threads is that kernel's choice. */
#pragma once

#include "gpu/ptx/math.cuh"
#include "packet.cuh"
#include "shared/norm.h"

typedef struct {
    float per_column, eps;
} norm_constants;

DEVICE_FN norm_constants constants_of(const tfan_norm *norm) {
    return {fast_reciprocal((float)(int)norm->shape.cols), norm->eps};
}

DEVICE_FN float add_square(float squares, float s) { return fmaf(s, s, squares); }

/* Of a row whose terms add up to `sum`. */
DEVICE_FN float row_mean(norm_constants constants, float sum) { return sum * constants.per_column; }

DEVICE_FN float rstd_of(norm_constants constants, float variance) {
    return rsqrtf(variance + constants.eps);
}

/* h, the normalised row. */
DEVICE_FN float rms_normalised(float s, float rstd) { return s * rstd; }

DEVICE_FN float apply_gain(float h, float gain) { return h * gain; }

/* ---- The same, for whole rows and packets ---- */

/* The rstd of a row whose squares add up to `squares`. */
DEVICE_FN float inverse_rms(const tfan_norm *norm, float squares) {
    const norm_constants constants = constants_of(norm);
    return rstd_of(constants, row_mean(constants, squares));
}

template <int N> DEVICE_FN float sum_of_squares(const float (&values)[N]) {
    float sum = 0;
    UNROLL for (const float value : values)
        sum = add_square(sum, value);
    return sum;
}

/* Of the packet that starts at `column`, which may lie past the row's end. */
template <int N> DEVICE_FN void load_gain(float (&gain)[N], const tfan_norm *norm, int column) {
    load_values(gain, norm->weight.data, norm->weight.dtype, column,
                norm->weight.data && column < (int)norm->shape.cols);
    UNROLL for (float &value : gain)
        value = gain_of(norm, value);
}

template <tfan_dtype T, int N>
DEVICE_FN packet<T, N> rmsnorm_output(const float (&s)[N], float rstd, const float (&gain)[N]) {
    float y[N];
    UNROLL for (int i = 0; i < N; i++)
        y[i] = apply_gain(rms_normalised(s[i], rstd), gain[i]);
    return rounded<T>(y);
}
