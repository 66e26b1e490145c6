/* The warpgroup that fills the pipeline. One thread of its first warp starts the TMA loads. Of a
 * factor that both blocks need, it loads every other panel, to both. Hopper's TMA cannot gather, so
 * all four warps copy gathered rows with cp.async, and FP8's scales too. */
#pragma once

#include "schedule.cuh"

enum {
    ROW_THREADS = PANEL_ROW_BYTES / 16,
    COPY_ROWS = WARPGROUP / ROW_THREADS,
    PANEL_COPIES = PANEL_ROWS / COPY_ROWS,
    SOURCES = A_PANELS * PANEL_COPIES,
    H_LEAD = 12, /* steps between asking L2 for a panel of h and loading it */
};

/* A tile with no more than 64 rows leaves out a's second panel. */
DEVICE_FN int panels_of(const gemm_tile &tile, int side) {
    return side == FACTOR_A ? (int)tiles_along(tile.rows, PANEL_ROWS) : tile.rows ? B_PANELS : 0;
}

DEVICE_FN int start_of_panel(const gemm_args *a, const gemm_tile &tile, int side, int panel) {
    return side == FACTOR_A ? tile.row + panel * PANEL_ROWS
                            : row_of_b(a, tile.col, panel * PANEL_ROWS);
}

/* GEMM_RAGGED_K's steps end with the group, so the first may start before it. */
DEVICE_FN int first_of_step(const gemm_tile &tile, int step) {
    return tile.depth.first + tile.depth.count - (tile.steps - step) * PANEL_ROWS;
}

/* The number of an FP8 step's block of scales, and ragged in K of its band. */
template <gemm_kind KIND>
DEVICE_FN int block_of_step(const gemm_args *a, const gemm_tile &tile, int step) {
    return (is_ragged_in_k<KIND>(a) ? first_band(tile.depth, tile.group) : 0) + step;
}

/* ---- TMA ---- */

struct box_corner {
    int x, y, z;
};

/* For a panel that starts at 0. Outside its tensor, a box has zeros. */
template <gemm_kind KIND>
DEVICE_FN box_corner corner_of_step(const gemm_args *a, const gemm_tile &tile, int side, int step) {
    if (KIND == GEMM_RAGGED_K) {
        const int first = first_of_step(tile, step), position = max(first, tile.depth.first);
        return {0, first - position, position};
    }
    if (tile.depth.count == 0) return {0, 0, -1};
    if (is_ragged_in_k<KIND>(a)) return {0, 0, block_of_step<KIND>(a, tile, step)};
    const int depth = step * STEP_DEPTH<KIND>, matrix = side == FACTOR_B ? tile.group : 0;
    return a->factors[side].is_transposed ? box_corner{0, depth, matrix}
                                          : box_corner{depth, 0, matrix};
}

template <gemm_kind KIND>
DEVICE_FN void load_panels(const gemm_args *a, const gemm_tile &tile, int step, int stage) {
    gemm_shared<KIND> *s = shared_of<KIND>();
    mbarrier *full = &s->steps.full[stage];
    int panels[FACTORS];
    UNROLL for (int side = 0; side < FACTORS; side++)
        panels[side] = a->factors[side].gather ? 0 : panels_of(tile, side);
    mbarrier_arrive_expect_tx(full, (panels[FACTOR_A] + panels[FACTOR_B]) * PANEL_BYTES);
    UNROLL for (int side = 0; side < FACTORS; side++) {
        const gemm_factor &factor = a->factors[side];
        const box_corner at = corner_of_step<KIND>(a, tile, side, step);
        const bool is_shared = tile.shared == side;
        NO_UNROLL for (int panel = is_shared ? block_rank() : 0; panel < panels[side];
                        panel += is_shared ? GEMM_CLUSTER : 1) {
            const uint32_t to = shared_address(s->panels[stage][side * A_PANELS + panel]);
            const int start = start_of_panel(a, tile, side, panel);
            const int x = factor.is_transposed ? start : at.x;
            const int y = factor.is_transposed ? at.y : start;
            if (is_shared) {
                tma_multicast_3d(to, &factor.map, x, y, at.z, full);
            } else {
                tma_load_3d(to, &factor.map, x, y, at.z, full);
            }
        }
    }
}

/* A stage gets the gate's panels, and then up's. */
template <gemm_kind KIND>
DEVICE_FN void load_h(const gemm_args *a, const gemm_tile &tile, int step, int stage) {
    gemm_shared<KIND> *s = shared_of<KIND>();
    const int col = tile.col + step * PANEL_ROWS;
    const int panels = col < a->cols ? panels_of(tile, FACTOR_A) : 0;
    mbarrier_arrive_expect_tx(&s->steps.full[stage], SIDES * panels * PANEL_BYTES);
    NO_UNROLL for (int panel = 0; panel < panels; panel++) {
        UNROLL for (int side = 0; side < SIDES; side++)
            tma_load_3d(shared_address(s->panels[stage][side * A_PANELS + panel]), &a->h, col,
                        tile.row + panel * PANEL_ROWS, side, &s->steps.full[stage]);
    }
}

