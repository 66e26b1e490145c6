/* A consumer warpgroup's products: the sums for its half of a tile. */
#pragma once

#include "shared.cuh"

enum {
    SUMS = TILE_COLS / 2,
    HALF_SUMS = SUMS / 2,
    PANEL_SUMS = SUMS / B_PANELS,
    STEP_PRODUCTS = 4
};

template <gemm_kind KIND> struct consumer {
    int warp; /* among the consumers */
    pipeline_state at;
    int round; /* the buffer for its next results */
};

/* A warpgroup has 64 rows of a tile. Or it has 128 columns, and its sums are those of the upper
 * rows and then of the lower ones, which halves the columns' scales that it reads. */
template <gemm_kind KIND> constexpr bool SPLITS_COLUMNS = KIND == GEMM_FP8_BLOCKS;

template <gemm_kind KIND> DEVICE_FN int first_row(const consumer<KIND> *c) {
    return SPLITS_COLUMNS<KIND> ? 0 : c->warp / 4 * PANEL_ROWS;
}

template <gemm_kind KIND> DEVICE_FN int first_column(const consumer<KIND> *c) {
    return SPLITS_COLUMNS<KIND> ? c->warp / 4 * HALF_COLS : 0;
}

/* Within a panel. */
template <gemm_kind KIND> DEVICE_FN int warp_row(const consumer<KIND> *c) {
    return c->warp % 4 * WARP_ROWS;
}

template <gemm_kind KIND> DEVICE_FN void await_step(const consumer<KIND> *c) {
    pipeline_wait_full(&shared_of<KIND>()->steps, c->at);
}

template <gemm_kind KIND> DEVICE_FN void release_stage(int stage) {
    mbarrier *empty = &shared_of<KIND>()->steps.empty[stage];
    mbarrier_arrive_warp(empty);
    mbarrier_arrive_warp_cluster(1 - block_rank(), empty);
}

template <gemm_kind KIND> DEVICE_FN void end_step(consumer<KIND> *c) {
    release_stage<KIND>(c->at.stage);
    c->at = pipeline_next(&shared_of<KIND>()->steps, c->at);
}

/* Of the warpgroup's first panels. */
struct step_descriptors {
    uint32_t left, right;
};

template <gemm_kind KIND>
DEVICE_FN step_descriptors await_factors(const gemm_args *a, const consumer<KIND> *c) {
    const uint32_t first = tile_descriptor<PANEL_ROWS>(shared_of<KIND>()->panels) +
                           c->at.stage * (A_PANELS + B_PANELS) * (PANEL_BYTES / 16);
    await_step(c);
    if (!IS_FP8<KIND> && gathers<KIND>(a)) fence_proxy_async();
    return {first + first_row(c) * (PANEL_ROW_BYTES / 16),
            first + (TILE_ROWS + first_column(c)) * (PANEL_ROW_BYTES / 16)};
}

/* ---- 16 bits. A step starts before the one ahead of it has ended. ---- */

template <tfan_dtype T, bool B_TRANSPOSED, bool IS_FIRST, gemm_kind KIND, int COUNT>
DEVICE_FN void start_step(const gemm_args *a, consumer<KIND> *c, float (&sums)[COUNT]) {
    constexpr bool A_TRANSPOSED = KIND == GEMM_RAGGED_K;
    const auto [left, right] = await_factors(a, c);
    wgmma_fence();
    UNROLL for (int i = 0; i < STEP_PRODUCTS; i++)
        wgmma_ss<T, 2 * COUNT, B_TRANSPOSED, A_TRANSPOSED>(
            sums, left + (A_TRANSPOSED ? row_step(i) : column_step<PANEL_ROWS>(i)),
            right + (B_TRANSPOSED ? row_step(i) : column_step<PANEL_ROWS>(i)), !IS_FIRST || i > 0);
    wgmma_commit();
}

template <tfan_dtype T, bool B_TRANSPOSED, gemm_kind KIND, int COUNT>
DEVICE_FN void run_steps(const gemm_args *a, consumer<KIND> *c, float (&sums)[COUNT], int steps) {
    start_step<T, B_TRANSPOSED, true>(a, c, sums);
    NO_UNROLL for (int step = 1; step < steps; step++) {
        const int earlier = c->at.stage;
        c->at = pipeline_next(&shared_of<KIND>()->steps, c->at);
        start_step<T, B_TRANSPOSED, false>(a, c, sums);
        wgmma_wait<1>();
        release_stage<KIND>(earlier);
    }
    wgmma_wait<0>();
    fence_registers(sums);
    end_step(c);
}

template <tfan_dtype T, gemm_kind KIND, int COUNT>
DEVICE_FN void multiply(const gemm_args *a, consumer<KIND> *c, float (&sums)[COUNT], int steps) {
    if (KIND == GEMM_RAGGED_K || a->factors[FACTOR_B].is_transposed) {
        run_steps<T, true>(a, c, sums, steps);
    } else {
        run_steps<T, false>(a, c, sums, steps);
    }
}

/* ---- FP8 ----
 *
 * The tensor cores keep about 14 bits, so they sum only one step, for half the sums at a time. That
 * is scaled and added in fp32, while the other warpgroup's products run. Shared memory is nearly
 * saturated, so each kind keeps in registers what both of its halves need. */

template <gemm_kind KIND> struct fp8_step;

template <> struct fp8_step<GEMM_FP8> {
    step_descriptors panels;
    uint32_t left[4 * STEP_PRODUCTS];
    float by_row[LANE_ROWS], by_panel[2];
};

