/* Products of bfloat16 pairs, by AVX-512's dot products or by AMX's tiles. Both sum in fp32, and
 * take subnormal numbers for 0. */
#include "paths.h"

#ifdef X86_PATHS
#include <immintrin.h>

BEGIN_TARGET("avx512f,avx512dq,avx512bw,avx512vl,avx512bf16,amx-tile,amx-bf16")
#define LANES 16
#define BLOCK_VECTORS 4
#define PER_WORD 2
#include "vector/product.h"

static inline floats broadcast(float value) { return _mm512_set1_ps(value); }

static inline floats add_products(floats a, floats b, floats sum) {
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
}

/* The sixteen bfloat16 of `first`, then those of `second`. */
static inline floats round_both(floats first, floats second) {
    return (floats)_mm512_cvtne2ps_pbh(second, first);
}

/* Word i gets the bfloat16 numbered i and 16 + i. */
static inline floats pair_halves(floats halves) {
    const lane_bits i = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (floats)_mm512_permutexvar_epi16((__m512i)(i | (i + 16) << 16), (__m512i)halves);
}

static void pair_rows(float *to, const float *from, int64_t pitch, int rows, int columns) {
    for (int row = 0; row < rows; row += 2, to += pitch, from += 2 * pitch) {
        for (int column = 0; column < columns; column += LANES) {
            const __m512 upper = _mm512_castps256_ps512(_mm256_loadu_ps(from + column / 2));
            const __m256 lower = _mm256_loadu_ps(from + pitch + column / 2);
            store(to + column, pair_halves(_mm512_insertf32x8(upper, lower, 1)));
        }
    }
}

static void round_across(float *to, const float *from, int64_t pitch, int rows, int columns) {
    for (int row = 0; row < rows; row++, to += pitch, from += pitch)
        for (int column = 0; column < columns; column += 2 * LANES)
            store(to + column / 2, round_both(load(from + column), load(from + column + LANES)));
}

static void round_down(float *to, const float *from, int64_t pitch, int rows, int columns) {
    for (int row = 0; row < rows; row += 2, to += pitch, from += 2 * pitch)
        for (int column = 0; column < columns; column += LANES)
            store(to + column,
                  pair_halves(round_both(load(from + column), load(from + pitch + column))));
}

/* ---- AMX: eight registers, each of 16 x 16 words ---- */

/* gcc's intrinsics for these do not tell it which memory they read. */
#define BARRIER() __asm__ volatile("" ::: "memory")

static void claim_tiles(void) {
    static const struct {
        uint8_t palette, reserved[15];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    } shapes = {1, {0}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    _tile_loadconfig(&shapes);
}

static void release_tiles(void) { _tile_release(); }

/* Registers 0 to 3 hold 32 x 32 sums, 4 and 5 their rows of a, and 6 and 7 their columns of b. */
static inline void multiply_tiles(tile_product p, int row, int column) {
    const int64_t pitch_bytes = p.pitch * 4, a_bytes = p.a.row_step * 4;
    float *upper = p.c + row * p.pitch + column, *lower = upper + LANES * p.pitch;
    if (p.accumulate) {
        _tile_loadd(0, upper, pitch_bytes);
        _tile_loadd(1, upper + LANES, pitch_bytes);
        _tile_loadd(2, lower, pitch_bytes);
        _tile_loadd(3, lower + LANES, pitch_bytes);
    } else {
        _tile_zero(0);
        _tile_zero(1);
        _tile_zero(2);
        _tile_zero(3);
    }
    for (int word = 0; word * PER_WORD < p.depth; word += LANES) {
        const float *a = p.a.words + row * p.a.row_step + word, *b = p.b + word * p.pitch + column;
        _tile_loadd(4, a, a_bytes);
        _tile_loadd(6, b, pitch_bytes);
        _tile_dpbf16ps(0, 4, 6);
        _tile_loadd(7, b + LANES, pitch_bytes);
        _tile_dpbf16ps(1, 4, 7);
        _tile_loadd(5, a + LANES * p.a.row_step, a_bytes);
        _tile_dpbf16ps(2, 5, 6);
        _tile_dpbf16ps(3, 5, 7);
    }
    _tile_stored(0, upper, pitch_bytes);
    _tile_stored(1, upper + LANES, pitch_bytes);
    _tile_stored(2, lower, pitch_bytes);
    _tile_stored(3, lower + LANES, pitch_bytes);
}

static void amx_product(const tile_product *product) {
    const tile_product p = *product;
    BARRIER();
    for (int row = 0; row < p.rows; row += TILE_STEP)
        for (int column = 0; column < p.columns; column += TILE_STEP)
            multiply_tiles(p, row, column);
}
END_TARGET

const pair_kernels avx512_bf16_kernels = {product, pair_rows, round_across, round_down, NULL, NULL};
const pair_kernels amx_kernels = {amx_product, pair_rows,   round_across,
                                  round_down,  claim_tiles, release_tiles};
#endif
