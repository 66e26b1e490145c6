/* All-gather and two RMSNorms, in one shot. The inbox holds the whole matrix. */
#include "block_row.cuh"

template <tfan_dtype T>
DEVICE_FN void finish_row(const gather_norm_args &a, int row, block_row<T> x,
                          const packet_values (&gains)[PEER_PACKETS], uint32_t *sums_made) {
    const tfan_gather_norm_params &p = a.p;
    const int q_end = (int)p.q_norm.shape.cols, kv_end = q_end + (int)p.kv_norm.shape.cols;
    packet_values values;
    float squares[] = {0, 0};
    UNROLL for (int i = 0; i < PEER_PACKETS; i++) {
        unpack(values, x.packets[i]);
        const float sum = sum_of_squares(values);
        squares[0] += column_of(i) < q_end ? sum : 0;
        squares[1] += column_of(i) >= q_end && column_of(i) < kv_end ? sum : 0;
    }
    sum_block<PEER_MAX_THREADS>(squares, sums_made);
    const float q_rstd = inverse_rms(&p.q_norm, squares[0]),
                kv_rstd = inverse_rms(&p.kv_norm, squares[1]);

    block_row<T> y;
    UNROLL for (int i = 0; i < PEER_PACKETS; i++) {
        const bool is_q = column_of(i) < q_end, is_kv = !is_q && column_of(i) < kv_end;
        unpack(values, opaque(x.packets[i]));
        y.packets[i] = rmsnorm_output<T>(values, is_q ? q_rstd : kv_rstd, gains[i]);
        if (p.raw_kv.data)
            store_packet(row_at<T>(p.raw_kv.data, row, p.raw_kv.stride[0]), column_of(i) - q_end,
                         is_kv, x.packets[i]);
        if (is_kv) x.packets[i] = y.packets[i];
    }
    store_row(p.gathered, row, (int)p.cols, x);
    store_row(p.q, row, q_end, y);
    store_quantized(a.quantized, row, q_end, y);
}

template <tfan_dtype T>
DEVICE_FN const void *source_of(const gather_norm_args &a, uint64_t shot, int row) {
    const row_span own = share_of(a.plan, a.plan.rank);
    return holds(own, row) ? row_at<T>(a.p.x.data, row - own.begin, a.p.x.stride[0])
                           : row_at<T>(inbox_of(a.plan, a.plan.rank, shot), row, a.p.cols);
}

template <tfan_dtype T>
static __global__ __launch_bounds__(PEER_MAX_THREADS) void gather_norm(
    KERNEL_ARGS(gather_norm_args) a) {
    const exchange_plan &plan = a.plan;
    const uint64_t shot = begin_exchange(plan);
    const int cols = (int)a.p.cols, q_end = (int)a.p.q_norm.shape.cols, step = (int)gridDim.x;
    const row_span own = share_of(plan, plan.rank);
    for (int row = first_of_block(own); row < own.end; row += step)
        send_to_all(plan, shot, row * a.p.cols * dtype_bytes(T), cols,
                    load_row<T>(a.p.x, row - own.begin, cols));
    packet_values gains[PEER_PACKETS];
    UNROLL for (int i = 0; i < PEER_PACKETS; i++) {
        const bool is_q = column_of(i) < q_end;
        load_gain(gains[i], is_q ? &a.p.q_norm : &a.p.kv_norm, column_of(i) - (is_q ? 0 : q_end));
    }
    finish_shot(plan, shot);
    pdl_launch_dependents();

    uint32_t sums_made = 0;
    for (int row = (int)block_number(); row < plan.rows; row += step) {
        const block_row<T> x = load_row<T>(source_of<T>(a, shot, row), cols);
        if (row + step < plan.rows) prefetch_row<T>(source_of<T>(a, shot, row + step), cols);
        finish_row(a, row, x, gains, &sums_made);
    }
}

#define VARIANT(T) {T, T, (const void *)gather_norm<T>}
EXTERN_C const collective_variant gather_norm_variants[] = {
    VARIANT(TFAN_BF16),
    VARIANT(TFAN_F16),
    VARIANT(TFAN_F32),
    {},
};
