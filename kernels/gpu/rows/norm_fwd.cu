/* RMSNorm and LayerNorm forward, with the optional residual add.
 * T is the dtype of x and y, R that of the residual and the sum, and W that of the weight and bias.
 */
#include "norm.cuh"

template <bool CENTRE>
DEVICE_FN row_stats reduce_stats(row_team *team, const tfan_norm *norm, float sum, float squares) {
    if (!CENTRE) return stats_of(norm, 0, team_sum_one(team, squares));
    float moments[] = {sum, squares};
    team_sum(team, moments);
    return stats_of(norm, moments[0], moments[1]);
}

/* Loads s, and writes the sum if there is a residual. All loads start before the first store. */
template <tfan_dtype T, tfan_dtype R, bool CENTRE, int ITEMS, int N>
DEVICE_FN void load_and_add(float (&s)[ITEMS][N], const tfan_norm_fwd_params *p,
                            const row_team *team, team_row row) {
    packet<T, N> x[ITEMS];
    load_row(x, &p->x, team, row);
    if (CENTRE || (R == T && !p->residual.data)) {
        UNROLL for (int item = 0; item < ITEMS; item++)
            unpack(s[item], x[item]);
        return;
    }

    packet<R, N> residual[ITEMS];
    load_row(residual, &p->residual, team, row);
    void *sum_row = element_at(p->sum.data, R, row_offset(&p->sum, row.index));
    UNROLL for (int item = 0; item < ITEMS; item++) {
        const int column = packet_column<N>(team, item);
        float addend[N];
        unpack(s[item], x[item]);
        unpack(addend, residual[item]);
        UNROLL for (int i = 0; i < N; i++)
            s[item][i] += addend[i];
        const packet<R, N> sum = rounded<R>(s[item]);
        store_packet(sum_row, column, column < row.cols, sum);
        unpack(s[item], sum);
    }
}

template <tfan_dtype W, int N> struct affine_packets {
    packet<W, N> weight, bias;
};

template <tfan_dtype W, int N, bool CENTRE>
DEVICE_FN affine_packets<W, N> load_affine(const tfan_norm_fwd_params *p, int column, int cols) {
    return {load_packet<W, N>(p->norm.weight.data, column, column < cols),
            load_packet<W, N>(p->bias.data, column, CENTRE && p->bias.data && column < cols)};
}

template <bool CENTRE, int ITEMS, int N>
DEVICE_FN row_stats resident_stats(row_team *team, const tfan_norm *norm,
                                   const float (&c)[ITEMS][N]) {
    float sum = 0, squares = 0;
    UNROLL for (int i = 0; i < ITEMS * N; i++) {
        sum += c[i / N][i % N];
        squares += c[i / N][i % N] * c[i / N][i % N];
    }
    return reduce_stats<CENTRE>(team, norm, sum, squares);
}

template <tfan_dtype T, tfan_dtype R, bool CENTRE, tfan_dtype W, int ELEMENTS>
DEVICE_FN void normalise_row(const tfan_norm_fwd_params *p, row_team *team, int64_t number,
                             int rows_ahead) {
    constexpr int N = PACKET<T>, ITEMS = ELEMENTS / N;
    /* With few rows nothing else hides the weights' latency, so they load together with the row. */
    constexpr bool EARLY_WEIGHTS =
        ITEMS <= 2 && ITEMS * (CENTRE ? 2 : 1) * packet<W, N>::WORDS <= 16;
    const team_row row = row_numbered(&p->norm.shape, number);
    affine_packets<W, N> affine[ITEMS];
    UNROLL for (int item = 0; item < (EARLY_WEIGHTS ? ITEMS : 0); item++)
        affine[item] = load_affine<W, N, CENTRE>(p, packet_column<N>(team, item), row.cols);

    float c[ITEMS][N];
    load_and_add<T, R, CENTRE>(c, p, team, row);
    row_stats stats;
    NO_UNROLL for (bool first = true;; first = false) {
        stats = resident_stats<CENTRE>(team, &p->norm, c);
        if (!CENTRE || !first || !recentre(team, c, row.cols, stats)) break;
    }
    if (ELEMENTS >= 32 && rows_ahead > 0)
        prefetch_row<T, ITEMS, N>(&p->x, team, row_numbered(&p->norm.shape, number + rows_ahead));

    void *y_row = element_at(p->y.data, T, row_offset(&p->y, row.index));
    UNROLL for (int item = 0; item < ITEMS; item++) {
        const int column = packet_column<N>(team, item);
        if (!EARLY_WEIGHTS) affine[item] = load_affine<W, N, CENTRE>(p, column, row.cols);
        float weight[N], bias[N], y[N];
        unpack(weight, affine[item].weight);
        unpack(bias, affine[item].bias);
        UNROLL for (int i = 0; i < N; i++) {
            const float h = normalised<CENTRE>(c[item][i], stats);
            y[i] = CENTRE ? h * gain_of(&p->norm, weight[i]) + bias[i]
                          : h * gain_of(&p->norm, weight[i]);
        }
        store_packet(y_row, column, column < row.cols, rounded<T>(y));
    }
}

