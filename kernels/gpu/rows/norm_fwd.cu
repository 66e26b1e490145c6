/* RMSNorm and LayerNorm forward, with the optional residual add.
 * T is the dtype of x and y, R that of the residual and the sum, and W that of the weight and bias.
 */
#include "norm.cuh"

/* Of a thread's 64 registers, those left for the row and its weights. */
enum { ROOM_WORDS = 32 };

template <bool CENTRE>
DEVICE_FN row_stats reduce_stats(row_team *team, const tfan_norm *norm, float sum, float squares) {
    if (!CENTRE) return stats_of(norm, 0, team_sum_one(team, squares));
    float moments[] = {sum, squares};
    team_sum(team, moments);
    return stats_of(norm, moments[0], moments[1]);
}

/* Loads s, and writes the sum if there is a residual. All loads start before the first store. */
template <tfan_dtype T, tfan_dtype R, bool CENTRE, int ITEMS, int N>
DEVICE_FN void load_and_add(packet<R, N> (&s)[ITEMS], const tfan_norm_fwd_params *p,
                            const row_team *team, team_row row) {
    if (CENTRE || (R == T && !p->residual.data)) {
        load_row(s, &p->x, team, row);
        return;
    }
    packet<T, N> x[ITEMS];
    load_row(x, &p->x, team, row);
    load_row(s, &p->residual, team, row);
    void *sum_row = element_at(p->sum.data, R, row_offset(&p->sum, row.index));
    UNROLL for (int item = 0; item < ITEMS; item++) {
        const int column = packet_column<N>(team, item);
        float sum[N], addend[N];
        unpack(sum, s[item]);
        unpack(addend, x[item]);
        UNROLL for (int i = 0; i < N; i++)
            sum[i] += addend[i];
        s[item] = rounded<R>(sum);
        store_packet(sum_row, column, column < row.cols, s[item]);
    }
}

template <tfan_dtype W, int N> struct affine_packets {
    packet<W, N> weight, bias;
};

template <bool CENTRE, tfan_dtype W, int N>
DEVICE_FN void load_affine(affine_packets<W, N> *affine, const tfan_norm_fwd_params *p, int column,
                           int cols) {
    affine->weight = load_packet<W, N>(p->norm.weight.data, column, column < cols);
    affine->bias = load_packet<W, N>(p->bias.data, column, CENTRE && p->bias.data && column < cols);
}

/* Of c = s - shift. */
template <bool CENTRE, tfan_dtype R, int ITEMS, int N>
DEVICE_FN row_stats resident_stats(row_team *team, const tfan_norm *norm,
                                   const packet<R, N> (&s)[ITEMS], int cols, float shift) {
    float sum = 0, squares = 0;
    UNROLL for (int item = 0; item < ITEMS; item++) {
        const float packet_shift = packet_column<N>(team, item) < cols ? shift : 0;
        float values[N];
        unpack(values, opaque(s[item]));
        UNROLL for (int i = 0; i < N; i++) {
            const float c = values[i] - packet_shift;
            sum += c;
            squares += c * c;
        }
    }
    return reduce_stats<CENTRE>(team, norm, sum, squares);
}

template <tfan_dtype T, tfan_dtype R, bool CENTRE, tfan_dtype W, int ELEMENTS>
static __global__ void __launch_bounds__(ROW_MAX_THREADS, FWD_BLOCKS(R, ELEMENTS))
    norm_fwd_resident(KERNEL_ARGS(norm_fwd_args) a) {
    constexpr int N = PACKET<T>, ITEMS = ELEMENTS / N;
    /* The row stays packed, so that as many weights as fit can load before the reduction. Those of
     * wide rows come from L2, and would otherwise wait for it one after another. */
    constexpr int AFFINE_WORDS = (CENTRE ? 2 : 1) * packet<W, N>::WORDS;
    constexpr int ROOM = (ROOM_WORDS - ITEMS * packet<R, N>::WORDS) / AFFINE_WORDS;
    constexpr int EARLY = ROOM < 1 ? 1 : ROOM < ITEMS ? ROOM : ITEMS;
    const int job = job_of_block(a.plan);
    const tfan_norm_fwd_params *p = &a.p[job];
    row_team team = join_job(a.plan, job);
    const team_row row = row_numbered(&p->norm.shape, team.number);
    wait_for_earlier_kernels();
    let_later_kernels_start();
    prefetch_ahead<T, ELEMENTS>(&p->x, &p->norm.shape, &team, &a.plan[job]);

    packet<R, N> s[ITEMS];
    affine_packets<W, N> affine[ITEMS];
    if (ITEMS > 2) load_and_add<T, R, CENTRE>(s, p, &team, row);
    UNROLL for (int item = 0; item < EARLY; item++)
        load_affine<CENTRE>(&affine[item], p, packet_column<N>(&team, item), row.cols);
    if (ITEMS <= 2) load_and_add<T, R, CENTRE>(s, p, &team, row);

    row_stats stats = resident_stats<CENTRE>(&team, &p->norm, s, row.cols, 0);
    const float shift = CENTRE && stats.off_centre ? stats.mean : 0;
    if (CENTRE && any_neighbour(&team, stats.off_centre))
        stats = resident_stats<CENTRE>(&team, &p->norm, s, row.cols, shift);

    void *y_row = element_at(p->y.data, T, row_offset(&p->y, row.index));
    UNROLL for (int item = 0; item < ITEMS; item++) {
        float y[N], weight[N], bias[N];
        unpack(y, opaque(s[item]));
        unpack(weight, affine[item].weight);
        unpack(bias, affine[item].bias);
        UNROLL for (int i = 0; i < N; i++) {
            const float h = normalised<CENTRE>(y[i] - shift, stats),
                        gain = gain_of(&p->norm, weight[i]);
            y[i] = CENTRE ? h * gain + bias[i] : h * gain;
        }
        const int column = packet_column<N>(&team, item);
        store_packet(y_row, column, column < row.cols, rounded<T>(y));
        if (item + EARLY < ITEMS)
            load_affine<CENTRE>(&affine[item + EARLY], p, packet_column<N>(&team, item + EARLY),
                                row.cols);
    }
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
    {{T, R, CENTRE, W}, ELEMENTS, ROW_MAX_THREADS, \
     (const void *)norm_fwd_resident<T, R, CENTRE, W, ELEMENTS>},
#define SIZES(...) \
    RESIDENT(__VA_ARGS__, 8) RESIDENT(__VA_ARGS__, 16) RESIDENT(__VA_ARGS__, 24) RESIDENT(__VA_ARGS__, 32)
#define VARIANTS(T, R, CENTRE) \
    {{T, R, CENTRE}, 0, ROW_MAX_THREADS, (const void *)norm_fwd_streaming<T, R, CENTRE>}, \
    SIZES(T, R, CENTRE, TFAN_F32) SIZES(T, R, CENTRE, (T) == TFAN_F16 ? TFAN_F16 : TFAN_BF16)
// clang-format on

const row_variant norm_fwd_variants[] = {FOR_EACH_NORM_KIND(VARIANTS){}};
