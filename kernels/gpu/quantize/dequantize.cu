/* The dequantisers. Blocks take equal spans of y, whatever the rows' length, and a thread makes
 * whole packets of it. */
#include "gpu/common/packet.cuh"
#include "kernels.h"

template <tfan_dtype T> constexpr int SPAN = QUANT_THREADS * DEQUANT_PACKETS * PACKET<T>;

struct position {
    int64_t row, col;
};

/* The element that lies `offset`, less than a span, after `start`. Its division is of 32 bits. */
template <tfan_dtype T> DEVICE_FN position after(position start, int offset, int64_t cols) {
    const int64_t col = start.col + offset;
    const uint32_t rows = cols >= SPAN<T> ? col >= cols : (uint32_t)col / (uint32_t)cols;
    return {start.row + rows, col - rows * cols};
}

template <tfan_dtype T, tfan_format F>
DEVICE_FN float scale_of(const dequantize_args &a, int64_t first, position start, int offset) {
    if (F == TFAN_E2M1)
        return e8m0_decode(
            ((const uint8_t *)a.job.x.plain.scales)[(uint64_t)(first + offset) / MX_BLOCK]);
    const position at = after<T>(start, offset, a.job.x.plain.cols);
    return scale_at(a.job.x.plain.scales, a.map, at.row, at.col);
}

/* Of the code in the lowest bits. */
template <tfan_format F> DEVICE_FN float decode(uint32_t codes) {
    return F == TFAN_E2M1 ? e2m1_decode(codes) : fp8_decode(F, (uint8_t)codes);
}

template <int BYTES> DEVICE_FN uint64_t load_codes(const uint8_t *from) {
    if (BYTES == 2) return *(const uint16_t *)from;
    return BYTES == 4 ? *(const uint32_t *)from : *(const uint64_t *)from;
}

template <tfan_dtype T, tfan_format F>
static __global__ void __launch_bounds__(QUANT_THREADS) dequantize(KERNEL_ARGS(dequantize_args) a) {
    constexpr int N = PACKET<T>, BITS = F == TFAN_E2M1 ? 4 : 8;
    const int64_t first = (int64_t)blockIdx.x * SPAN<T>;
    const int count = (int)min_i64(SPAN<T>, a.job.x.plain.rows * a.job.x.plain.cols - first);
    const position start = {first / a.job.x.plain.cols, first % a.job.x.plain.cols};
    const uint8_t *data = (const uint8_t *)a.job.x.plain.data + first * BITS / 8;
    void *y = element_at(a.job.y, T, first);
    pdl_wait();
    pdl_launch_dependents();

    if (!a.in_packets || count < SPAN<T>) {
        for (int i = (int)threadIdx.x; i < count; i += QUANT_THREADS) {
            const float value = decode<F>(data[i * BITS / 8] >> i * BITS % 8);
            store_element(y, T, i, value * scale_of<T, F>(a, first, start, i));
        }
        return;
    }
    uint64_t codes[DEQUANT_PACKETS];
    float scales[DEQUANT_PACKETS];
    UNROLL for (int i = 0; i < DEQUANT_PACKETS; i++) {
        const uint32_t offset = (i * QUANT_THREADS + threadIdx.x) * N;
        codes[i] = load_codes<N * BITS / 8>(data + offset * BITS / 8);
        scales[i] = scale_of<T, F>(a, first, start, (int)offset);
    }
    UNROLL for (int i = 0; i < DEQUANT_PACKETS; i++) {
        float values[N];
        UNROLL for (int j = 0; j < N; j++)
            values[j] = decode<F>((uint32_t)(codes[i] >> j * BITS)) * scales[i];
        store_packet(y, (i * QUANT_THREADS + (int)threadIdx.x) * N, true, rounded<T>(values));
    }
}

#define BY_FORMAT(T)                                                                               \
    {(const void *)dequantize<T, TFAN_E4M3>, (const void *)dequantize<T, TFAN_E5M2>,               \
     (const void *)dequantize<T, TFAN_E4M3_FNUZ>, (const void *)dequantize<T, TFAN_E5M2_FNUZ>,     \
     (const void *)dequantize<T, TFAN_E2M1>}

const void *const dequantize_kernels[][TFAN_E2M1 + 1] = {BY_FORMAT(TFAN_F32), BY_FORMAT(TFAN_BF16),
                                                         BY_FORMAT(TFAN_F16)};
