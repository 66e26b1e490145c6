/* Cross-entropy. A block streams a row of any width and alignment, once for each pass. */
#include "gpu/common/reduce.cuh"
#include "gpu/ptx/math.cuh"
#include "kernels.h"

/* ---- A row ---- */

/* Its body is whole packets, aligned where they are written. The few elements before and after it
 * are its edges, of which the first threads take one each. */
typedef struct {
    const void *logits;
    int head, packets; /* the body's first column, and its length */
    int edge;          /* this thread's column, or -1 */
    bool is_aligned;   /* the logits' packets are, too */
} logit_row;

template <tfan_dtype T>
DEVICE_FN logit_row divide_row(const void *logits, const void *written, int cols) {
    const int head = min(cols, (int)(-(uintptr_t)written % 16) / dtype_bytes(T));
    const int packets = (cols - head) / PACKET<T>, thread = (int)threadIdx.x;
    const int edge = thread < head ? thread : thread + packets * PACKET<T>;
    return {logits, head, packets, edge < cols ? edge : -1,
            ((uintptr_t)logits ^ (uintptr_t)written) % 16 == 0};
}

DEVICE_FN int batch_step() { return LOSS_BATCH * (int)blockDim.x; }
DEVICE_FN int packet_number(int first, int item) { return first + item * (int)blockDim.x; }

template <tfan_dtype T, int N> DEVICE_FN packet<T, N> load_unaligned(const void *body, int column) {
    packet<T, N> loaded = {};
    constexpr int IN_WORD = N / packet<T, N>::WORDS;
    UNROLL for (int i = 0; i < N; i++)
        loaded.words[i / IN_WORD] |= load_packet<T, 1>(body, column + i, true).words[0]
                                     << i % IN_WORD * 16;
    return loaded;
}

/* Zeros from packet number `end` on. */
template <tfan_dtype T, int N>
DEVICE_FN void load_batch(packet<T, N> (&batch)[LOSS_BATCH], const logit_row *row, int first,
                          int end, int stashed) {
    const void *body = element_at(row->logits, T, row->head);
    if (row->is_aligned) {
        UNROLL for (int item = 0; item < LOSS_BATCH; item++) {
            const int number = packet_number(first, item);
            const void *from = stashed > 0 && number < stashed ? block_shared_memory() : body;
            batch[item] = load_packet<T, N>(from, number * N, number < end);
        }
    } else {
        UNROLL for (int item = 0; item < LOSS_BATCH; item++) {
            const int number = packet_number(first, item);
            batch[item] = number < end ? load_unaligned<T, N>(body, number * N) : packet<T, N>{};
        }
    }
}

/* The options, as the inner loops want them. */
typedef struct {
    float inner, exponent; /* a weight is 2^(exponent * (u - maximum)) */
    bool is_capped;
} logit_scales;

DEVICE_FN logit_scales scales_of(const tfan_loss_options *options) {
    return {inner_scale(options), outer_scale(options) * LOG2_E, options->softcap != 0};
}

template <tfan_dtype T, int N>
DEVICE_FN void make_u(float (&u)[N], packet<T, N> logits, logit_scales scales) {
    unpack(u, logits);
    if (!scales.is_capped) return;
    UNROLL for (float &value : u)
        value = tanhf(scales.inner * value);
}

/* ---- The gradient's pass ---- */

template <tfan_dtype T, int N>
DEVICE_FN packet<T, N> gradient_of(packet<T, N> logits, int column, const gradient_terms *terms,
                                   logit_scales scales) {
    float u[N], values[N];
    make_u(u, logits, scales);
    UNROLL for (int i = 0; i < N; i++)
        values[i] =
            terms->factor * fast_exp2(scales.exponent * (u[i] - terms->maximum)) - terms->spread;
    if ((uint32_t)terms->column - (uint32_t)column < N) {
        UNROLL for (int i = 0; i < N; i++)
            values[i] -= column + i == terms->column ? terms->peak : 0;
    }
    if (scales.is_capped) {
        UNROLL for (int i = 0; i < N; i++)
            values[i] *= 1 - u[i] * u[i];
    }
    return rounded<T>(values);
}

