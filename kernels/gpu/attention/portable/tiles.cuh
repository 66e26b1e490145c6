/* Tiles in shared memory: copying them in and out, and multiplying them. */
#pragma once

#include "gpu/attention/elements.cuh"
#include "gpu/common/cores.cuh"
#include "gpu/ptx/compiler.cuh"

/* The padding puts the same column of eight neighbouring rows into different banks. */
template <int R, int C> struct __align__(16) shared_tile {
    static constexpr int ROWS = R, COLUMNS = C, PITCH = C + 8;
    uint16_t at[R][PITCH];
};

/* ---- Copies, which all THREADS of a block make together, 16 bytes at a time ---- */

template <int THREADS, typename Tile> struct tile_copy {
    static constexpr int ROW_CHUNKS = Tile::COLUMNS / 8, ROWS_AT_ONCE = THREADS / ROW_CHUNKS,
                         CHUNKS = Tile::ROWS / ROWS_AT_ONCE;
    static_assert(Tile::ROWS % ROWS_AT_ONCE == 0, "every thread takes as many");
    chunk_in_flight chunks[CHUNKS];
};

/* Calls visit(number, in the tile, in global memory, whether that exists) for each of the thread's
 * chunks. */
template <int THREADS, typename Tile, typename Visit>
DEVICE_FN void for_own_chunks(Tile *tile, global_rows rows, Visit visit) {
    using Copy = tile_copy<THREADS, Tile>;
    const unsigned thread = opaque_thread_index();
    const int row = (int)(thread / Copy::ROW_CHUNKS), column = (int)(thread % Copy::ROW_CHUNKS * 8);
    const int rows_left = column < rows.columns ? rows.rows - row : 0;
    uint16_t *place = rows.first + (row * rows.stride + column);
#pragma unroll
    for (int number = 0; number < Copy::CHUNKS; number++, place += Copy::ROWS_AT_ONCE * rows.stride)
        visit(number, &tile->at[row + number * Copy::ROWS_AT_ONCE][column], place,
              number * Copy::ROWS_AT_ONCE < rows_left);
}

/* For a visit that has no use for global memory. */
template <typename Tile> DEVICE_FN global_rows no_rows(Tile *tile) {
    return {tile->at[0], 0, 0, 0};
}

/* Nobody may use the tile until finish_copy and a barrier. What `from` lacks becomes 0. */
template <int THREADS, typename Tile>
DEVICE_FN void start_copy(tile_copy<THREADS, Tile> *copy, Tile *to, global_rows from) {
    for_own_chunks<THREADS>(to, from,
                            [&](int number, uint16_t *shared, uint16_t *global, bool exists) {
                                start_chunk(&copy->chunks[number], shared, global, exists);
                            });
}

template <int THREADS, typename Tile>
DEVICE_FN void finish_copy(const tile_copy<THREADS, Tile> *copy, Tile *to) {
    for_own_chunks<THREADS>(to, no_rows(to), [&](int number, uint16_t *shared, uint16_t *, bool) {
        land_chunk(&copy->chunks[number], shared);
    });
    cp_async_wait_all();
}

/* All reads go first, so that they do not wait for each other behind the stores' branches. */
template <int THREADS, typename Tile> DEVICE_FN void store_tile(global_rows to, Tile *from) {
    chunk_bits chunks[tile_copy<THREADS, Tile>::CHUNKS];
    for_own_chunks<THREADS>(from, no_rows(from),
                            [&](int number, uint16_t *shared, uint16_t *, bool) {
                                chunks[number] = *(const chunk_bits *)shared;
                            });
    for_own_chunks<THREADS>(from, to, [&](int number, uint16_t *, uint16_t *global, bool exists) {
        if (exists) *(chunk_bits *)global = chunks[number];
    });
}

/* ---- Products ---- */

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

/* Rounds the patch, times `factor`, into its place in a tile. */
template <tfan_dtype T, typename Patch, typename Tile>
DEVICE_FN void stage(Tile *to, const Patch &sums, float factor = 1) {
    uint16_t *first = &to->at[first_row(sums) + thread_row()][first_column(sums) + thread_column()];
#pragma unroll
    for (int strip = 0; strip < Patch::STRIPS; strip++)
#pragma unroll
        for (int i = 0; i < Patch::COUNT; i += 2)
            *(uint32_t *)(first + (16 * strip + 8 * register_half(i)) * Tile::PITCH +
                          register_column(i)) =
                pack_pair<T>(factor * sums.strips[strip][i], factor * sums.strips[strip][i + 1]);
}

/* ---- Sums in fp32 scratch, which holds squares by rows, each in the order of its registers ----
 */

/* Calls visit(registers, their place) for each ATOMIC_FLOATS of a patch of a matrix. */
template <typename Patch, typename Float, typename Visit>
DEVICE_FN void for_scratch_places(Patch &sums, Float *matrix, int width, Visit visit) {
    Float *first =
        matrix + (first_row(sums) * width + first_column(sums) * 16 + lane_index() * ATOMIC_FLOATS);
#pragma unroll
    for (int strip = 0; strip < Patch::STRIPS; strip++, first += 16 * width)
#pragma unroll
        for (int i = 0; i < Patch::COUNT; i += ATOMIC_FLOATS)
            visit(&sums.strips[strip][i], first + i * LANES);
}

/* For loads and stores of that many. */
struct __align__(4 * ATOMIC_FLOATS) float_run {
    float at[ATOMIC_FLOATS];
};
