/* RMSNorm and LayerNorm forward, with the optional residual add.
 * T is the dtype of x and y, R that of the residual and the sum, and W that of the weight and bias.
 */
#include "norm.cuh"

/* Of a thread's 64 registers, those left for the row and its weights. */
enum { ROOM_WORDS = 32 };

/* Loads s, and writes the sum if there is a residual. All loads start before the first store. */
template <tfan_dtype T, tfan_dtype R, int ITEMS, int N>
DEVICE_FN void load_and_add(packet<R, N> (&s)[ITEMS], const tfan_norm_fwd_params *p,
                            const void *x_start, const void *residual_start, row_share share) {
    if (R == T && !p->residual.data) {
        load_share(s, x_start, share);
        return;
    }
    packet<T, N> x[ITEMS];
    load_share(x, x_start, share);
    load_share(s, residual_start, share);
    void *sum_start = share_start<R>(&p->sum, share);
    UNROLL for (int item = 0; item < ITEMS; item++) {
        s[item] = with_residual(x[item], s[item]);
        store_item(sum_start, share, item, s[item]);
    }
}

template <tfan_dtype W, int N> struct affine_packets {
    packet<W, N> weight, bias;
};

/* The share_starts of the weight and the bias. */
typedef struct {
    const void *weight, *bias;
    bool has_weight, has_bias;
} affine_starts;

template <tfan_dtype W, int N>
DEVICE_FN void load_affine(affine_packets<W, N> *affine, affine_starts starts, row_share share,
                           int item) {
    affine->weight = load_packet<W, N>(packet_at(starts.weight, W, share, item), 0,
                                       starts.has_weight && has_packet(share, item));
    affine->bias = load_packet<W, N>(packet_at(starts.bias, W, share, item), 0,
                                     starts.has_bias && has_packet(share, item));
}

/* Of c = s - shift. */
template <bool CENTRE, tfan_dtype R, int ITEMS, int N>
DEVICE_FN row_stats resident_stats(row_team *team, const tfan_norm *norm,
                                   const packet<R, N> (&s)[ITEMS], row_share share, float shift) {
    float sum = 0, squares = 0;
    UNROLL for (int item = 0; item < ITEMS; item++) {
        const float packet_shift = has_packet(share, item) ? shift : 0;
        float values[N];
        unpack(values, opaque(s[item]));
        UNROLL for (int i = 0; i < N; i++) {
            const float c = values[i] - packet_shift;
            sum += c;
            squares = add_square(squares, c);
        }
    }
    return reduce_stats<CENTRE>(team, norm, sum, squares);
}

/* The first EARLY of `affine` are loaded. Most rows have no shift and a gain that is the weight
 * itself, and skip both additions. */
template <tfan_dtype T, bool CENTRE, int EARLY, bool ADJUSTS, tfan_dtype R, tfan_dtype W, int ITEMS,
          int N>
DEVICE_FN void store_result(void *y_start, row_share share, const tfan_norm *norm,
                            const packet<R, N> (&s)[ITEMS], affine_packets<W, N> (&affine)[ITEMS],
                            affine_starts starts, row_stats stats, float shift) {
    UNROLL for (int item = 0; item < ITEMS; item++) {
        float y[N], weight[N], bias[N];
        unpack_again(y, s[item]);
        unpack(weight, opaque(affine[item].weight));
        unpack(bias, opaque(affine[item].bias));
        UNROLL for (int i = 0; i < N; i++) {
            const float gain = ADJUSTS ? gain_of(norm, weight[i]) : weight[i];
            y[i] = norm_result<CENTRE>(y[i] - shift, stats, gain, bias[i]);
        }
        store_item(y_start, share, item, rounded<T>(y));
        if (item + EARLY < ITEMS) load_affine(&affine[item + EARLY], starts, share, item + EARLY);
    }
}