DEVICE_FN void prefetch_h(const gemm_args *a, const gemm_tile &tile, int step) {
    NO_UNROLL for (int panel = 0; panel < panels_of(tile, FACTOR_A); panel++) {
        UNROLL for (int side = 0; side < SIDES; side++)
            tma_prefetch_3d(&a->h, tile.col + step * PANEL_ROWS, tile.row + panel * PANEL_ROWS,
                            side);
    }
}

/* ---- Gathering. Eight threads copy a panel's row, and each has every 16th. ---- */

DEVICE_FN int first_copied_row() { return (int)(threadIdx.x / ROW_THREADS); }

/* The sources of the thread's rows from `first` on, or -1 outside the span. */
template <int COUNT>
DEVICE_FN void load_sources(int *sources, const int32_t *gather, int first, row_span span) {
    UNROLL for (int i = 0; i < COUNT; i++) {
        const int row = first + first_copied_row() + i * COPY_ROWS;
        sources[i] = (uint32_t)(row - span.first) < (uint32_t)span.count ? gather[row] : -1;
    }
}

/* Of the 128 bytes of each source from `start` on. */
DEVICE_FN void gather_panel(const uint8_t *panel, const gemm_factor &factor, const int *sources,
                            uint32_t start) {
    const uint32_t own = threadIdx.x % ROW_THREADS * 16, byte = start + own;
    const uint32_t to = shared_address(panel) + swizzled(first_copied_row(), (int)own);
    const uint32_t limit = byte < factor.row_bytes ? factor.source_rows : 0;
    UNROLL for (int i = 0; i < PANEL_COPIES; i++)
        cp_async_if<16>((uint32_t)sources[i] < limit, to + i * COPY_ROWS * PANEL_ROW_BYTES,
                        factor.data + byte + (uint64_t)(uint32_t)sources[i] * factor.stride_bytes);
}

/* Ragged in M, a thread's sources stay for all of a tile's steps. */
template <gemm_kind KIND>
DEVICE_FN void gather_rows(const gemm_args *a, const gemm_tile &tile, int step, int stage,
                           const int (&sources)[SOURCES]) {
    UNROLL for (int panel = 0; panel < A_PANELS; panel++)
        if (panel < panels_of(tile, FACTOR_A))
            gather_panel(shared_of<KIND>()->panels[stage][panel], a->factors[FACTOR_A],
                         sources + panel * PANEL_COPIES, step * PANEL_ROW_BYTES);
}

/* Ragged in K, the threads that share a row each hold its sources for another step, and in the
 * second half those for as many steps after that. A load ends only after the copies ahead of it, so
 * with less of a lead few steps would be in flight. */
DEVICE_FN void load_later_sources(const gemm_args *a, const gemm_tile &tile, int step,
                                  int (&sources)[SOURCES]) {
    const int32_t *gather = a->factors[FACTOR_A].gather;
    UNROLL for (int i = 0; i < PANEL_COPIES; i++)
        sources[i] = sources[PANEL_COPIES + i];
    load_sources<PANEL_COPIES>(
        sources + PANEL_COPIES, gather ? gather : a->factors[FACTOR_B].gather,
        first_of_step(tile, step + (int)(threadIdx.x % ROW_THREADS)), tile.depth);
}

template <gemm_kind KIND>
DEVICE_FN void gather_depth(const gemm_args *a, const gemm_tile &tile, int stage,
                            const int (&sources)[PANEL_COPIES]) {
    UNROLL for (int side = 0; side < FACTORS; side++) {
        if (!a->factors[side].gather) continue;
        UNROLL for (int panel = 0; panel < (side == FACTOR_A ? A_PANELS : B_PANELS); panel++)
            if (panel < panels_of(tile, side))
                gather_panel(shared_of<KIND>()->panels[stage][side * A_PANELS + panel],
                             a->factors[side], sources, 2u * start_of_panel(a, tile, side, panel));
    }
}

/* ---- Scales. Those that are left out are 0. ---- */

/* The row of a's data whose scales the thread copies, or -1. */
DEVICE_FN int scaled_row(const gemm_args *a, const gemm_tile &tile) {
    const gemm_factor &factor = a->factors[FACTOR_A];
    const int row = tile.row + (int)threadIdx.x;
    if ((int)threadIdx.x >= tile.rows) return -1;
    return !factor.gather                                      ? row
           : (uint32_t)factor.gather[row] < factor.source_rows ? factor.gather[row]
                                                               : -1;
}

