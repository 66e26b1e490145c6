/* Quantises to MXFP4. A block takes one tile, and a run is one block of 32. */
#include "e2m1.cuh"
#include "source.cuh"

enum { LINE_RUNS = QUANT_TILE / MX_BLOCK };

struct alignas(PACKET_BYTES) run_codes {
    uint32_t words[4];
};

/* Applies the Hadamard transform, and returns the maximum of the result. */
template <tfan_dtype T> DEVICE_FN uint32_t rotate(float (&values)[MX_BLOCK]) {
    constexpr int HALF = HADAMARD_SIZE / 2;
    /* A quarter of a 16-bit value is exact, so that product may be fused into the first sums. */
    UNROLL for (float &value : values)
        value = T == TFAN_F32 ? __fmul_rn(value, 0.25f) : value * 0.25f;
    uint32_t largest = 0;
    UNROLL for (int first = 0; first < MX_BLOCK; first += HADAMARD_SIZE) {
        float *group = values + first;
        UNROLL for (int distance = 1; distance < HALF; distance *= 2)
            hadamard_stage(group, distance);
        /* |a| + |b| is the larger of |a + b| and |a - b|, and needs no mask for its sign. */
        UNROLL for (int i = 0; i < HALF; i++)
            largest = max(largest, f32_bits(fabsf(group[i]) + fabsf(group[i + HALF])));
        hadamard_stage(group, HALF);
    }
    return largest;
}

/* The maximum of each row group's part of each block. */
template <tfan_dtype T> using group_maxima = uint32_t[ROW_GROUPS<T>][LINE_RUNS];

/* Of the 32 x 32 square that is `down` and `across` such squares into the tile. */
template <tfan_dtype T>
DEVICE_FN uint32_t largest_in_square(const group_maxima<T> &maxima, int down, int across) {
    constexpr int GROUPS = MX_BLOCK / THREAD_ROWS<T>;
    uint32_t largest = 0;
    UNROLL for (int i = 0; i < GROUPS; i++)
        largest = max(largest, maxima[down * GROUPS + i][across]);
    return largest;
}

/* What rounding_draws() needs for a run. */
struct draw_source {
    uint64_t seed, index;
    bool transposed;
};

template <bool STOCHASTIC>
DEVICE_FN run_codes encode_run(const float (&values)[MX_BLOCK], float factor, draw_source source) {
    run_codes codes;
    const block_draws draws = rounding_draws(source.seed, source.transposed, source.index);
    UNROLL for (int i = 0; i < MX_BLOCK; i += 8)
        codes.words[i / 8] = STOCHASTIC
                                 ? encode_e2m1_stochastic(values + i, factor, draws.word + i / 4)
                                 : encode_e2m1(values + i, factor);
    return codes;
}

template <tfan_dtype T, bool TRANSPOSED, bool STOCHASTIC>
DEVICE_FN void write_copy(const quantize_job &job, corner tile, uint64_t seed,
                          const group_maxima<T> &maxima) {
    const tfan_quantize_params &p = job.p;
    const tfan_quantized &copy = TRANSPOSED ? p.y.transposed : p.y.plain;
    const int run = (int)(threadIdx.x % LINE_RUNS);
    const int64_t first_row = TRANSPOSED ? tile.col : tile.row;
    const int64_t col = (TRANSPOSED ? tile.row : tile.col) + run * MX_BLOCK;
    NO_UNROLL for (int done = 0; done < QUANT_TILE; done += QUANT_THREADS / LINE_RUNS) {
        const int line = done + (int)(threadIdx.x / LINE_RUNS);
        const int64_t row = first_row + line;
        const draw_source source = {seed, (uint64_t)(row * copy.cols + col),
                                    TRANSPOSED != job.exchanged};
        const packet<T, MX_BLOCK> stored =
            read_run<T, MX_BLOCK, TRANSPOSED>(p, block_shared_memory(), tile, line);
        float values[MX_BLOCK];
        unpack(values, stored);

        uint8_t scale;
        run_codes codes;
        if (copy.hadamard) {
            scale = e8m0_scale(p.scale_rule, f32_from_bits(rotate<T>(values)));
            codes = encode_run<STOCHASTIC>(values, e8m0_reciprocal(scale), source);
        } else {
            const uint32_t largest = p.y.scaling == TFAN_PER_BLOCK ? largest_in(stored)
                                     : TRANSPOSED
                                         ? largest_in_square<T>(maxima, run, line / MX_BLOCK)
                                         : largest_in_square<T>(maxima, line / MX_BLOCK, run);
            scale = e8m0_scale(p.scale_rule, f32_from_bits(largest));
            if (T == TFAN_BF16 && !STOCHASTIC) {
                UNROLL for (int i = 0; i < 4; i++)
                    codes.words[i] =
                        encode_e2m1_from_bf16(stored.words + 4 * i, e8m0_reciprocal(scale));
            } else {
                codes = encode_run<STOCHASTIC>(values, e8m0_reciprocal(scale), source);
            }
        }
        if (scale == E8M0_NAN) codes = {};

        if (row >= copy.rows || col >= copy.cols) continue;
        *(run_codes *)((uint8_t *)copy.data + source.index / 2) = codes;
        ((uint8_t *)copy.scales)[mx_scale_index(&p.y, &copy, row, col)] = scale;
    }
}

template <tfan_dtype T, bool STOCHASTIC>
static __global__ void __launch_bounds__(QUANT_THREADS, 4) quantize_mxfp4(
    KERNEL_ARGS(quantize_args) a) {
    __shared__ group_maxima<T> maxima;
    const tfan_quantize_params &p = a.job.p;
    const corner tile = corner_of(a, blockIdx.x);
    pdl_wait();
    pdl_launch_dependents();
    /* The last band may have tiles to spare. */
    if (tile.row >= p.y.plain.rows && tile.row >= p.y.transposed.cols) return;
    const uint64_t seed = STOCHASTIC ? *p.seed : 0;
    const uint32_t mine = stage_tile<T, MX_BLOCK>(a, tile, p.y.scaling == TFAN_PER_TILE);
    if (p.y.scaling == TFAN_PER_TILE) {
        constexpr int BLOCK_PACKETS = MX_BLOCK / PACKET<T>;
        const uint32_t largest = lane_reduction<MAX>(mine, BLOCK_PACKETS);
        if (my_packet<T>() % BLOCK_PACKETS == 0)
            maxima[my_row_group<T>()][my_packet<T>() / BLOCK_PACKETS] = largest;
    }
    __syncthreads();
    if (p.y.plain.scales) write_copy<T, false, STOCHASTIC>(a.job, tile, seed, maxima);
    if (p.y.transposed.scales) write_copy<T, true, STOCHASTIC>(a.job, tile, seed, maxima);
}

#define BY_ROUNDING(T)                                                                             \
    {(const void *)quantize_mxfp4<T, false>, (const void *)quantize_mxfp4<T, true>}

const void *const quantize_mxfp4_kernels[][2] = {BY_ROUNDING(TFAN_F32), BY_ROUNDING(TFAN_BF16),
                                                 BY_ROUNDING(TFAN_F16)};
