/* All-gather and two RMSNorms, in one shot. The inbox holds the whole matrix. */
#include "block_row.cuh"

template <tfan_dtype T>
DEVICE_FN void finish_row(const tfan_gather_norm_params &p, int row, block_row<T> x,
                          uint32_t *turn) {
    const int q_end = (int)p.q_norm.shape.cols, kv_end = q_end + (int)p.kv_norm.shape.cols;
    packet_values values[PEER_PACKETS];
    float squares[] = {0, 0};
    UNROLL for (int i = 0; i < PEER_PACKETS; i++) {
        unpack(values[i], x.packets[i]);
        const float sum = sum_of_squares(values[i]);
        squares[0] += column_of(i) < q_end ? sum : 0;
        squares[1] += column_of(i) >= q_end && column_of(i) < kv_end ? sum : 0;
    }
    sum_over_block(squares, turn);

    block_row<T> y;
    void *raw_kv = row_at<T>(p.raw_kv.data, row, p.raw_kv.stride[0]);
    UNROLL for (int i = 0; i < PEER_PACKETS; i++) {
        const bool is_q = column_of(i) < q_end, is_kv = !is_q && column_of(i) < kv_end;
        const tfan_norm &norm = is_q ? p.q_norm : p.kv_norm;
        const int column = column_of(i) - (is_q ? 0 : q_end);
        y.packets[i] = normalised<T>(norm, column, values[i],
                                     inverse_rms(norm, is_q ? squares[0] : squares[1]));
        store_packet(raw_kv, column, is_kv && p.raw_kv.data, x.packets[i]);
        if (is_kv) x.packets[i] = y.packets[i];
    }
    store_row(p.gathered, row, (int)p.cols, x);
    store_row(p.q, row, q_end, y);
    store_quantized(p.quantized_q, row, q_end, y);
}

template <tfan_dtype T>
static __global__ __launch_bounds__(PEER_MAX_THREADS) void gather_norm(
    KERNEL_ARGS(gather_norm_args) a) {
    const exchange_plan &plan = a.plan;
    const uint64_t shot = begin_exchange(plan);
    const int cols = (int)a.p.cols;
    const int64_t row_bytes = cols * dtype_bytes(T);
    const row_span own = share_of(plan, plan.rank);
    for (int row = first_of_block(own); row < own.end; row += (int)gridDim.x)
        send_to_all(plan, shot, row * row_bytes, cols, load_row<T>(a.p.x, row - own.begin, cols));
    finish_shot(plan, shot);
    let_later_kernels_start();

    uint32_t turn = 0;
    for (int row = (int)blockIdx.x; row < all_rows(plan).end; row += (int)gridDim.x) {
        const void *from = holds(own, row) ? row_at<T>(a.p.x.data, row - own.begin, a.p.x.stride[0])
                                           : inbox_of(plan, plan.rank, shot) + row * row_bytes;
        finish_row(a.p, row, load_row<T>(from, cols), &turn);
    }
}

#define VARIANT(T) {T, T, (const void *)gather_norm<T>}
EXTERN_C const collective_variant gather_norm_variants[] = {
    VARIANT(TFAN_BF16),
    VARIANT(TFAN_F16),
    VARIANT(TFAN_F32),
    {},
};