/* It goes backwards, so what a forward has just read and not stashed is still in L2. */
template <tfan_dtype T>
DEVICE_FN void write_gradient(void *dlogits, const logit_row *row, int stashed,
                              gradient_terms terms, logit_scales scales) {
    constexpr int N = PACKET<T>;
    const bool reads = terms.column != TFAN_TARGET_IGNORED;
    const packet<T, 1> edge = load_packet<T, 1>(row->logits, row->edge, reads && row->edge >= 0);
    const int last = (row->packets - 1) / batch_step() * batch_step();
    NO_UNROLL for (int first = last + (int)threadIdx.x; first >= 0; first -= batch_step()) {
        packet<T, N> batch[LOSS_BATCH];
        load_batch(batch, row, first, reads ? row->packets : 0, stashed);
        UNROLL for (int item = 0; item < LOSS_BATCH; item++) {
            const int number = packet_number(first, item), column = row->head + number * N;
            if (number >= row->packets) break;
            store_packet(dlogits, column, true, gradient_of(batch[item], column, &terms, scales));
        }
    }
    if (row->edge >= 0)
        store_packet(dlogits, row->edge, true, gradient_of(edge, row->edge, &terms, scales));
}

template <tfan_dtype T>
static __global__ void __launch_bounds__(LOSS_MAX_THREADS) loss_bwd(
    KERNEL_ARGS(tfan_loss_bwd_params) p) {
    const row_index index = unfold_row(&p.shape, blockIdx.x);
    void *dlogits = row_start(&p.dlogits, index);
    const logit_row row = divide_row<T>(row_start(&p.logits, index), dlogits, (int)p.shape.cols);
    const logit_scales scales = scales_of(&p.options);
    pdl_wait();
    write_gradient<T>(dlogits, &row, 0, terms_of_row(&p, blockIdx.x), scales);
}

/* ---- The forward ---- */

/* The stats that few calls want, before the maximum rises to this one. */
template <int N>
DEVICE_FN void add_extras(tfan_loss_stats *stats, const float (&u)[N], float maximum, int column) {
    int first = N;
    float gap = 0;
    UNROLL for (int i = N - 1; i >= 0; i--) {
        first = u[i] == maximum ? i : first;
        gap += maximum - u[i];
    }
    if (first < N) offer_argmax(stats, maximum, (uint32_t)(column + first));
    stats->gap = gap_under(stats, maximum) + gap;
    stats->count += N;
}

template <tfan_dtype T, int N>
DEVICE_FN void add_to_stats(tfan_loss_stats *stats, packet<T, N> logits, int column,
                            logit_scales scales, bool has_extras) {
    float u[N], maximum = stats->maximum, sum = 0;
    make_u(u, logits, scales);
    UNROLL for (const float value : u)
        maximum = fmaxf(maximum, value);
    if (has_extras) add_extras(stats, u, maximum, column);
    UNROLL for (const float value : u)
        sum += fast_exp2(scales.exponent * (value - maximum));
    stats->sum = stats->sum * fast_exp2(scales.exponent * (stats->maximum - maximum)) + sum;
    stats->maximum = maximum;
}

/* Of the thread's own elements, all but at_target. */
template <tfan_dtype T>
DEVICE_FN tfan_loss_stats stats_of_thread(const loss_fwd_args *a, const logit_row *row,
                                          logit_scales scales) {
    constexpr int N = PACKET<T>;
    const bool has_extras = a->p.results.argmax || a->p.options.label_smoothing > 0;
    tfan_loss_stats stats = no_stats();
    const packet<T, 1> edge = load_packet<T, 1>(row->logits, row->edge, row->edge >= 0);
    NO_UNROLL for (int first = (int)threadIdx.x; first < row->packets; first += batch_step()) {
        packet<T, N> batch[LOSS_BATCH];
        load_batch(batch, row, first, row->packets, 0);
        if (first < a->stashed) {
            UNROLL for (int item = 0; item < LOSS_BATCH; item++) {
                const int number = packet_number(first, item);
                store_packet(block_shared_memory(), number * N, number < a->stashed, batch[item]);
            }
        }
        UNROLL for (int item = 0; item < LOSS_BATCH; item++) {
            const int number = packet_number(first, item);
            if (number >= row->packets) break;
            add_to_stats(&stats, batch[item], row->head + number * N, scales, has_extras);
        }
    }
    if (row->edge >= 0) add_to_stats(&stats, edge, row->edge, scales, has_extras);
    return stats;
}

