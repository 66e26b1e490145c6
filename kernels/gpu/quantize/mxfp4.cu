/* Quantises to MXFP4. A block takes one tile, and a run is one block of 32. */
#include "staging.cuh"

enum { LINE_RUNS = QUANT_TILE / MX_BLOCK };

#define EACH_NIBBLE(value) (0x11111111u * (value))

/* `sizes` has nibbles from 0 to 8, and `signs` the sign at the top of each. */
DEVICE_FN uint32_t saturated_codes(uint32_t sizes, uint32_t signs) {
    return (sizes - (sizes >> 3 & EACH_NIBBLE(1))) | (signs & EACH_NIBBLE(8));
}

/* e2m1_encode() of eight values times `factor`, a power of two that leaves them below 8.
 *
 * The code of v is the least of 2v, v + 2 and v / 2 + 4, rounded. Each is formed in the last bits
 * of a float whose last bit is worth 1/2, so one fused multiply-add scales, offsets and rounds. */
DEVICE_FN uint32_t encode_eight(const float *values, float factor) {
    const float rounder = 0x1p22f;
    uint32_t sizes = 0, signs = 0;
    UNROLL for (int i = 7; i >= 0; i--) {
        const float size = fabsf(values[i]);
        const uint32_t small = f32_bits(fmaf(size, factor, rounder));
        const uint32_t middle = f32_bits(fmaf(size, 0.5f * factor, rounder + 1));
        const uint32_t large = f32_bits(fmaf(size, 0.25f * factor, rounder + 2));
        sizes = sizes * 16 + min(min(small, middle), large);
        signs = signs << 4 | f32_bits(values[i]) >> 28;
    }
    return saturated_codes(sizes - EACH_NIBBLE(f32_bits(rounder)), signs);
}

/* Likewise e2m1_encode_stochastic(), with a byte of `draws` for each value.
 *
 * As fp16, v * 2^-14 has v's code in bits 9 to 11, and below them the way to the next code. */
DEVICE_FN uint32_t encode_eight(const float *values, float factor, const uint32_t *draws) {
    const float shrink = factor * 0x1p-14f;
    uint32_t top_bytes[2]; /* of the even values and of the odd */
    UNROLL for (int odd = 0; odd < 2; odd++) {
        uint32_t pairs[2];
        UNROLL for (int i = 0; i < 2; i++) {
            const uint32_t doubled = (odd ? draws[i] >> 7 : draws[i] << 1) & 0x01FE01FEu;
            const float *first = values + 4 * i + odd;
            pairs[i] =
                truncate_to_f16_pair(first[0] * shrink, first[2] * shrink) + doubled + 0x10001u;
        }
        top_bytes[odd] = __byte_perm(pairs[0], pairs[1], 0x7531);
    }
    const uint32_t low = 0x0F0F0F0Fu;
    return saturated_codes((top_bytes[0] >> 1 & low) | (top_bytes[1] << 3 & ~low),
                           (top_bytes[0] >> 4 & low) | (top_bytes[1] & ~low));
}

template <tfan_dtype T> DEVICE_FN void rotate(float (&values)[MX_BLOCK]) {
    /* A quarter of a 16-bit value is exact, so that product may be fused into the first sums. */
    UNROLL for (float &value : values)
        value = T == TFAN_F32 ? __fmul_rn(value, 0.25f) : value * 0.25f;
    hadamard_butterflies(values);
    hadamard_butterflies(values + HADAMARD_SIZE);
}

/* The maximum of each row group's part of each block. */
template <tfan_dtype T> using group_maxima = uint32_t[ROW_GROUPS<T>][LINE_RUNS];

/* Of the 32 x 32 square that is `down` and `across` such squares into the tile. */
template <tfan_dtype T>
DEVICE_FN float square_amax(const group_maxima<T> &maxima, int down, int across) {
    constexpr int GROUPS = MX_BLOCK / THREAD_ROWS<T>;
    uint32_t largest = 0;
    UNROLL for (int i = 0; i < GROUPS; i++)
        largest = max(largest, maxima[down * GROUPS + i][across]);
    return f32_from_bits(largest);
}

template <tfan_dtype T, bool TRANSPOSED>
DEVICE_FN void write_copy(const quantize_job &job, corner tile, uint64_t seed,
                          const group_maxima<T> &maxima) {
    const tfan_quantize_params &p = job.p;
    const copy_tile part = part_of<TRANSPOSED>(p, tile);
    const int run = (int)(threadIdx.x % LINE_RUNS);
    if (run * MX_BLOCK >= part.cols) return;
    NO_UNROLL for (int line = (int)(threadIdx.x / LINE_RUNS); line < part.rows;
                    line += QUANT_THREADS / LINE_RUNS) {
        float values[MX_BLOCK];
        read_run<T, TRANSPOSED>(values, line, run);
        if (part.copy->hadamard) rotate<T>(values);
        const float amax = p.scaling == TFAN_PER_BLOCK ? run_amax(values)
                           : TRANSPOSED ? square_amax<T>(maxima, run, line / MX_BLOCK)
                                        : square_amax<T>(maxima, line / MX_BLOCK, run);
        const uint8_t scale = e8m0_scale(p.scale_rule, amax);
        const float factor = e8m0_reciprocal(scale);
        const uint64_t row = part.row + line, col = part.col + run * MX_BLOCK;
        const uint64_t index = row * part.copy->cols + col;

        run_codes codes = {};
        if (scale != E8M0_NAN && p.seed) {
            UNROLL for (int i = 0; i < MX_BLOCK; i += DRAWS_PER_COUNTER) {
                const random_words draws =
                    rounding_draws(seed, TRANSPOSED != job.exchanged, index | i);
                codes.words[i / 8] = encode_eight(values + i, factor, draws.word);
                codes.words[i / 8 + 1] = encode_eight(values + i + 8, factor, draws.word + 2);
            }
        } else if (scale != E8M0_NAN) {
            UNROLL for (int i = 0; i < MX_BLOCK; i += 8)
                codes.words[i / 8] = encode_eight(values + i, factor);
        }
        *(run_codes *)((uint8_t *)part.copy->data + index / 2) = codes;
        ((uint8_t *)part.copy->scales)[mx_scale_index(&p, part.copy, row, col)] = scale;
    }
}

template <tfan_dtype T>
static __global__ void __launch_bounds__(QUANT_THREADS, 4) quantize_mxfp4(
    KERNEL_ARGS(quantize_args) a) {
    __shared__ group_maxima<T> maxima;
    const tfan_quantize_params &p = a.job.p;
    const corner tile = corner_of(a, blockIdx.x);
    const uint64_t seed = p.seed ? *p.seed : 0;
    const uint32_t mine = stage_tile<T>(a, tile, p.scaling == TFAN_PER_TILE);
    if (p.scaling == TFAN_PER_TILE) {
        constexpr int BLOCK_PACKETS = MX_BLOCK / PACKET<T>;
        const uint32_t largest = largest_of_lanes<BLOCK_PACKETS>(mine);
        if (my_packet<T>() % BLOCK_PACKETS == 0)
            maxima[my_row_group<T>()][my_packet<T>() / BLOCK_PACKETS] = largest;
    }
    __syncthreads();
    if (p.plain.scales) write_copy<T, false>(a.job, tile, seed, maxima);
    if (p.transposed.scales) write_copy<T, true>(a.job, tile, seed, maxima);
}

const void *const quantize_mxfp4_kernels[] = BY_DTYPE(quantize_mxfp4);
