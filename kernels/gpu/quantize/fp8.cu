/* Quantises to FP8, under every recipe and in every format. A block takes one tile. */
#include "staging.cuh"

enum { RUN = 16, LINE_RUNS = QUANT_TILE / RUN };

#define EACH_BYTE(value) (0x01010101u * (value))

/* 0xFF in each byte whose top bit is set. */
DEVICE_FN uint32_t byte_mask(uint32_t flags) { return (flags >> 7 & EACH_BYTE(1)) * 0xFFu; }

/* An FNUZ code is twice the value in the format F that has the same fields. From 2 on, where twice
 * could overflow F, it is found as the value's own code with one added to the exponent. */
template <tfan_format F> DEVICE_FN uint32_t encode_four_fnuz(float a, float b, float c, float d) {
    const uint32_t once = pack_fp8x4<F>(a, b, c, d),
                   twice = pack_fp8x4<F>(2 * a, 2 * b, 2 * c, 2 * d);
    const uint32_t raised = (once & EACH_BYTE(0x7F)) + EACH_BYTE(1 << fp8_mantissa_bits(F));
    const uint32_t is_large = byte_mask(once << 1), is_nan = byte_mask(raised);
    const uint32_t size = select_bits(is_large, raised, twice) & EACH_BYTE(0x7F) & ~is_nan;
    const uint32_t is_nonzero = size + EACH_BYTE(0x7F);
    return select_bits(EACH_BYTE(0x80), (once & is_nonzero) | raised, size);
}

template <tfan_format F, bool FNUZ> DEVICE_FN run_codes encode_run(const float (&q)[RUN]) {
    run_codes codes;
    UNROLL for (int i = 0; i < RUN; i += 4)
        codes.words[i / 4] = FNUZ ? encode_four_fnuz<F>(q[i], q[i + 1], q[i + 2], q[i + 3])
                                  : pack_fp8x4<F>(q[i], q[i + 1], q[i + 2], q[i + 3]);
    return codes;
}

/* No quotient is larger than the format's largest value by more than its rounding error. */
DEVICE_FN run_codes encode_run(tfan_format format, const float (&quotients)[RUN]) {
    if (format == TFAN_E4M3) return encode_run<TFAN_E4M3, false>(quotients);
    if (format == TFAN_E5M2) return encode_run<TFAN_E5M2, false>(quotients);
    if (format == TFAN_E4M3_FNUZ) return encode_run<TFAN_E4M3, true>(quotients);
    return encode_run<TFAN_E5M2, true>(quotients);
}

DEVICE_FN void store_run(uint8_t *to, run_codes codes, int count, bool is_aligned) {
    if (is_aligned) {
        *(run_codes *)to = codes;
        return;
    }
    UNROLL for (int i = 0; i < RUN; i++)
        if (i < count) to[i] = (uint8_t)(codes.words[i / 4] >> i % 4 * 8);
}

struct divisor {
    float scale, reciprocal;
};

DEVICE_FN divisor divisor_for(tfan_format format, float amax) {
    const float scale = fp8_scale(format, amax);
    return {scale, 1 / scale};
}

/* What a tile's lines are scaled by, unless each has a scale of its own. */
struct tile_scaling {
    divisor by;
    float limit; /* to which x is clamped; 0 if nothing in the tile exceeds the scale's range */
};

