/* Grouped products on any GPU. A block sums one tile of c, and loads each step of depth during the
 * products of the step before. Those are the tensor cores', except in fp32. */
#include "panels.cuh"
#include "results.cuh"

/* AMD's loads wait in registers, and one stage leaves room there for several blocks. */
enum { STAGES = LANES == 32 ? 2 : 1 };

template <typename A, typename B> struct gemm_stage {
    typename A::Tile a;
    typename B::Tile b;
    float scales[FACTORS][GEMM_TILE]; /* FP8's */
};

template <typename A, typename B> struct gemm_memory {
    union {
        gemm_stage<A, B> stages[STAGES];
        staged_strips results;
    };
    uint16_t widened[FACTORS][FP8_CODES];
};

/* Calls visit(strip, register, its row in the tile, its column) for each of the thread's sums. */
template <typename Visit> DEVICE_FN void for_own_sums(const tile_sums &sums, Visit visit) {
    const int row = first_row(sums) + thread_row(), column = first_column(sums) + thread_column();
    UNROLL for (int strip = 0; strip < tile_sums::STRIPS; strip++) {
        UNROLL for (int i = 0; i < tile_sums::COUNT; i++)
            visit(strip, i, row + 16 * strip + 8 * register_half(i), column + register_column(i));
    }
}

template <typename Reader>
DEVICE_FN float float_at(const typename Reader::Tile *tile, int row, int depth) {
    const float *line = (const float *)tile->at[Reader::HAS_ROWS ? row : depth];
    return line[Reader::HAS_ROWS ? depth : row];
}

template <tfan_dtype T, typename A, typename B>
DEVICE_FN void multiply_stage(tile_sums &sums, const gemm_stage<A, B> *stage) {
    if constexpr (T == TFAN_F32) {
#pragma unroll 1
        for (int depth = 0; depth < A::DEPTH; depth++) {
            for_own_sums(sums, [&](int strip, int i, int row, int column) {
                sums.strips[strip][i] =
                    fmaf(float_at<A>(&stage->a, row, depth), float_at<B>(&stage->b, column, depth),
                         sums.strips[strip][i]);
            });
        }
    } else {
        add_product<T, !A::HAS_ROWS, !B::HAS_ROWS>(sums, &stage->a, &stage->b);
    }
}

/* FP8 and fp32 sum each block of depth apart: FP8 for its scales, and fp32 for accuracy. */
template <tfan_dtype T, bool FP8> constexpr bool SUMS_BLOCKS = FP8 || T == TFAN_F32;

template <tfan_dtype T, bool FP8, bool A_BY_ROWS, bool B_BY_ROWS>
static __global__ void __launch_bounds__(GEMM_THREADS, (SUMS_BLOCKS<T, FP8> ? 1 : 2))
    portable_gemm(KERNEL_ARGS(tfan_gemm_params) p) {
    using A = panel_reader<T, FP8, A_BY_ROWS>;
    using B = panel_reader<T, FP8, B_BY_ROWS>;
    auto *memory = (gemm_memory<A, B> *)block_shared_memory();
    pdl_wait();
    pdl_launch_dependents();
    const gemm_tile tile = gemm_tile_at(&p, blockIdx.x);
    if (tile.rows[FACTOR_A].count == 0) return;
    const int steps = (tile.depth.count + A::DEPTH - 1) / A::DEPTH;

    /* In FP8 a thread fetches the scales of one row of one factor. */
    static_assert(GEMM_THREADS == FACTORS * GEMM_TILE && GEMM_THREADS == (int)FP8_CODES);
    const int own_side = (int)(threadIdx.x / GEMM_TILE), own_row = (int)(threadIdx.x % GEMM_TILE);
    row_scales own_scales = {};
    if (FP8 && steps > 0) {
        own_scales = own_side == FACTOR_A ? scales_of_row(&p, FACTOR_A, &tile, own_row)
                                          : scales_of_row(&p, FACTOR_B, &tile, own_row);
        const uint8_t code = threadIdx.x;
        memory->widened[FACTOR_A][code] = f32_bits(fp8_decode(p.a.format, code)) >> 16;
        memory->widened[FACTOR_B][code] = f32_bits(fp8_decode(p.b.format, code)) >> 16;
        __syncthreads();
    }

    A a = open_panel<A>(&p, FACTOR_A, &tile);
    B b = open_panel<B>(&p, FACTOR_B, &tile);
    tile_sums sums = {}, block_sums = {};
    /* A turn loads one step and multiplies the one before. */
#pragma unroll 1
    for (int step = 0; step <= steps; step++) {
        gemm_stage<A, B> *next = &memory->stages[step % STAGES];
        const gemm_stage<A, B> *ready = &memory->stages[(step + 1) % STAGES];
        typename A::Chunks a_chunks = {};
        typename B::Chunks b_chunks = {};
        float scale = 0;
        if (step < steps) {
            start_step(&a, a_chunks, &next->a, step);
            start_step(&b, b_chunks, &next->b, step);
            if (FP8) scale = scale_of_block(own_scales, step / A::BLOCK_STEPS);
        }
        if (step > 0) multiply_stage<T>(SUMS_BLOCKS<T, FP8> ? block_sums : sums, ready);
        if (SUMS_BLOCKS<T, FP8> && step > 0 && (step % A::BLOCK_STEPS == 0 || step == steps)) {
            for_own_sums(sums, [&](int strip, int i, int row, int column) {
                const float factor =
                    FP8 ? ready->scales[FACTOR_A][row] * ready->scales[FACTOR_B][column] : 1;
                sums.strips[strip][i] =
                    fmaf(block_sums.strips[strip][i], factor, sums.strips[strip][i]);
            });
            block_sums = {};
        }
        if (STAGES == 1) __syncthreads();
        if (step < steps) {
            if constexpr (FP8) {
                finish_fp8_step<A>(a_chunks, &next->a, memory->widened[FACTOR_A]);
                finish_fp8_step<B>(b_chunks, &next->b, memory->widened[FACTOR_B]);
                next->scales[own_side][own_row] = scale;
            } else {
                finish_step(&a, a_chunks, &next->a, step);
                finish_step(&b, b_chunks, &next->b, step);
                cp_async_wait_all();
            }
        }
        __syncthreads();
    }
    store_sums(&p, tile, sums, &memory->results);
}

template <tfan_dtype T, bool FP8, bool A_BY_ROWS, bool B_BY_ROWS>
constexpr int SHARED_BYTES =
    sizeof(gemm_memory<panel_reader<T, FP8, A_BY_ROWS>, panel_reader<T, FP8, B_BY_ROWS>>);

#define VARIANT(T, FP8, A_BY_ROWS, B_BY_ROWS)                                                      \
    {(const void *)portable_gemm<T, FP8, A_BY_ROWS, B_BY_ROWS>,                                    \
     SHARED_BYTES<T, FP8, A_BY_ROWS, B_BY_ROWS>}
#define BY_LINES(T)                                                                                \
    {VARIANT(T, false, false, false), VARIANT(T, false, true, false), VARIANT(T, false, true, true)}

const gemm_variant gemm_variants[][FACTORS + 1] = {BY_LINES(TFAN_F32), BY_LINES(TFAN_BF16),
                                                   BY_LINES(TFAN_F16)};
const gemm_variant gemm_fp8_variant = VARIANT(TFAN_BF16, true, true, true);
