/* A GEMM block's shared memory, and what its warps say to each other through it. */
#pragma once

#include "gpu/common/strip.cuh"
#include "gpu/ptx/cluster.cuh"
#include "gpu/sm90/descriptors.cuh"
#include "gpu/sm90/pipeline.cuh"
#include "kernels.h"

enum {
    PANEL_BYTES = PANEL_ROWS * PANEL_ROW_BYTES,
    A_PANELS = TILE_ROWS / PANEL_ROWS,
    B_PANELS = TILE_COLS / PANEL_ROWS,
    PRODUCER_WARPS = WARPGROUP / LANES,
    CONSUMERS = 2,
    WARP_ROWS = 16,
    CONSUMER_WARPS = CONSUMERS * PANEL_ROWS / WARP_ROWS,
    ROUND_PANELS = 2,
    /* Each tile has a step, so no warp is as many tiles behind the scheduler. */
    TILE_SLOTS = 8,
};

template <gemm_kind KIND> constexpr bool IS_FP8 = KIND >= GEMM_FP8;
template <gemm_kind KIND> constexpr int STEP_DEPTH = PANEL_ROW_BYTES / (IS_FP8<KIND> ? 1 : 2);

struct alignas(16) gemm_tile {
    int group, row, col;
    int rows;       /* 0 in a block that only keeps in step with its peer */
    int steps;      /* 0 after the last tile */
    int shared;     /* the factor that the peer needs too, or FACTORS */
    row_span depth; /* if it is empty, the one step has zeros */
};

template <gemm_kind KIND> struct gemm_shared {
    static constexpr int STAGES = KIND == GEMM_FP8_BLOCKS ? 3 : 4, ROUNDS = STAGES == 3 ? 2 : 1;

    uint8_t panels[STAGES][A_PANELS + B_PANELS][PANEL_BYTES];
    uint8_t rounds[CONSUMERS][ROUNDS][ROUND_PANELS][PANEL_BYTES];
    struct {
        float a[TILE_ROWS], b[KIND == GEMM_FP8_BLOCKS ? (int)TILE_COLS : (int)B_PANELS];
    } scales[STAGES];
    gemm_tile tiles[TILE_SLOTS];
    mbarrier published[TILE_SLOTS];
    /* A stage is empty once the consumers of both blocks have released it. */
    pipeline<STAGES> steps;
};

template <gemm_kind KIND> DEVICE_FN gemm_shared<KIND> *shared_of() {
    static_assert(sizeof(gemm_shared<KIND>) <= SM90_SHARED_BYTES, "the tiles exceed shared memory");
    return (gemm_shared<KIND> *)block_shared_memory();
}

DEVICE_FN int block_rank() { return (int)blockIdx.x % GEMM_CLUSTER; }

/* Waits for the block's tile of that number. */
template <gemm_kind KIND> DEVICE_FN const gemm_tile *await_tile(uint32_t number) {
    gemm_shared<KIND> *s = shared_of<KIND>();
    mbarrier_wait(&s->published[number % TILE_SLOTS], number / TILE_SLOTS % 2);
    return &s->tiles[number % TILE_SLOTS];
}

template <gemm_kind KIND> DEVICE_FN bool is_ragged_in_k(const gemm_args *a) {
    return KIND == GEMM_FP8 ? a->ragged == TFAN_RAGGED_K : KIND != GEMM_RAGGED_M;
}

template <gemm_kind KIND> DEVICE_FN bool gathers(const gemm_args *a) {
    return KIND != GEMM_FP8_BLOCKS && a->gather.sources;
}

/* Whether the producer's threads fill a part of each stage, with cp.async. */
template <gemm_kind KIND> DEVICE_FN bool threads_copy(const gemm_args *a) {
    return IS_FP8<KIND> || gathers<KIND>(a);
}

/* Of a. A tile with no more than 64 rows leaves out the second. */
DEVICE_FN int panels_of_a(const gemm_tile &tile) {
    return (tile.rows + PANEL_ROWS - 1) / PANEL_ROWS;
}

/* Whether the second half of the tile at `col` lies past b's end, and is left out. */
template <gemm_kind KIND> DEVICE_FN bool is_narrow(const gemm_args *a, int col) {
    return !IS_FP8<KIND> && col + a->half_step >= a->n;
}

/* GEMM_RAGGED_K's steps end with the group, so the first may start before it. */
DEVICE_FN int first_of_step(const gemm_tile &tile, int step) {
    return tile.depth.first + tile.depth.count - (tile.steps - step) * PANEL_ROWS;
}

/* The number of the first FP8 step's block of scales, and ragged in K of its band. */
template <gemm_kind KIND> DEVICE_FN int first_block(const gemm_args *a, const gemm_tile &tile) {
    return is_ragged_in_k<KIND>(a) ? first_band(tile.depth, tile.group) : 0;
}

/* The GLU's backward has h brought through the pipeline, in a step for each panel of columns. */
template <gemm_kind KIND> DEVICE_FN int epilogue_steps(const gemm_args *a) {
    return KIND == GEMM_RAGGED_M && a->epilogue == EPILOGUE_GLU_BWD ? B_PANELS : 0;
}

/* The row of b for a column of the tile that starts at `col`. */
DEVICE_FN int row_of_b(const gemm_args *a, int col, int column) {
    return col + column % HALF_COLS + column / HALF_COLS * a->half_step;
}

/* Where GEMM_FP8_BLOCKS keeps a column's scale: a lane's four of each 16 lie together. */
DEVICE_FN int scale_place(int column) {
    return column / 16 * 16 + column % 8 / 2 * 4 + column % 16 / 8 * 2 + column % 2;
}
