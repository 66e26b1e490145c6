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

DEVICE_FN float rstd_of(norm_constants constants, float variance) {
    return rsqrtf(variance + constants.eps);
}

/* The rstd of a row whose squares add up to `squares`. */
DEVICE_FN float inverse_rms(const tfan_norm *norm, float squares) {
    const norm_constants constants = constants_of(norm);
    return rstd_of(constants, squares * constants.per_column);
}

template <int N> DEVICE_FN float sum_of_squares(const float (&values)[N]) {
    float sum = 0;
    UNROLL for (const float value : values)
        sum = fmaf(value, value, sum);
    return sum;
}

/* Of the packet that starts at `column`, which may lie past the row's end. */
template <int N> DEVICE_FN void load_gain(float (&gain)[N], const tfan_norm *norm, int column) {
    load_values(gain, norm->weight.data, norm->weight.dtype, column,
                column < (int)norm->shape.cols);
    UNROLL for (float &value : gain)
        value = gain_of(norm, value);
}

template <tfan_dtype T, int N>
DEVICE_FN packet<T, N> rms_normalised(const float (&s)[N], float rstd, const float (&gain)[N]) {
    float y[N];
    UNROLL for (int i = 0; i < N; i++)
        y[i] = s[i] * rstd * gain[i];
    return rounded<T>(y);
}
