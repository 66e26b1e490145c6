/* The row statistics of RMSNorm and LayerNorm, and what else their kernels share.
 *
 * LayerNorm subtracts a first estimate of the mean and then takes both moments of what is left, c.
 * Rows far from zero thus keep their small differences. For RMSNorm c is the row itself. */
#pragma once

#include "team.cuh"

typedef struct {
    float remainder; /* mean(c) for LayerNorm, else 0 */
    float rstd;
} row_stats;

DEVICE_FN row_stats stats_of(const tfan_norm *norm, float sum, float sum_of_squares) {
    const float share = __fdividef(1, (float)(int)norm->shape.cols), remainder = sum * share;
    const float variance = sum_of_squares * share - remainder * remainder;
    return {remainder, rsqrtf((variance < 0 ? 0 : variance) + norm->eps)};
}

template <bool CENTRE> DEVICE_FN float normalised(float c, row_stats stats) {
    return (CENTRE ? c - stats.remainder : c) * stats.rstd;
}

/* Subtracts the mean from a resident row. Packets past `cols` stay 0. */
template <int ITEMS, int N>
DEVICE_FN void centre_resident(row_team *team, float (&row)[ITEMS][N], int cols) {
    float sum = 0;
    UNROLL for (int item = 0; item < ITEMS; item++) {
        UNROLL for (int i = 0; i < N; i++)
            sum += row[item][i];
    }
    const float mean = __fdividef(team_reduce_one<SUM>(team, sum), (float)cols);
    UNROLL for (int item = 0; item < ITEMS; item++) {
        const float shift = packet_column<N>(team, item) < cols ? mean : 0;
        UNROLL for (int i = 0; i < N; i++)
            row[item][i] -= shift;
    }
}

/* `cols` is 0 for a team without a row. */
template <tfan_dtype R> DEVICE_FN float streamed_mean(row_team *team, const void *row, int cols) {
    float sum = 0;
    for (int column = team->rank; column < cols; column += team->size)
        sum += load_element(row, R, column);
    return __fdividef(team_reduce_one<SUM>(team, sum), (float)cols);
}

DEVICE_FN float gain_of(const tfan_norm *norm, float weight) {
    return weight + (norm->zero_centered ? 1.0f : -0.0f);
}

DEVICE_FN float gain_at(const tfan_norm *norm, int column) {
    return gain_of(norm, load_element(norm->weight.data, norm->weight.dtype, column));
}

/* Which of a launch's two jobs this block belongs to, and its team there. */
DEVICE_FN int job_of_block(const row_plan plan[2]) { return (int)blockIdx.x >= plan[0].blocks; }

DEVICE_FN row_team join_job(const row_plan plan[2], int job) {
    return join_team(&plan[job], (int)blockIdx.x - job * plan[0].blocks);
}

/* Calls ROWS(dtype, the sum's dtype, subtract_mean) for each kind of norm. */
// clang-format off
#define FOR_EACH_NORM_KIND(ROWS) \
    ROWS(TFAN_F32, TFAN_F32, false)   ROWS(TFAN_F32, TFAN_F32, true) \
    ROWS(TFAN_BF16, TFAN_BF16, false) ROWS(TFAN_BF16, TFAN_BF16, true) ROWS(TFAN_BF16, TFAN_F32, false) \
    ROWS(TFAN_F16, TFAN_F16, false)   ROWS(TFAN_F16, TFAN_F16, true)   ROWS(TFAN_F16, TFAN_F32, false)
// clang-format on
