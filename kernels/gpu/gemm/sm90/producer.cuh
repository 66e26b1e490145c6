/* The warpgroup that fills the pipeline. Beside the products, a warp takes hundreds of cycles to
 * start a few loads, so each has only the panel of a and of b that has its number. Of a factor that
 * both blocks need, each block loads every other panel, to both. */
#pragma once

#include <type_traits>

#include "gather.cuh"
#include "schedule.cuh"

struct box_corner {
    int x, y, z;
};

/* A warp's panel of one factor. */
struct panel_load {
    bool arrives, is_loaded_here;
    box_corner at, step;
};

/* Outside its tensor, a box has zeros. */
template <gemm_kind KIND>
DEVICE_FN panel_load plan_panel(const gemm_args *a, const gemm_tile &tile, int side, int panel) {
    const int start = side == FACTOR_A ? tile.row + panel * PANEL_ROWS
                                       : row_of_b(a, tile.col, panel * PANEL_ROWS);
    const int b_panels = tile.rows == 0 ? 0 : B_PANELS >> is_narrow<KIND>(a, tile.col);
    const bool arrives =
        side == FACTOR_B ? panel < b_panels : panel < panels_of_a(tile) && !gathers<KIND>(a);
    const bool is_own = arrives && (tile.shared != side || panel % GEMM_CLUSTER == block_rank());
    const int matrix = tile.depth.count == 0 ? -1 : side == FACTOR_B ? tile.group : 0;
    if (KIND == GEMM_RAGGED_K)
        return {arrives, is_own, {start, 0, first_of_step(tile, 0)}, {0, 0, PANEL_ROWS}};
    if (is_ragged_in_k<KIND>(a))
        return {
            arrives, is_own, {0, start, matrix < 0 ? -1 : first_block<KIND>(a, tile)}, {0, 0, 1}};
    if (KIND == GEMM_RAGGED_M && side == FACTOR_B && a->factors[side].is_transposed)
        return {arrives, is_own, {start, 0, matrix}, {0, PANEL_ROWS, 0}};
    return {arrives, is_own, {0, start, matrix}, {STEP_DEPTH<KIND>, 0, 0}};
}

template <gemm_kind KIND>
DEVICE_FN void load_panels(const gemm_args *a, const gemm_tile &tile, int warp, int step, int stage,
                           const panel_load (&loads)[FACTORS]) {
    gemm_shared<KIND> *s = shared_of<KIND>();
    mbarrier *full = &s->steps.full[stage];
    UNROLL for (int side = 0; side < FACTORS; side++) {
        const panel_load &load = loads[side];
        const uint32_t to = shared_address(s->panels[stage][side * A_PANELS + warp]);
        box_corner at = {load.at.x + step * load.step.x, load.at.y + step * load.step.y,
                         load.at.z + step * load.step.z};
        /* The window never starts before the group. */
        if (KIND == GEMM_RAGGED_K)
            at = {at.x, min(at.z - tile.depth.first, 0), max(at.z, tile.depth.first)};
        if (load.is_loaded_here && tile.shared == side)
            tma_multicast_3d(to, &a->factors[side].map, at.x, at.y, at.z, full);
        if (load.is_loaded_here && tile.shared != side)
            tma_load_3d(to, &a->factors[side].map, at.x, at.y, at.z, full);
    }
    mbarrier_arrive_expect_tx(full,
                              (loads[FACTOR_A].arrives + loads[FACTOR_B].arrives) * PANEL_BYTES);
}

/* A stage gets the gate's panels, and then up's. */
template <gemm_kind KIND>
DEVICE_FN void load_h(const gemm_args *a, const gemm_tile &tile, int warp, int step, int stage) {
    gemm_shared<KIND> *s = shared_of<KIND>();
    const int col = tile.col + step * PANEL_ROWS, panel = warp % A_PANELS;
    const bool is_needed = col < a->result_cols && panel < panels_of_a(tile);
    if (is_needed)
        tma_load_3d(shared_address(s->panels[stage][warp]), &a->h, col,
                    tile.row + panel * PANEL_ROWS, warp / A_PANELS, &s->steps.full[stage]);
    mbarrier_arrive_expect_tx(&s->steps.full[stage], is_needed ? PANEL_BYTES : 0);
}

template <gemm_kind KIND>
DEVICE_FN void load_tile(const gemm_args *a, const gemm_tile &tile, int warp, pipeline_state *at) {
    gemm_shared<KIND> *s = shared_of<KIND>();
    const auto end_step = [&] {
        if (threads_copy<KIND>(a)) mbarrier_arrive_after_copies(&s->steps.full[at->stage]);
        *at = pipeline_next(&s->steps, *at);
    };
    std::conditional_t<KIND == GEMM_RAGGED_K, gathered_depth, gathered_rows> gathered = {};
    if (gathers<KIND>(a)) start_gather(&gathered, a, tile);
    const int a_row = IS_FP8<KIND> ? scaled_row(a, tile) : 0;
    const panel_load loads[] = {plan_panel<KIND>(a, tile, FACTOR_A, warp),
                                plan_panel<KIND>(a, tile, FACTOR_B, warp)};

    NO_UNROLL for (int step = 0; step < tile.steps; step++) {
        pipeline_wait_empty(&s->steps, *at);
        if (elect_one()) load_panels<KIND>(a, tile, warp, step, at->stage, loads);
        if (gathers<KIND>(a)) gather_step(&gathered, a, tile, step, s->panels[at->stage][0]);
        if constexpr (IS_FP8<KIND>) copy_scales<KIND>(a, tile, step, at->stage, a_row);
        end_step();
    }
    NO_UNROLL for (int step = 0; step < epilogue_steps<KIND>(a); step++) {
        pipeline_wait_empty(&s->steps, *at);
        if (elect_one()) load_h<KIND>(a, tile, warp, step, at->stage);
        end_step();
    }
}

template <gemm_kind KIND> DEVICE_FN void produce(const gemm_args *a, int warp) {
    scheduler schedule = start_schedule();
    pipeline_state at = {};
    NO_UNROLL for (uint32_t number = 0;; number++) {
        if (warp == PRODUCER_WARPS - 1) {
            if (elect_one())
                mbarrier_arrive_expect_tx(&shared_of<KIND>()->published[number % TILE_SLOTS],
                                          sizeof(gemm_tile));
            if (block_rank() == 0) publish<KIND>(next_tile<KIND>(a, &schedule), number);
        }
        const gemm_tile tile = *await_tile<KIND>(number);
        if (tile.steps == 0) return;
        load_tile<KIND>(a, tile, warp, &at);
    }
}