template <gemm_kind KIND>
DEVICE_FN void copy_scales(const gemm_args *a, const gemm_tile &tile, int step, int stage,
                           int a_row) {
    auto *scales = &shared_of<KIND>()->scales[stage];
    const int thread = (int)threadIdx.x, block = block_of_step<KIND>(a, tile, step);
    const auto copy = [&](float *to, const gemm_factor &factor, int row, bool wanted) {
        const uint32_t index = (uint32_t)tile.group * factor.by_group +
                               (uint32_t)row * factor.by_row + (uint32_t)block * factor.by_block;
        cp_async_if<4>(wanted && tile.depth.count > 0, shared_address(to), factor.scales + index);
    };
    copy(&scales->a[thread], a->factors[FACTOR_A], a_row, a_row >= 0);
    if (KIND == GEMM_FP8_BLOCKS) {
        UNROLL for (int half = 0; half < TILE_COLS; half += WARPGROUP) {
            const int row = tile.col + half + thread;
            copy(&scales->b[half + scale_place(thread)], a->factors[FACTOR_B], row, row < a->n);
        }
    } else if (thread < B_PANELS) {
        const int row = start_of_panel(a, tile, FACTOR_B, thread);
        copy(&scales->b[thread], a->factors[FACTOR_B], row >> 7, row < a->n && !a->column_scales);
    }
}

/* ---- The loop ---- */

template <gemm_kind KIND>
DEVICE_FN void load_tile(const gemm_args *a, const gemm_tile &tile, bool is_first_warp,
                         pipeline_state *at) {
    auto *steps = &shared_of<KIND>()->steps;
    const int32_t *gather = a->factors[FACTOR_A].gather;
    const bool gathers_depth = KIND == GEMM_RAGGED_K && all_producers_copy<KIND>(a);
    const bool gathers_rows = (KIND == GEMM_RAGGED_M || KIND == GEMM_FP8) && gather;
    int sources[SOURCES] = {};
    if (gathers_depth) load_later_sources(a, tile, 0, sources);
    if (gathers_rows)
        load_sources<SOURCES>(sources, gather, tile.row,
                              {tile.row, tile.depth.count ? tile.rows : 0});
    const int a_row = IS_FP8<KIND> ? scaled_row(a, tile) : 0;

    NO_UNROLL for (int step = 0; step < tile.steps + epilogue_steps<KIND>(a); step++) {
        const bool is_product = KIND != GEMM_RAGGED_M || step < tile.steps;
        int step_sources[PANEL_COPIES] = {};
        if (gathers_depth) {
            if (step % ROW_THREADS == 0) load_later_sources(a, tile, step + ROW_THREADS, sources);
            UNROLL for (int i = 0; i < PANEL_COPIES; i++)
                step_sources[i] = __shfl_sync(~0u, sources[i], step % ROW_THREADS, ROW_THREADS);
        }
        pipeline_wait_empty(steps, *at);
        if (is_first_warp && elect_one()) {
            if (is_product) load_panels<KIND>(a, tile, step, at->stage);
            if (!is_product) load_h<KIND>(a, tile, step - tile.steps, at->stage);
            const uint32_t soon = step + H_LEAD - tile.steps;
            if (soon % 2 == 0 && soon < 2u * epilogue_steps<KIND>(a)) prefetch_h(a, tile, soon / 2);
        }
        if (all_producers_copy<KIND>(a)) {
            if (gathers_depth) gather_depth<KIND>(a, tile, at->stage, step_sources);
            if (gathers_rows && is_product) gather_rows<KIND>(a, tile, step, at->stage, sources);
            if constexpr (IS_FP8<KIND>) copy_scales<KIND>(a, tile, step, at->stage, a_row);
            mbarrier_arrive_after_copies(&steps->full[at->stage]);
        }
        *at = pipeline_next(steps, *at);
    }
}

template <gemm_kind KIND> DEVICE_FN void produce(const gemm_args *a, bool is_first_warp) {
    scheduler schedule = start_schedule();
    pipeline_state at = {};
    NO_UNROLL for (uint32_t number = 0;; number++) {
        if (is_first_warp) {
            if (elect_one())
                mbarrier_arrive_expect_tx(&shared_of<KIND>()->published[number % TILE_SLOTS],
                                          sizeof(gemm_tile));
            if (block_rank() == 0) publish<KIND>(next_tile<KIND>(a, &schedule), number);
        }
        const gemm_tile tile = *await_tile<KIND>(number);
        if (tile.steps == 0) return;
        load_tile<KIND>(a, tile, is_first_warp, &at);
    }
}
