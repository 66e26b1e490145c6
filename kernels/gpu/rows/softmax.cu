/* Scaled, masked softmax and its backward. */
#include <float.h>

#include "softmax.h"
#include "team.cuh"

/* Each wave lowers its logits by its own maximum, so that a team needs only one exchange. Starting
 * from a finite value keeps the weight of a hidden column at 0 even if all are hidden. */
static constexpr float NO_TOP = -FLT_MAX;

DEVICE_FN float wave_top(const row_team *team, float top) {
    float values[] = {top};
    reduce_lanes<MAX>(values, team->size);
    return values[0];
}

DEVICE_FN float weight_of(float logit, float top) { return fast_exp2((logit - top) * LOG2_E); }

/* What this wave's weights are multiplied by, given its top and this thread's sum of them. */
DEVICE_FN float normaliser_of(row_team *team, float top, float sum) {
    float wave_sum[] = {sum};
    reduce_lanes<SUM>(wave_sum, team->size);
    float row[] = {top, wave_sum[0]};
    reduce_waves<EXP_SUM>(team, row);
    return row[1] == 0 ? 0 : __fdividef(weight_of(top, row[0]), row[1]);
}

DEVICE_FN const uint8_t *mask_row(const tfan_softmax_fwd_params *p, row_index row) {
    return (const uint8_t *)p->mask.data + row_offset(&p->mask, row);
}

template <int N> struct mask_packet {
    alignas(N) uint32_t words[N / 4];
};

template <tfan_dtype T, int ITEMS, int N>
DEVICE_FN void load_logits(float (&logits)[ITEMS][N], const tfan_softmax_fwd_params *p,
                           const row_team *team, row_index row, int visible) {
    const void *x_row = element_at(p->x.data, T, row_offset(&p->x, row));
    packet<T, N> x[ITEMS];
    mask_packet<N> mask[ITEMS] = {};
    UNROLL for (int item = 0; item < ITEMS; item++) {
        const int column = packet_column<N>(team, item);
        x[item] = load_packet<T, N>(x_row, column, column < visible);
        if (p->mask.data && column < visible)
            mask[item] = *(const mask_packet<N> *)(mask_row(p, row) + column);
    }
    UNROLL for (int item = 0; item < ITEMS; item++) {
        const int column = packet_column<N>(team, item);
        unpack(logits[item], x[item]);
        UNROLL for (int i = 0; i < N; i++)
            logits[item][i] = __fmul_rn(logits[item][i], p->scale);
        if (p->bias.data) {
            float bias[N];
            load_values(bias, row_start(&p->bias, row), p->bias.dtype, column, column < visible);
            UNROLL for (int i = 0; i < N; i++)
                logits[item][i] = add_bias(logits[item][i], bias[i], p->bias.dtype);
        }
        if (p->mask.data) {
            UNROLL for (int i = 0; i < N; i++) {
                if ((mask[item].words[i / 4] & 0xFFu << i % 4 * 8) == 0)
                    logits[item][i] = -INFINITY;
            }
        }
        if (column + N > visible) {
            UNROLL for (int i = 0; i < N; i++) {
                if (column + i >= visible) logits[item][i] = -INFINITY;
            }
        }
    }
}

template <tfan_dtype T, int ELEMENTS>
static __global__ void __launch_bounds__(ROW_MAX_THREADS, FWD_BLOCKS(T, ELEMENTS))
    softmax_fwd_resident(KERNEL_ARGS(softmax_fwd_args) a) {
    constexpr int N = PACKET<T>, ITEMS = ELEMENTS / N;
    const tfan_softmax_fwd_params *p = &a.p;
    row_team team = join_team(&a.plan, (int)blockIdx.x);
    const team_row row = row_numbered(&p->shape, team.number);
    const int visible = min(row.cols, softmax_visible_columns(p, team.number));
    wait_for_earlier_kernels();
    let_later_kernels_start();
    prefetch_ahead<T, ELEMENTS>(&p->x, &p->shape, &team, &a.plan);

    float values[ITEMS][N], top = NO_TOP, sum = 0;
    load_logits<T>(values, p, &team, row.index, visible);
    UNROLL for (int i = 0; i < ELEMENTS; i++)
        top = fmaxf(top, values[i / N][i % N]);
    top = wave_top(&team, top);
    UNROLL for (int i = 0; i < ELEMENTS; i++) {
        values[i / N][i % N] = weight_of(values[i / N][i % N], top);
        sum += values[i / N][i % N];
    }
    const float normaliser = normaliser_of(&team, top, sum);
    UNROLL for (int i = 0; i < ELEMENTS; i++)
        values[i / N][i % N] *= normaliser;
    store_row<T>(&p->y, &team, row, values);
}

template <tfan_dtype T>
DEVICE_FN float logit_at(const tfan_softmax_fwd_params *p, row_index row, int column) {
    if (p->mask.data && !mask_row(p, row)[column]) return -INFINITY;
    const float logit = __fmul_rn(load_element(row_start(&p->x, row), T, column), p->scale);
    if (!p->bias.data) return logit;
    return add_bias(logit, load_element(row_start(&p->bias, row), p->bias.dtype, column),
                    p->bias.dtype);
}

