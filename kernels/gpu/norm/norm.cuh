/* The row statistics of RMSNorm and LayerNorm, and what else their kernels share.
 *
 * Both moments are taken in one pass, over c. That is the row itself, unless a LayerNorm's mean
 * exceeds its deviation, which would cost the variance digits. Then the mean is subtracted and the
 * moments are taken again, so rows far from zero keep their small differences. */
#pragma once

#include "gpu/common/rmsnorm.cuh"
#include "gpu/rows/resident.cuh"
#include "kernels.h"

typedef struct {
    float mean; /* of c for LayerNorm, else 0 */
    float rstd;
    bool off_centre;
} row_stats;

template <bool CENTRE>
DEVICE_FN row_stats stats_of(norm_constants constants, float sum, float squares) {
    const float mean = CENTRE ? row_mean(constants, sum) : 0;
    const float variance = row_mean(constants, squares) - mean * mean;
    return {mean, rstd_of(constants, variance < 0 ? 0 : variance),
            !(mean * mean <= variance && variance < INFINITY)};
}

template <bool CENTRE>
DEVICE_FN row_stats reduce_stats(row_team *team, const tfan_norm *norm, float sum, float squares) {
    if (!CENTRE) {
        squares = team_sum_one(team, squares);
        return stats_of<CENTRE>(constants_of(norm), 0, squares);
    }
    float moments[] = {sum, squares};
    team_sum(team, moments);
    return stats_of<CENTRE>(constants_of(norm), moments[0], moments[1]);
}

template <bool CENTRE> DEVICE_FN float normalised(float c, row_stats stats) {
    return CENTRE ? fmaf(c, stats.rstd, -stats.mean * stats.rstd) : rms_normalised(c, stats.rstd);
}

template <bool CENTRE>
DEVICE_FN float norm_result(float c, row_stats stats, float gain, float bias) {
    const float y = apply_gain(normalised<CENTRE>(c, stats), gain);
    return CENTRE ? y + bias : y;
}

template <tfan_dtype T, int N> DEVICE_FN void add_packet(float (&sums)[N], packet<T, N> stored) {
    float addend[N];
    unpack(addend, stored);
    UNROLL for (int i = 0; i < N; i++)
        sums[i] += addend[i];
}

/* s, in the residual's dtype. */
template <tfan_dtype T, tfan_dtype R, int N>
DEVICE_FN packet<R, N> with_residual(packet<T, N> x, packet<R, N> residual) {
    float sum[N];
    unpack(sum, residual);
    add_packet(sum, x);
    return rounded<R>(sum);
}

/* Streaming kernels always subtract the mean first. `cols` is 0 for a team without a row. */
template <tfan_dtype R> DEVICE_FN float streamed_mean(row_team *team, const void *row, int cols) {
    float sum = 0;
    for (int column = team->rank; column < cols; column += team->size)
        sum += load_element(row, R, column);
    return __fdividef(team_sum_one(team, sum), (float)cols);
}

DEVICE_FN float gain_at(const tfan_norm *norm, int column) {
    const tfan_vector *weight = &norm->weight;
    return gain_of(norm, weight->data ? load_element(weight->data, weight->dtype, column) : 0);
}

/* Calls ROWS(dtype, the sum's dtype, subtract_mean) for each kind of norm. */
// clang-format off
#define BOTH_NORMS(ROWS, T, R) ROWS(T, R, false) ROWS(T, R, true)
#define FOR_EACH_NORM_KIND(ROWS) \
    BOTH_NORMS(ROWS, TFAN_F32, TFAN_F32) \
    BOTH_NORMS(ROWS, TFAN_BF16, TFAN_BF16) BOTH_NORMS(ROWS, TFAN_BF16, TFAN_F32) \
    BOTH_NORMS(ROWS, TFAN_F16, TFAN_F16)   BOTH_NORMS(ROWS, TFAN_F16, TFAN_F32)
// clang-format on
