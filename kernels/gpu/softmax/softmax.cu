/* Scaled, masked softmax and its backward. */
#include <float.h>

#include "gpu/ptx/math.cuh"
#include "gpu/rows/resident.cuh"
#include "kernels.h"

/* Each warp lowers its logits by its own maximum, so that a team needs only one exchange. Starting
 * from a finite value keeps the weight of a hidden column at 0 even if all are hidden. */
static constexpr float LOWEST = -FLT_MAX;

DEVICE_FN float weight_of(float logit, float maximum) {
    return fast_exp2((logit - maximum) * LOG2_E);
}

typedef struct {
    float maximum, sum; /* of the logits, and of their weights under that maximum */
} softmax_stats;

/* From each warp's to the whole row's. */
DEVICE_FN softmax_stats merge_warps(row_team *team, softmax_stats own) {
    const float4 *slot =
        first_slot_of_lane(team, exchange(team, make_float4(own.maximum, own.sum, 0, 0)));
    softmax_stats lane = {slot->x, slot->y};
    NO_UNROLL for (uint32_t warp = LANES; warp < warps_of(team); warp += LANES) {
        const float4 next = slot[warp];
        const float both = fmaxf(lane.maximum, next.x);
        lane = {both, lane.sum * weight_of(lane.maximum, both) + next.y * weight_of(next.x, both)};
    }
    const float maximum = lane_reduction<MAX>(lane.maximum, (int)warps_of(team));
    const float sum = __fmul_rn(lane.sum, weight_of(lane.maximum, maximum));
    return {maximum, lane_reduction<SUM>(sum, (int)warps_of(team))};
}

/* What this warp's weights are multiplied by, given its maximum and this thread's sum of them. */
DEVICE_FN float normaliser_of(row_team *team, float maximum, float sum) {
    softmax_stats row = {maximum, lane_reduction<SUM>(sum, team->size)};
    if (team->size > LANES) row = merge_warps(team, row);
    return row.sum == 0 ? 0 : weight_of(maximum, row.maximum) * fast_reciprocal(row.sum);
}

DEVICE_FN const uint8_t *mask_row(const tfan_softmax_fwd_params *p, row_index row) {
    return (const uint8_t *)p->mask.data + row_offset(&p->mask, row);
}

template <int N> struct mask_packet {
    alignas(N) uint32_t words[N / 4];
};

template <tfan_dtype B, int ITEMS, int N>
DEVICE_FN void add_bias_as(float (&logits)[ITEMS][N], const tfan_rows *rows, row_share visible) {
    const void *start = share_start<B>(rows, visible);
    UNROLL for (int item = 0; item < ITEMS; item++) {
        float bias[N];
        unpack(bias, load_item<B, N>(start, visible, item));
        UNROLL for (int i = 0; i < N; i++)
            logits[item][i] = add_bias(logits[item][i], bias[i], B);
    }
}

template <int ITEMS, int N>
DEVICE_FN void load_mask(mask_packet<N> (&mask)[ITEMS], const tfan_rows *rows, row_share visible) {
    UNROLL for (int item = 0; item < ITEMS; item++)
        mask[item] = {};
    if (!rows->data) return;
    const uint8_t *start = (const uint8_t *)rows->data + share_offset(rows, visible);
    UNROLL for (int item = 0; item < ITEMS; item++) {
        if (has_packet(visible, item))
            mask[item] = *(const mask_packet<N> *)(start + item * visible.step);
    }
}