template <tfan_dtype T>
static __global__ void __launch_bounds__(ROW_MAX_THREADS)
    softmax_fwd_streaming(KERNEL_ARGS(softmax_fwd_args) a) {
    const tfan_softmax_fwd_params *p = &a.p;
    row_team team = join_team(&a.plan, (int)blockIdx.x);
    const team_row row = row_numbered(&p->shape, team.number);
    const int visible = min(row.cols, softmax_visible_columns(p, team.number));
    wait_for_earlier_kernels();

    float top = NO_TOP, sum = 0;
    for (int column = team.rank; column < visible; column += team.size)
        top = fmaxf(top, logit_at<T>(p, row.index, column));
    top = wave_top(&team, top);
    for (int column = team.rank; column < visible; column += team.size)
        sum += weight_of(logit_at<T>(p, row.index, column), top);
    const float normaliser = normaliser_of(&team, top, sum);
    for (int column = team.rank; column < row.cols; column += team.size) {
        const float logit = column < visible ? logit_at<T>(p, row.index, column) : -INFINITY;
        store_element(row_start(&p->y, row.index), T, column, weight_of(logit, top) * normaliser);
    }
}

template <tfan_dtype T, int ELEMENTS>
static __global__ void __launch_bounds__(ROW_MAX_THREADS, T == TFAN_F32 ? 1 : 2)
    softmax_bwd_resident(KERNEL_ARGS(softmax_bwd_args) a) {
    constexpr int N = PACKET<T>, ITEMS = ELEMENTS / N;
    const tfan_softmax_bwd_params *p = &a.p;
    row_team team = join_team(&a.plan, (int)blockIdx.x);
    const team_row row = row_numbered(&p->shape, team.number);
    wait_for_earlier_kernels();
    let_later_kernels_start();

    packet<T, N> y_packets[ITEMS], dy_packets[ITEMS];
    load_row(y_packets, &p->y, &team, row);
    load_row(dy_packets, &p->dy, &team, row);
    float sum = 0, y[N], dy[N];
    UNROLL for (int item = 0; item < ITEMS; item++) {
        unpack(y, y_packets[item]);
        unpack(dy, dy_packets[item]);
        UNROLL for (int i = 0; i < N; i++)
            sum += y[i] * dy[i];
    }
    sum = team_sum_one(&team, sum);

    UNROLL for (int item = 0; item < ITEMS; item++) {
        const int column = packet_column<N>(&team, item);
        unpack(y, opaque(y_packets[item]));
        unpack(dy, opaque(dy_packets[item]));
        UNROLL for (int i = 0; i < N; i++)
            y[i] *= dy[i] - sum;
        if (p->dlogits.data)
            store_values(row_start(&p->dlogits, row.index), p->dlogits.dtype, column,
                         column < row.cols, y);
        UNROLL for (int i = 0; i < N; i++)
            y[i] *= p->scale;
        store_packet(element_at(p->dx.data, T, row_offset(&p->dx, row.index)), column,
                     p->dx.data && column < row.cols, rounded<T>(y));
    }
}

template <tfan_dtype T>
static __global__ void __launch_bounds__(ROW_MAX_THREADS)
    softmax_bwd_streaming(KERNEL_ARGS(softmax_bwd_args) a) {
    const tfan_softmax_bwd_params *p = &a.p;
    row_team team = join_team(&a.plan, (int)blockIdx.x);
    const team_row row = row_numbered(&p->shape, team.number);
    const void *y = row_start(&p->y, row.index), *dy = row_start(&p->dy, row.index);
    wait_for_earlier_kernels();

    float sum = 0;
    for (int column = team.rank; column < row.cols; column += team.size)
        sum += load_element(y, T, column) * load_element(dy, T, column);
    sum = team_sum_one(&team, sum);
    for (int column = team.rank; column < row.cols; column += team.size) {
        const float dlogit = load_element(y, T, column) * (load_element(dy, T, column) - sum);
        if (p->dlogits.data)
            store_element(row_start(&p->dlogits, row.index), p->dlogits.dtype, column, dlogit);
        if (p->dx.data) store_element(row_start(&p->dx, row.index), T, column, dlogit * p->scale);
    }
}

// clang-format off
#define RESIDENT(pass, T, ELEMENTS) \
    {{T, T}, ELEMENTS, ROW_MAX_THREADS, (const void *)pass##_resident<T, ELEMENTS>},
#define VARIANTS(pass, T) \
    {{T, T}, 0, ROW_MAX_THREADS, (const void *)pass##_streaming<T>}, \
    RESIDENT(pass, T, 8) RESIDENT(pass, T, 16) RESIDENT(pass, T, 24) RESIDENT(pass, T, 32)
#define TABLE(pass) {VARIANTS(pass, TFAN_F32) VARIANTS(pass, TFAN_BF16) VARIANTS(pass, TFAN_F16) {}}
// clang-format on

const row_variant softmax_fwd_variants[] = TABLE(softmax_fwd);
const row_variant softmax_bwd_variants[] = TABLE(softmax_bwd);
