/* Attention's tiles in shared memory: copying them in and out, and storing a patch's sums. */
#pragma once

#include "gpu/attention/elements.cuh"
#include "gpu/common/patch.cuh"
#include "gpu/ptx/compiler.cuh"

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