/* merged_stats() of the whole warp's, with one exponential. */
DEVICE_FN tfan_loss_stats merge_lanes(tfan_loss_stats stats, float outer) {
    const float maximum = lane_reduction<MAX>(stats.maximum);
    float sums[] = {stats.sum * expf(outer * (stats.maximum - maximum)), gap_under(&stats, maximum),
                    stats.count};
    reduce_lanes<SUM>(sums, LANES);
    const uint32_t argmax = ~warp_reduction<MAX>(stats.maximum == maximum ? ~stats.argmax : 0u);
    return {maximum, sums[0], sums[1], sums[2], 0, argmax};
}

/* For thread 0. */
DEVICE_FN tfan_loss_stats merge_block(tfan_loss_stats stats, float outer) {
    __shared__ tfan_loss_stats by_warp[LOSS_MAX_THREADS / LANES];
    const int warps = (int)blockDim.x / LANES;
    stats = merge_lanes(stats, outer);
    if (lane_index() == 0) by_warp[warp_index()] = stats;
    __syncthreads();
    if (warp_index() > 0) return stats;
    return merge_lanes(lane_index() < warps ? by_warp[lane_index()] : no_stats(), outer);
}

template <tfan_dtype T>
static __global__ void __launch_bounds__(LOSS_MAX_THREADS) loss_fwd(KERNEL_ARGS(loss_fwd_args) a) {
    __shared__ tfan_loss_token token;
    const tfan_loss_fwd_params *p = &a.p;
    const int64_t number = blockIdx.x;
    const row_index index = unfold_row(&p->shape, number);
    const void *logits = row_start(&p->logits, index);
    void *dlogits = p->dlogits.data ? row_start(&p->dlogits, index) : NULL;
    const logit_row row = divide_row<T>(logits, dlogits ? dlogits : logits, (int)p->shape.cols);
    const logit_scales scales = scales_of(&p->options);
    pdl_wait();
    pdl_launch_dependents();

    const target_place place = place_target(&p->targets, number, p->shape.cols);
    const packet<T, 1> at_target = load_packet<T, 1>(logits, place.column, place.column >= 0);
    tfan_loss_stats stats = no_stats();
    if (place.column != TFAN_TARGET_IGNORED)
        stats = merge_block(stats_of_thread<T>(&a, &row, scales), outer_scale(&p->options));
    if (threadIdx.x == 0) {
        float u[1];
        make_u(u, at_target, scales);
        stats.at_target = u[0];
        if (p->stats) {
            p->stats[number] = stats;
        } else {
            token = finish_token(&p->results, number, &p->options, place, stats);
        }
    }
    if (!dlogits) return;
    __syncthreads();
    write_gradient<T>(dlogits, &row, a.stashed, terms_of(&p->options, token, 1), scales);
}

/* ---- Tokens ---- */

static __global__ void __launch_bounds__(LOSS_MAX_THREADS)
    loss_merge(KERNEL_ARGS(tfan_loss_merge_params) p) {
    const int64_t row = (int64_t)blockIdx.x * LOSS_MAX_THREADS + threadIdx.x;
    pdl_wait();
    if (row < p.rows) merge_token(&p, row);
}

static __global__ void __launch_bounds__(LOSS_MAX_THREADS)
    loss_reduce(KERNEL_ARGS(tfan_loss_reduce_params) p) {
    double sum = 0;
    int64_t count = 0;
    pdl_wait();
    _Pragma("unroll 8") for (int64_t row = threadIdx.x; row < p.rows; row += LOSS_MAX_THREADS) {
        sum += p.losses[row];
        count += p.tokens[row].column != TFAN_TARGET_IGNORED;
    }
    float totals[] = {(float)sum, (float)count};
    reduce_block<SUM, LOSS_MAX_THREADS>(totals);
    if (threadIdx.x == 0) finish_reduction(&p, totals[0], totals[1]);
}

/* NOLINTBEGIN(bugprone-macro-parentheses): a template's name takes none. */
#define BY_DTYPE(kernel)                                                                           \
    {(const void *)kernel<TFAN_F32>, (const void *)kernel<TFAN_BF16>,                              \
     (const void *)kernel<TFAN_F16>}
/* NOLINTEND(bugprone-macro-parentheses) */

const void *const loss_fwd_kernels[] = BY_DTYPE(loss_fwd);
const void *const loss_bwd_kernels[] = BY_DTYPE(loss_bwd);
const void *const loss_merge_kernel = (const void *)loss_merge;
const void *const loss_reduce_kernel = (const void *)loss_reduce;