/* `mask` is loaded already unless there is a bias, beside which registers have no room for it. */
template <tfan_dtype T, int ITEMS, int N>
DEVICE_FN void make_logits(float (&logits)[ITEMS][N], const tfan_softmax_fwd_params *p,
                           const packet<T, N> (&x)[ITEMS], mask_packet<N> (&mask)[ITEMS],
                           row_share visible) {
    UNROLL for (int item = 0; item < ITEMS; item++) {
        unpack(logits[item], x[item]);
        UNROLL for (int i = 0; i < N; i++)
            logits[item][i] = __fmul_rn(logits[item][i], p->scale);
    }
    if (p->bias.data) {
        if (p->bias.dtype == TFAN_BF16) add_bias_as<TFAN_BF16>(logits, &p->bias, visible);
        if (p->bias.dtype == TFAN_F16) add_bias_as<TFAN_F16>(logits, &p->bias, visible);
        if (p->bias.dtype == TFAN_F32) add_bias_as<TFAN_F32>(logits, &p->bias, visible);
        load_mask(mask, &p->mask, visible);
    }
    if (p->mask.data) {
        UNROLL for (int i = 0; i < ITEMS * N; i++) {
            if ((mask[i / N].words[i % N / 4] & 0xFFu << i % 4 * 8) == 0)
                logits[i / N][i % N] = -INFINITY;
        }
    }
    UNROLL for (int item = 0; item < ITEMS; item++) {
        const int left = visible.left - item * (int)visible.step;
        if (left >= N) continue;
        UNROLL for (int i = 0; i < N; i++) {
            if (i >= left) logits[item][i] = -INFINITY;
        }
    }
}

template <tfan_dtype T, int ELEMENTS>
static __global__ void __launch_bounds__(ROW_MAX_THREADS, RESIDENT_BLOCKS(T, ELEMENTS))
    softmax_fwd_resident(KERNEL_ARGS(softmax_fwd_args) a) {
    constexpr int N = PACKET<T>, ITEMS = ELEMENTS / N;
    const tfan_softmax_fwd_params *p = &a.p;
    row_team team = join_team(&a.plan, blockIdx.x);
    const uint32_t number = (uint32_t)team.number;
    const row_share share = share_of_row<N>(&team, &p->shape, number);
    row_share visible = share;
    visible.left = min(share.left, softmax_visible_columns(p, number) - (int)share.column);
    const void *x_start = share_start<T>(&p->x, share);
    void *y_start = share_start<T>(&p->y, share);
    wait_with_addresses(x_start, y_start);
    pdl_launch_dependents();

    packet<T, N> x[ITEMS];
    mask_packet<N> mask[ITEMS] = {};
    load_share(x, x_start, visible);
    if (!p->bias.data) load_mask(mask, &p->mask, visible);
    prefetch_ahead<T, ELEMENTS>(&p->x, &p->shape, &team, &a.plan, number);

    float values[ITEMS][N], maximum = LOWEST, sum = 0;
    make_logits(values, p, x, mask, visible);
    UNROLL for (int i = 0; i < ELEMENTS; i++)
        maximum = fmaxf(maximum, values[i / N][i % N]);
    maximum = lane_reduction<MAX>(maximum, team.size);
    UNROLL for (int i = 0; i < ELEMENTS; i++) {
        values[i / N][i % N] = weight_of(values[i / N][i % N], maximum);
        sum += values[i / N][i % N];
    }
    const float normaliser = normaliser_of(&team, maximum, sum);
    UNROLL for (int i = 0; i < ELEMENTS; i++)
        values[i / N][i % N] *= normaliser;
    store_share<T>(y_start, share, values);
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
    row_team team = join_team(&a.plan, blockIdx.x);
    const team_row row = row_numbered(&p->shape, team.number);
    const int visible = min(row.cols, softmax_visible_columns(p, team.number));
    pdl_wait();

    float maximum = LOWEST, sum = 0;
    for (int column = team.rank; column < visible; column += team.size)
        maximum = fmaxf(maximum, logit_at<T>(p, row.index, column));
    maximum = lane_reduction<MAX>(maximum, team.size);
    for (int column = team.rank; column < visible; column += team.size)
        sum += weight_of(logit_at<T>(p, row.index, column), maximum);
    const float normaliser = normaliser_of(&team, maximum, sum);
    for (int column = team.rank; column < row.cols; column += team.size) {
        const float logit = column < visible ? logit_at<T>(p, row.index, column) : -INFINITY;
        store_element(row_start(&p->y, row.index), T, column,
                      weight_of(logit, maximum) * normaliser);
    }
}

