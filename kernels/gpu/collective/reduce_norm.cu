/* All-reduce or reduce-scatter, residual add and RMSNorm.
 *
 * The first shot's inbox has a slot of rows for each sender. In a one-shot all-reduce every rank
 * gets every row, and a scattered residual follows the slots. Otherwise a rank gets its share,
 * which is all that a reduce-scatter needs. A two-shot all-reduce then sends each finished row to
 * all ranks: its sum over the ranks, or its norm if only the sender has the residual. */
#include "block_row.cuh"

/* The rows that `rank` adds up. */
DEVICE_FN row_span reduced_by(const reduce_norm_args &a, int rank) {
    return a.sends_all_rows ? all_rows(a.plan) : share_of(a.plan, rank);
}

/* In bytes. No rank adds up more rows than rank 0. */
template <tfan_dtype T>
DEVICE_FN int64_t slot_offset(const reduce_norm_args &a, int slot, int row) {
    return ((int64_t)slot * reduced_by(a, 0).end + row) * a.p.norm.shape.cols * dtype_bytes(T);
}

template <tfan_dtype T, tfan_dtype R>
DEVICE_FN int64_t residual_offset(const reduce_norm_args &a, int row) {
    return slot_offset<T>(a, a.plan.ranks, 0) + slot_offset<R>(a, 0, row);
}

template <tfan_dtype T, tfan_dtype R>
DEVICE_FN void send_all_rows(const reduce_norm_args &a, uint64_t shot) {
    const int cols = (int)a.p.norm.shape.cols;
    const row_span own = share_of(a.plan, a.plan.rank);
    for (int row = (int)block_number(); row < a.plan.rows; row += (int)gridDim.x) {
        send_to_all(a.plan, shot, slot_offset<T>(a, a.plan.rank, row), cols,
                    load_row<T>(a.p.x, row, cols));
        if (a.p.reduction == TFAN_SCATTERED_RESIDUAL && holds(own, row))
            send_to_all(a.plan, shot, residual_offset<T, R>(a, row), cols,
                        load_row<R>(a.p.residual, row - own.begin, cols));
    }
}

template <tfan_dtype T> DEVICE_FN void send_shares(const reduce_norm_args &a, uint64_t shot) {
    const int cols = (int)a.p.norm.shape.cols;
    for (int step = 1; step < a.plan.ranks; step++) {
        const int peer = rank_after(a.plan, step);
        const row_span share = share_of(a.plan, peer);
        for (int row = first_of_block(share); row < share.end; row += (int)gridDim.x)
            store_row(inbox_of(a.plan, peer, shot) +
                          slot_offset<T>(a, a.plan.rank, row - share.begin),
                      cols, load_row<T>(a.p.x, row, cols));
    }
}

template <tfan_dtype T>
DEVICE_FN void add_row(packet_values (&sums)[PEER_PACKETS], const block_row<T> &row) {
    UNROLL for (int i = 0; i < PEER_PACKETS; i++) {
        packet_values terms;
        unpack(terms, row.packets[i]);
        UNROLL for (int j = 0; j < PEER_PACKET; j++)
            sums[i][j] += terms[j];
    }
}

template <tfan_dtype T>
DEVICE_FN block_row<T> round_row(const packet_values (&sums)[PEER_PACKETS]) {
    block_row<T> row;
    UNROLL for (int i = 0; i < PEER_PACKETS; i++)
        row.packets[i] = rounded<T>(sums[i]);
    return row;
}

/* In the dtype of the second. */
template <tfan_dtype T, tfan_dtype R>
DEVICE_FN block_row<R> sum_of(const block_row<T> &first, const block_row<R> &second) {
    packet_values sums[PEER_PACKETS];
    UNROLL for (int i = 0; i < PEER_PACKETS; i++)
        unpack(sums[i], first.packets[i]);
    add_row(sums, second);
    return round_row<R>(sums);
}

template <tfan_dtype T>
DEVICE_FN block_row<T> sum_over_ranks(const reduce_norm_args &a, uint64_t shot, int row) {
    constexpr int IN_FLIGHT = T == TFAN_F32 ? 1 : 2;
    const int rank = a.plan.rank, cols = (int)a.p.norm.shape.cols;
    const char *slot =
        inbox_of(a.plan, rank, shot) + slot_offset<T>(a, 0, row - reduced_by(a, rank).begin);
    const void *own = row_at<T>(a.p.x.data, row, a.p.x.stride[0]);
    packet_values sums[PEER_PACKETS] = {};
    NO_UNROLL for (int first = 0; first < a.plan.ranks; first += IN_FLIGHT) {
        block_row<T> terms[IN_FLIGHT];
        UNROLL for (int i = 0; i < IN_FLIGHT; i++, slot += slot_offset<T>(a, 1, 0))
            terms[i] =
                load_row<T>(first + i == rank ? own : slot, first + i < a.plan.ranks ? cols : 0);
        UNROLL for (const block_row<T> &term : terms)
            add_row(sums, term);
    }
    return round_row<T>(sums);
}

