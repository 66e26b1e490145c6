/* Products of tiles in shared memory, whose sums the warps of a block divide into patches. */
#pragma once

#include "cores.cuh"

/* The padding puts the same column of eight neighbouring rows into different banks. */
template <int R, int C> struct __align__(16) shared_tile {
    static constexpr int ROWS = R, COLUMNS = C, PITCH = C + 8;
    uint16_t at[R][PITCH];
};

/* Warps that share a matrix take the squarest patches, which need the fewest operands. */
constexpr int warps_down(int rows, int columns, int warps) {
    int down = 1;
    while (down < warps && rows / down > 16 &&
           (columns * down / warps < 16 || rows / down > 2 * columns * down / warps))
        down *= 2;
    return down;
}

/* A warp's share of a matrix of sums, which WARPS warps divide, DOWN of them along its height. */
template <int ALL_ROWS, int ALL_COLUMNS, int WARPS,
          int DOWN = warps_down(ALL_ROWS, ALL_COLUMNS, WARPS)>
struct patch {
    static constexpr int WARPS_DOWN = DOWN, ROWS = ALL_ROWS / DOWN,
                         COLUMNS = ALL_COLUMNS / (WARPS / DOWN);
    static constexpr int STRIPS = ROWS / 16, SQUARES = COLUMNS / 16,
                         COUNT = SQUARES * SQUARE_REGISTERS;
    static_assert(STRIPS > 0 && SQUARES > 0, "too many warps for this matrix");
    float strips[STRIPS][COUNT];
};

template <typename Patch> DEVICE_FN int first_row(const Patch &) {
    return warp_index() % Patch::WARPS_DOWN * Patch::ROWS;
}

template <typename Patch> DEVICE_FN int first_column(const Patch &) {
    return warp_index() / Patch::WARPS_DOWN * Patch::COLUMNS;
}

template <operand_side SIDE, bool TRANSPOSED, typename Tile>
DEVICE_FN void load_square(uint32_t *pairs, const Tile *tile, int outer, int depth) {
    load_operand<SIDE, TRANSPOSED>(
        pairs, TRANSPOSED ? &tile->at[depth][outer] : &tile->at[outer][depth], Tile::PITCH);
}

/* One step of 16 along the depth, whose left operands the caller has. */
template <tfan_dtype T, bool TRANSPOSED, typename Patch, typename Tile>
DEVICE_FN void add_step(Patch &sums, const uint32_t (&left)[Patch::STRIPS][SQUARE_PAIRS],
                        const Tile *right, int depth) {
#pragma unroll
    for (int square = 0; square < Patch::SQUARES; square++) {
        uint32_t pairs[SQUARE_PAIRS];
        load_square<RIGHT, TRANSPOSED>(pairs, right, first_column(sums) + 16 * square, depth);
#pragma unroll
        for (int strip = 0; strip < Patch::STRIPS; strip++)
            multiply_add<T>(&sums.strips[strip][square * SQUARE_REGISTERS], left[strip], pairs);
    }
}

/* The warp's patch of left . transpose(right), where a TRANSPOSED tile counts as its transpose.
 * Each step along the depth calls beside(step, steps). */
template <tfan_dtype T, bool LEFT_TRANSPOSED, bool RIGHT_TRANSPOSED, typename Patch, typename Left,
          typename Right, typename Beside>
DEVICE_FN void add_product(Patch &sums, const Left *left, const Right *right, Beside beside) {
    constexpr int STEPS = (LEFT_TRANSPOSED ? Left::ROWS : Left::COLUMNS) / 16;
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
        uint32_t pairs[Patch::STRIPS][SQUARE_PAIRS];
#pragma unroll
        for (int strip = 0; strip < Patch::STRIPS; strip++)
            load_square<LEFT, LEFT_TRANSPOSED>(pairs[strip], left, first_row(sums) + 16 * strip,
                                               16 * step);
        add_step<T, RIGHT_TRANSPOSED>(sums, pairs, right, 16 * step);
        beside(step, STEPS);
    }
}

template <tfan_dtype T, bool LEFT_TRANSPOSED, bool RIGHT_TRANSPOSED, typename Patch, typename Left,
          typename Right>
DEVICE_FN void add_product(Patch &sums, const Left *left, const Right *right) {
    add_product<T, LEFT_TRANSPOSED, RIGHT_TRANSPOSED>(sums, left, right, [](int, int) {});
}