template <tfan_dtype T, tfan_dtype R, bool CENTRE, tfan_dtype W, int ELEMENTS>
static __global__ void __launch_bounds__(ROW_MAX_THREADS, RESIDENT_BLOCKS(R, ELEMENTS))
    norm_fwd_resident(KERNEL_ARGS(norm_fwd_args) a) {
    constexpr int N = PACKET<T>, ITEMS = ELEMENTS / N;
    /* The row stays packed, so that as many weights as fit can load before the reduction. Those of
     * wide rows come from L2, and would otherwise wait for it one after another. */
    constexpr int AFFINE_WORDS = (CENTRE ? 2 : 1) * packet<W, N>::WORDS;
    constexpr int ROOM = (ROOM_WORDS - ITEMS * packet<R, N>::WORDS) / AFFINE_WORDS;
    constexpr int EARLY = ROOM < 1 ? 1 : ROOM < ITEMS ? ROOM : ITEMS;
    pdl_launch_dependents_early<ELEMENTS>();
    const int job = job_of_block(a.plan);
    const tfan_norm_fwd_params *p = &a.p[job];
    row_team team = join_job(a.plan, job);
    const row_share share = share_of_row<N>(&team, &p->norm.shape, (uint32_t)team.number);
    const void *x_start = share_start<T>(&p->x, share);
    const void *residual_start = p->residual.data ? share_start<R>(&p->residual, share) : x_start;
    void *y_start = share_start<T>(&p->y, share);
    const void *weight_start = share_start<W>(&p->norm.weight, share);
    const affine_starts starts = {weight_start,
                                  CENTRE ? share_start<W>(&p->bias, share) : weight_start,
                                  p->norm.weight.data != NULL, CENTRE && p->bias.data};
    wait_with_addresses(x_start, residual_start, y_start, starts.weight);
    pdl_launch_dependents();

    packet<R, N> s[ITEMS];
    affine_packets<W, N> affine[ITEMS];
    if (ITEMS > 2) load_and_add<T, R>(s, p, x_start, residual_start, share);
    UNROLL for (int item = 0; item < EARLY; item++)
        load_affine(&affine[item], starts, share, item);
    if (ITEMS <= 2) load_and_add<T, R>(s, p, x_start, residual_start, share);
    prefetch_ahead<T, ELEMENTS>(&p->x, &p->norm.shape, &team, &a.plan[job], (uint32_t)team.number);

    row_stats stats = resident_stats<CENTRE>(&team, &p->norm, s, share, 0);
    const float shift = CENTRE && stats.off_centre ? stats.mean : 0;
    const bool shifts = CENTRE && any_neighbour(&team, stats.off_centre);
    if (shifts) stats = resident_stats<CENTRE>(&team, &p->norm, s, share, shift);

    if (shifts || gain_adds_one(&p->norm)) {
        store_result<T, CENTRE, EARLY, true>(y_start, share, &p->norm, s, affine, starts, stats,
                                             shift);
    } else {
        store_result<T, CENTRE, EARLY, false>(y_start, share, &p->norm, s, affine, starts, stats,
                                              0);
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
    pdl_wait();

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
        squares = add_square(squares, c);
    }
    const row_stats stats = reduce_stats<CENTRE>(&team, &p->norm, sum, squares);

    void *y = row_start(&p->y, row.index);
    for (int column = team.rank; column < cols; column += team.size) {
        const float h = normalised<CENTRE>(load_element(s, R, column) - mean, stats);
        float value = apply_gain(h, gain_at(&p->norm, column));
        if (CENTRE && p->bias.data) value += load_element(p->bias.data, p->bias.dtype, column);
        store_element(y, T, column, value);
    }
}

// clang-format off
#define STREAMING(T, R, CENTRE, W) \
    {NORM_FWD_KEY(T, R, CENTRE, W), 0, ROW_MAX_THREADS, (const void *)norm_fwd_streaming<T, R, CENTRE>},
#define RESIDENT(T, R, CENTRE, W, ELEMENTS) \
    {NORM_FWD_KEY(T, R, CENTRE, W), ELEMENTS, ROW_MAX_THREADS, \
     (const void *)norm_fwd_resident<T, R, CENTRE, W, ELEMENTS>},
#define SIZES(...) \
    RESIDENT(__VA_ARGS__, 8) RESIDENT(__VA_ARGS__, 16) RESIDENT(__VA_ARGS__, 24) RESIDENT(__VA_ARGS__, 32)
/* One streaming kernel takes weights of any dtype. */
#define VARIANTS(T, R, CENTRE) \
    STREAMING(T, R, CENTRE, TFAN_F32) STREAMING(T, R, CENTRE, TFAN_BF16) STREAMING(T, R, CENTRE, TFAN_F16) \
    SIZES(T, R, CENTRE, TFAN_F32) SIZES(T, R, CENTRE, (T) == TFAN_F16 ? TFAN_F16 : TFAN_BF16)
// clang-format on

const row_variant norm_fwd_variants[] = {FOR_EACH_NORM_KIND(VARIANTS){}};