template <> struct fp8_step<GEMM_FP8_BLOCKS> {
    step_descriptors panels;
    float by_row[LANE_ROWS], by_column[HALF_SUMS / 8][4];
};

/* Once the step before has ended. */
DEVICE_FN void load_left(fp8_step<GEMM_FP8> *step, const consumer<GEMM_FP8> *c) {
    const uint8_t *panels = shared_of<GEMM_FP8>()->panels[c->at.stage][0];
    const uint32_t first = matrix_row(panels + c->warp * WARP_ROWS * PANEL_ROW_BYTES, lane_index());
    UNROLL for (int i = 0; i < STEP_PRODUCTS; i++)
        ldmatrix<false>(step->left + 4 * i, matrix_step<PANEL_ROWS>(first, i));
}

template <bool A_IS_E5M2, gemm_kind KIND>
DEVICE_FN void start_half(float (&part)[HALF_SUMS], const fp8_step<KIND> &step, int half) {
    const auto [left, right] = step.panels;
    wgmma_fence();
    UNROLL for (int i = 0; i < STEP_PRODUCTS; i++) {
        const uint32_t along = column_step<PANEL_ROWS>(i), down = half * PANEL_BYTES / 16;
        if constexpr (KIND == GEMM_FP8) {
            wgmma_rs_e4m3<HALF_COLS, A_IS_E5M2>(part, step.left + 4 * i, right + 2 * down + along,
                                                i > 0);
        } else {
            wgmma_ss_e4m3<HALF_COLS, A_IS_E5M2>(part, left + down + along, right + along, i > 0);
        }
    }
    wgmma_commit();
}

template <gemm_kind KIND>
DEVICE_FN void read_scales(fp8_step<KIND> *step, const consumer<KIND> *c, int half) {
    const auto *staged = &shared_of<KIND>()->scales[c->at.stage];
    const int row = first_row(c) + half * PANEL_ROWS + warp_row(c) + thread_row();
    UNROLL for (int i = 0; (half == 0 || SPLITS_COLUMNS<KIND>) && i < LANE_ROWS; i++)
        step->by_row[i] = staged->a[row + 8 * i];
    if constexpr (KIND == GEMM_FP8) {
        unpack(step->by_panel, load_packet<TFAN_F32, 2>(staged->b, 2 * half, true));
    } else {
        const float *columns = staged->b + first_column(c) + scale_place(thread_column());
        UNROLL for (int i = 0; half == 0 && i < HALF_SUMS / 8; i++)
            unpack(step->by_column[i], load_packet<TFAN_F32, 4>(columns, 16 * i, true));
    }
}

/* Of a half's sum i. */
template <gemm_kind KIND>
DEVICE_FN float promoted(const gemm_args *a, const fp8_step<KIND> &step, int i, float part,
                         float sum) {
    const float by_row = step.by_row[register_half(i)];
    if constexpr (KIND == GEMM_FP8) {
        return fmaf(part, by_row * (a->column_scales ? 1 : step.by_panel[i / PANEL_SUMS]), sum);
    } else {
        return fmaf(part * by_row, step.by_column[i / 8][i % 8 / 4 * 2 + i % 2], sum);
    }
}

/* Whatever does not need a half's products is done while they run. */
template <bool A_IS_E5M2, gemm_kind KIND>
DEVICE_FN void multiply_fp8(const gemm_args *a, consumer<KIND> *c, float (&sums)[SUMS], int steps) {
    fp8_step<KIND> step = {await_factors(a, c)};
    if constexpr (KIND == GEMM_FP8) load_left(&step, c);
    float part[HALF_SUMS] = {};
    NO_UNROLL for (int left = steps; left > 0; left--) {
        const int stage = c->at.stage;
        UNROLL for (int half = 0; half < 2; half++) {
            /* Or ptxas would start the second half before it has added up the first, and spill. */
            if (half == 1) end_basic_block(a->m < 0);
            start_half<A_IS_E5M2>(part, step, half);
            read_scales(&step, c, half);
            if (half == 1) c->at = pipeline_next(&shared_of<KIND>()->steps, c->at);
            if (half == 1 && left > 1) step.panels = await_factors(a, c);
            wgmma_wait<0>();
            fence_registers(part);
            if (half == 1) release_stage<KIND>(stage);
            if constexpr (KIND == GEMM_FP8) {
                fence_registers(step.left);
                if (half == 1 && left > 1) load_left(&step, c);
            }
            UNROLL for (int i = 0; i < HALF_SUMS; i++)
                sums[half * HALF_SUMS + i] =
                    promoted(a, step, i, part[i], sums[half * HALF_SUMS + i]);
        }
    }
}

template <tfan_dtype T, gemm_kind KIND>
DEVICE_FN void sum_tile(const gemm_args *a, consumer<KIND> *c, float (&sums)[SUMS], int steps,
                        bool narrow) {
    if constexpr (IS_FP8<KIND>) {
        clear(sums);
        if (a->a_is_e5m2) {
            multiply_fp8<true>(a, c, sums, steps);
        } else {
            multiply_fp8<false>(a, c, sums, steps);
        }
    } else if (narrow) {
        /* The addition keeps the two accumulators apart, or ptxas would serialise the products. */
        float half[HALF_SUMS];
        multiply<T>(a, c, half, steps);
        UNROLL for (int i = 0; i < SUMS; i++)
            sums[i] = i < HALF_SUMS ? half[i] + 0.0f : 0;
    } else {
        multiply<T>(a, c, sums, steps);
    }
}