/* The rows of the residual and the sum that this rank holds. */
DEVICE_FN row_span held_rows(const reduce_norm_args &a) {
    return a.p.reduction == TFAN_ALL_REDUCE ? all_rows(a.plan) : share_of(a.plan, a.plan.rank);
}

template <tfan_dtype T, tfan_dtype R>
DEVICE_FN block_row<R> load_residual(const reduce_norm_args &a, uint64_t shot, int row) {
    const int cols = (int)a.p.norm.shape.cols;
    const row_span held = held_rows(a);
    if (holds(held, row)) return load_row<R>(a.p.residual, row - held.begin, cols);
    return load_row<R>(inbox_of(a.plan, a.plan.rank, shot) + residual_offset<T, R>(a, row), cols);
}

/* Adds the residual, stores that sum if this rank holds it, and returns its norm. */
template <tfan_dtype T, tfan_dtype R>
DEVICE_FN block_row<T> add_and_normalise(const reduce_norm_args &a, int row, block_row<T> reduced,
                                         const block_row<R> &residual, uint32_t *sums_made) {
    const tfan_reduce_norm_params &p = a.p;
    const int cols = (int)p.norm.shape.cols;
    const row_span held = held_rows(a);
    if (p.add_in.data) reduced = sum_of(reduced, load_row<T>(p.add_in, row - held.begin, cols));
    const block_row<R> sum = sum_of(reduced, residual);
    if (holds(held, row)) store_row(p.sum, row - held.begin, cols, sum);

    packet_values s[PEER_PACKETS];
    float squares[] = {0};
    UNROLL for (int i = 0; i < PEER_PACKETS; i++) {
        unpack(s[i], sum.packets[i]);
        squares[0] += sum_of_squares(s[i]);
    }
    sum_block<PEER_MAX_THREADS>(squares, sums_made);
    const float rstd = inverse_rms(&p.norm, squares[0]);
    block_row<T> y;
    UNROLL for (int i = 0; i < PEER_PACKETS; i++) {
        packet_values gain;
        load_gain(gain, &p.norm, column_of(i));
        y.packets[i] = rmsnorm_output<T>(s[i], rstd, gain);
    }
    return y;
}

template <tfan_dtype T>
DEVICE_FN void store_norm(const reduce_norm_args &a, int row, const block_row<T> &y) {
    const int cols = (int)a.p.norm.shape.cols;
    const row_span own = share_of(a.plan, a.plan.rank);
    const int place = a.p.reduction == TFAN_REDUCE_SCATTER ? row - own.begin : row;
    store_row(a.p.y, place, cols, y);
    if (holds(own, row)) store_row(a.p.own_y, row - own.begin, cols, y);
    store_quantized(a.quantized, place, cols, y);
}

template <tfan_dtype T, tfan_dtype R>
static __global__ __launch_bounds__(PEER_MAX_THREADS) void reduce_norm(
    KERNEL_ARGS(reduce_norm_args) a) {
    const exchange_plan &plan = a.plan;
    const uint64_t shot = begin_exchange(plan);
    if (a.sends_all_rows) {
        send_all_rows<T, R>(a, shot);
    } else {
        send_shares<T>(a, shot);
    }
    finish_shot(plan, shot);
    pdl_launch_dependents();

    const int cols = (int)a.p.norm.shape.cols;
    const bool has_second_shot = plan.shots == 2;
    const bool passes_norms = has_second_shot && a.p.reduction == TFAN_SCATTERED_RESIDUAL;
    uint32_t sums_made = 0;
    /* Step 0 takes the rows that this rank adds up, and each later one those of another rank. */
    for (int step = 0; step < (has_second_shot ? plan.ranks : 1); step++) {
        if (step == 1) finish_shot(plan, shot + 1);
        const row_span span = reduced_by(a, rank_after(plan, step));
        for (int row = first_of_block(span); row < span.end; row += (int)gridDim.x) {
            const int64_t offset = slot_offset<T>(a, 0, row);
            const bool sends = has_second_shot && step == 0,
                       normalises = step == 0 || !passes_norms;
            const block_row<R> residual =
                normalises ? load_residual<T, R>(a, shot, row) : block_row<R>{};
            block_row<T> values =
                step == 0 ? sum_over_ranks<T>(a, shot, row)
                          : load_row<T>(inbox_of(plan, plan.rank, shot + 1) + offset, cols);
            if (sends && !passes_norms) send_to_all(plan, shot + 1, offset, cols, values);
            if (normalises) values = add_and_normalise(a, row, values, residual, &sums_made);
            if (sends && passes_norms) send_to_all(plan, shot + 1, offset, cols, values);
            store_norm(a, row, values);
        }
    }
}

#define VARIANT(T, R) {T, R, (const void *)reduce_norm<T, R>}
EXTERN_C const collective_variant reduce_norm_variants[] = {
    VARIANT(TFAN_BF16, TFAN_BF16), VARIANT(TFAN_BF16, TFAN_F32), VARIANT(TFAN_F16, TFAN_F16),
    VARIANT(TFAN_F16, TFAN_F32),   VARIANT(TFAN_F32, TFAN_F32),  {},
};