/* The wide kernel is persistent, so that a block keeps finding its columns' weights in L1. */
template <tfan_dtype T, tfan_dtype R, bool CENTRE, tfan_dtype W, int ELEMENTS>
static __global__ void __launch_bounds__(FWD_THREADS(ELEMENTS), FWD_BLOCKS(R, ELEMENTS))
    norm_fwd_resident(KERNEL_ARGS(norm_fwd_args) a) {
    const int job = job_of_block(a.plan);
    row_team team = join_job(a.plan, job);
    wait_for_earlier_kernels();
    let_later_kernels_start();
    int64_t number = team.number;
    do {
        normalise_row<T, R, CENTRE, W, ELEMENTS>(&a.p[job], &team, number, a.plan[job].rows_ahead);
        number += team.teams;
    } while (ELEMENTS == WIDE_ELEMENTS && block_has_rows(&team, &a.p[job].norm.shape, number));
}

template <tfan_dtype T, tfan_dtype R, bool CENTRE>
static __global__ void __launch_bounds__(ROW_MAX_THREADS) norm_fwd_streaming(
    KERNEL_ARGS(norm_fwd_args) a) {
    const int job = job_of_block(a.plan);
    const tfan_norm_fwd_params *p = &a.p[job];
    row_team team = join_job(a.plan, job);
    const team_row row = row_numbered(&p->norm.shape, team.number);
    const int cols = row.cols;
    wait_for_earlier_kernels();

    /* A thread reads back only the columns of the sum that it wrote. */
    const void *x = row_start(&p->x, row.index), *s = x;
    if (p->residual.data) {
        const void *residual = row_start(&p->residual, row.index);
        void *sum = row_start(&p->sum, row.index);
        for (int column = team.rank; column < cols; column += team.size)
            store_element(sum, R, column,
                          load_element(x, T, column) + load_element(residual, R, column));
        s = sum;
    }
    const float mean = CENTRE ? streamed_mean<R>(&team, s, cols) : 0;
    float sum = 0, squares = 0;
    for (int column = team.rank; column < cols; column += team.size) {
        const float c = load_element(s, R, column) - mean;
        sum += c;
        squares += c * c;
    }
    const row_stats stats = reduce_stats<CENTRE>(&team, &p->norm, sum, squares);

    void *y = row_start(&p->y, row.index);
    for (int column = team.rank; column < cols; column += team.size) {
        float value = normalised<CENTRE>(load_element(s, R, column) - mean, stats) *
                      gain_at(&p->norm, column);
        if (CENTRE && p->bias.data) value += load_element(p->bias.data, p->bias.dtype, column);
        store_element(y, T, column, value);
    }
}

// clang-format off
#define RESIDENT(T, R, CENTRE, W, ELEMENTS) \
    {{T, R, CENTRE, W}, ELEMENTS, FWD_THREADS(ELEMENTS), (ELEMENTS) == WIDE_ELEMENTS, \
     (const void *)norm_fwd_resident<T, R, CENTRE, W, ELEMENTS>},
#define SIZES(...) \
    RESIDENT(__VA_ARGS__, 8) RESIDENT(__VA_ARGS__, 16) RESIDENT(__VA_ARGS__, 24) \
    RESIDENT(__VA_ARGS__, 32) RESIDENT(__VA_ARGS__, WIDE_ELEMENTS)
#define VARIANTS(T, R, CENTRE) \
    {{T, R, CENTRE}, 0, ROW_MAX_THREADS, false, (const void *)norm_fwd_streaming<T, R, CENTRE>}, \
    SIZES(T, R, CENTRE, TFAN_F32) SIZES(T, R, CENTRE, (T) == TFAN_F16 ? TFAN_F16 : TFAN_BF16)
// clang-format on

const row_variant norm_fwd_variants[] = {FOR_EACH_NORM_KIND(VARIANTS){}};