/* `line_maxima` serves TFAN_PER_ROW. */
template <tfan_dtype T, bool TRANSPOSED>
DEVICE_FN void write_copy(const tfan_quantize_params &p, corner tile, tile_scaling scaling,
                          const uint32_t *line_maxima) {
    constexpr int STEP = QUANT_THREADS / LINE_RUNS;
    const copy_tile part = part_of(&p, TRANSPOSED, tile.row, tile.col);
    const int first_line = (int)(threadIdx.x / LINE_RUNS),
              col = (int)(threadIdx.x % LINE_RUNS) * RUN;
    const int64_t cols = part.copy->cols;
    const bool by_line = p.scaling == TFAN_PER_ROW || p.scaling == TFAN_PER_BLOCK;
    line_scales scales = {};
    if (by_line && col == 0) scales = line_scales_of(&p, part);
    if (p.scaling == TFAN_PER_TILE && threadIdx.x == 0)
        store_tile_scale(&p, part, scaling.by.scale);

    int64_t index = (part.row + first_line) * cols + part.col + col;
    NO_UNROLL for (int done = 0; done < part.rows; done += STEP, index += STEP * cols) {
        const int line = first_line + done;
        const packet<T, RUN> stored = read_run<T, RUN, TRANSPOSED>(p, tile, line);
        if (by_line) {
            const uint32_t largest = p.scaling == TFAN_PER_ROW
                                         ? line_maxima[line]
                                         : largest_of_lanes<LINE_RUNS>(largest_in(stored));
            scaling.by = divisor_for(p.format, f32_from_bits(largest));
            if (scales.first && line < part.rows)
                scales.first[line * scales.step] = scaling.by.scale;
        }
        float values[RUN];
        unpack(values, stored);
        if (scaling.limit > 0) {
            UNROLL for (float &value : values)
                value = fabsf(value) > scaling.limit ? copysignf(scaling.limit, value) : value;
        }
        UNROLL for (float &value : values)
            value = quotient(value, scaling.by.scale, scaling.by.reciprocal);
        const run_codes codes = encode_run(p.format, values);
        if (line < part.rows && col < part.cols)
            store_run((uint8_t *)part.copy->data + index, codes, part.cols - col, cols % RUN == 0);
    }
}

/* Delayed scaling's report of a tile's maximum. */
DEVICE_FN void report(const tfan_quantize_params &p, uint32_t largest, uint32_t seen) {
    if (reported_amax(largest) > seen) atomicMax((uint32_t *)p.amax, reported_amax(largest));
    if (largest >= F32_INFINITY) store_tensor_scale(p, f32_from_bits(F32_NAN));
}

template <tfan_dtype T>
static __global__ void __launch_bounds__(QUANT_THREADS, 4) quantize_fp8(
    KERNEL_ARGS(quantize_args) a) {
    __shared__ uint32_t row_maxima[QUANT_TILE], col_maxima[QUANT_TILE];
    const tfan_quantize_params &p = a.job.p;
    const corner tile = corner_of(a, blockIdx.x);
    pdl_wait();
    pdl_launch_dependents();
    /* These loads are first used after the tile's, so that all are in flight together. */
    const float given = p.given_amax ? *p.given_amax : 0, measured = p.amax ? *p.amax : 0;
    const int thread = (int)(threadIdx.x % QUANT_THREADS);
    const bool has_row = a.job.row_maxima && thread < within_tile(p.rows - tile.row);
    const bool has_col = a.job.col_maxima && thread < within_tile(p.cols - tile.col);
    const uint32_t row_maximum = has_row ? a.job.row_maxima[tile.row + thread] : 0;
    const uint32_t col_maximum = has_col ? a.job.col_maxima[tile.col + thread] : 0;

    const bool measures = p.given_amax || p.scaling == TFAN_PER_TILE;
    uint32_t largest = stage_tile<T, RUN>(a, tile, measures);
    if (thread < QUANT_TILE) row_maxima[thread] = row_maximum, col_maxima[thread] = col_maximum;
    if (measures) {
        largest = largest_of_block(largest);
    } else {
        __syncthreads();
    }

    const bool delayed = is_usable_amax(given);
    const float amax = delayed ? given : p.amax ? measured : f32_from_bits(largest);
    const bool saturates = delayed && largest > f32_bits(given);
    const tile_scaling scaling = {divisor_for(p.format, amax),
                                  saturates ? fmaxf(given, SMALLEST_AMAX) : 0};
    if (thread == 0 && delayed) report(p, largest, f32_bits(measured));
    if (thread == 0 && !delayed && p.amax && blockIdx.x == 0)
        store_tensor_scale(p, scaling.by.scale);
    if (p.plain.scales) write_copy<T, false>(p, tile, scaling, row_maxima);
    if (p.transposed.scales) write_copy<T, true>(p, tile, scaling, col_maxima);
}

const void *const quantize_fp8_kernels[] = {(const void *)quantize_fp8<TFAN_F32>,
                                            (const void *)quantize_fp8<TFAN_BF16>,
                                            (const void *)quantize_fp8<TFAN_F16>};