/* `sum` is that of y * dy over the row. */
template <bool DLOGITS, tfan_dtype T, int ITEMS, int N>
DEVICE_FN void store_gradients(const tfan_softmax_bwd_params *p, void *dx_start, row_share share,
                               const packet<T, N> (&y_packets)[ITEMS],
                               const packet<T, N> (&dy_packets)[ITEMS], float sum) {
    void *dlogits_start =
        element_at(p->dlogits.data, p->dlogits.dtype, share_offset(&p->dlogits, share));
    UNROLL for (int item = 0; item < ITEMS; item++) {
        float y[N], dy[N];
        unpack_again(y, y_packets[item]);
        unpack_again(dy, dy_packets[item]);
        UNROLL for (int i = 0; i < N; i++)
            y[i] *= dy[i] - sum;
        if (DLOGITS)
            store_values(dlogits_start, p->dlogits.dtype, item * (int)share.step,
                         has_packet(share, item), y);
        UNROLL for (int i = 0; i < N; i++)
            y[i] *= p->scale;
        store_packet(packet_at(dx_start, T, share, item), 0, p->dx.data && has_packet(share, item),
                     rounded<T>(y));
    }
}

template <tfan_dtype T, int ELEMENTS>
static __global__ void __launch_bounds__(ROW_MAX_THREADS, T == TFAN_F32 ? 1 : 2)
    softmax_bwd_resident(KERNEL_ARGS(softmax_bwd_args) a) {
    constexpr int N = PACKET<T>, ITEMS = ELEMENTS / N;
    const tfan_softmax_bwd_params *p = &a.p;
    row_team team = join_team(&a.plan, blockIdx.x);
    const row_share share = share_of_row<N>(&team, &p->shape, (uint32_t)team.number);
    const void *y_start = share_start<T>(&p->y, share), *dy_start = share_start<T>(&p->dy, share);
    void *dx_start = share_start<T>(&p->dx, share);
    pdl_wait();
    pdl_launch_dependents();

    packet<T, N> y_packets[ITEMS], dy_packets[ITEMS];
    load_share(y_packets, y_start, share);
    load_share(dy_packets, dy_start, share);
    float sum = 0, y[N], dy[N];
    UNROLL for (int item = 0; item < ITEMS; item++) {
        unpack(y, y_packets[item]);
        unpack(dy, dy_packets[item]);
        UNROLL for (int i = 0; i < N; i++)
            sum += y[i] * dy[i];
    }
    sum = team_sum_one(&team, sum);

    if (p->dlogits.data) {
        store_gradients<true>(p, dx_start, share, y_packets, dy_packets, sum);
    } else {
        store_gradients<false>(p, dx_start, share, y_packets, dy_packets, sum);
    }
}

template <tfan_dtype T>
static __global__ void __launch_bounds__(ROW_MAX_THREADS)
    softmax_bwd_streaming(KERNEL_ARGS(softmax_bwd_args) a) {
    const tfan_softmax_bwd_params *p = &a.p;
    row_team team = join_team(&a.plan, blockIdx.x);
    const team_row row = row_numbered(&p->shape, team.number);
    const void *y = row_start(&p->y, row.index), *dy = row_start(&p->dy, row.index);
    pdl_wait();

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
    {T, ELEMENTS, ROW_MAX_THREADS, (const void *)pass##_resident<T, ELEMENTS>},
#define VARIANTS(pass, T) \
    {T, 0, ROW_MAX_THREADS, (const void *)pass##_streaming<T>}, \
    RESIDENT(pass, T, 8) RESIDENT(pass, T, 16) RESIDENT(pass, T, 24) RESIDENT(pass, T, 32)
#define TABLE(pass) {VARIANTS(pass, TFAN_F32) VARIANTS(pass, TFAN_BF16) VARIANTS(pass, TFAN_F16) {}}
// clang-format on

const row_variant softmax_fwd_variants[] = TABLE(softmax_fwd);
const row_variant softmax_bwd_variants[] = TABLE(softmax_bwd);
