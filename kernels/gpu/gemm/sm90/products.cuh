/* A consumer warpgroup's products: the sums for its 64 rows of a tile. */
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
    int buffer; /* for the next chunk */
};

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

/* Of the step's panel of that number, among all six. */
template <gemm_kind KIND> DEVICE_FN uint32_t panel_descriptor(const consumer<KIND> *c, int panel) {
    return tile_descriptor<PANEL_ROWS>(shared_of<KIND>()->panels) +
           (c->at.stage * (A_PANELS + B_PANELS) + panel) * (PANEL_BYTES / 16);
}

/* ---- 16 bits. A step starts before the one ahead of it has ended. ---- */

template <tfan_dtype T, bool B_TRANSPOSED, bool IS_FIRST, gemm_kind KIND>
DEVICE_FN void start_step(const gemm_args *a, consumer<KIND> *c, float (&sums)[SUMS]) {
    constexpr bool A_TRANSPOSED = KIND == GEMM_RAGGED_K;
    const uint32_t left = panel_descriptor(c, c->warp / 4), right = panel_descriptor(c, A_PANELS);
    await_step(c);
    if (all_producers_copy<KIND>(a)) fence_proxy_async();
    wgmma_fence();
    UNROLL for (int i = 0; i < STEP_PRODUCTS; i++)
        wgmma_ss<T, TILE_COLS, B_TRANSPOSED, A_TRANSPOSED>(
            sums, left + (A_TRANSPOSED ? row_step(i) : column_step<PANEL_ROWS>(i)),
            right + (B_TRANSPOSED ? row_step(i) : column_step<PANEL_ROWS>(i)), !IS_FIRST || i > 0);
    wgmma_commit();
}

template <tfan_dtype T, bool B_TRANSPOSED, gemm_kind KIND>
DEVICE_FN void multiply(const gemm_args *a, consumer<KIND> *c, float (&sums)[SUMS], int steps) {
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

/* ---- FP8 ----
 *
 * The tensor cores keep about 14 bits, so they sum only one step, for half the columns at a time.
 * That is scaled and added in fp32, while the other warpgroup's products run. */

template <bool A_IS_E5M2, gemm_kind KIND>
DEVICE_FN void start_half(const consumer<KIND> *c, float (&part)[HALF_SUMS], int half) {
    const uint32_t left = panel_descriptor(c, c->warp / 4);
    const uint32_t right = panel_descriptor(c, A_PANELS + half * B_PANELS / 2);
    wgmma_fence();
    UNROLL for (int i = 0; i < STEP_PRODUCTS; i++)
        wgmma_ss_e4m3<HALF_COLS, A_IS_E5M2>(part, left + column_step<PANEL_ROWS>(i),
                                            right + column_step<PANEL_ROWS>(i), i > 0);
    wgmma_commit();
}

DEVICE_FN void await_half(float (&part)[HALF_SUMS]) {
    wgmma_wait<0>();
    fence_registers(part);
}

template <bool A_IS_E5M2>
DEVICE_FN void fp8_step(const gemm_args *a, consumer<GEMM_FP8> *c, float (&sums)[SUMS]) {
    const auto *scales = &shared_of<GEMM_FP8>()->scales[c->at.stage];
    const float *rows = scales->a + c->warp * CHUNK_ROWS + thread_row();
    await_step(c);
    const float by_row[] = {rows[0], rows[8]};
    float by_panel[B_PANELS], factors[2 * B_PANELS], part[HALF_SUMS];
    unpack(by_panel, load_packet<TFAN_F32, B_PANELS>(scales->b, 0, true));
    UNROLL for (int half = 0; half < 2; half++) {
        /* Once would do. But without a branch between them, ptxas overlaps the halves, and spills.
         */
        if (a->factors[FACTOR_A].gather) fence_proxy_async();
        start_half<A_IS_E5M2>(c, part, half);
        if (half == 0) {
            UNROLL for (int i = 0; i < 2 * B_PANELS; i++)
                factors[i] = by_row[i % 2] * (a->column_scales ? 1 : by_panel[i / 2]);
            fence_registers(factors);
        }
        await_half(part);
        if (half == 1) end_step(c);
        UNROLL for (int i = 0; i < HALF_SUMS; i++) {
            const int sum = half * HALF_SUMS + i;
            sums[sum] = fmaf(part[i], factors[sum / PANEL_SUMS * 2 + register_half(i)], sums[sum]);
        }
    }
}

template <bool A_IS_E5M2>
DEVICE_FN void fp8_step(const gemm_args *, consumer<GEMM_FP8_BLOCKS> *c, float (&sums)[SUMS]) {
    enum { RUNS = HALF_COLS / 16, EARLY_RUNS = 6 };
    const auto *scales = &shared_of<GEMM_FP8_BLOCKS>()->scales[c->at.stage];
    const float *rows = scales->a + c->warp * CHUNK_ROWS + thread_row();
    await_step(c);
    const float by_row[] = {rows[0], rows[8]};
    UNROLL for (int half = 0; half < 2; half++) {
        const float *columns = scales->b + half * HALF_COLS + scale_place(thread_column());
        float part[HALF_SUMS], by_column[RUNS][4];
        start_half<A_IS_E5M2>(c, part, half);
        /* Registers allow only so many of the columns' scales to be read before the wait. */
        UNROLL for (int run = 0; run < RUNS; run++) {
            if (run == EARLY_RUNS) await_half(part);
            unpack(by_column[run], load_packet<TFAN_F32, 4>(columns, 16 * run, true));
        }
        UNROLL for (int i = 0; i < HALF_SUMS; i++) {
            float &sum = sums[half * HALF_SUMS + i];
            sum = fmaf(part[i] * by_row[register_half(i)], by_column[i / 8][i % 8 / 4 * 2 + i % 2],
                       sum);
        }
        fence_registers(sums);
    }
    end_step(c);
}

template <tfan_dtype T, gemm_kind KIND>
DEVICE_FN void sum_tile(const gemm_args *a, consumer<KIND> *c, float (&sums)[SUMS], int steps) {
    if constexpr (IS_FP8<KIND>) {
        clear(sums);
        if (a->a_is_e5m2) {
            NO_UNROLL for (int step = 0; step < steps; step++)
                fp8_step<true>(a, c, sums);
        } else {
            NO_UNROLL for (int step = 0; step < steps; step++)
                fp8_step<false>(a, c, sums);
        }
    } else if (KIND == GEMM_RAGGED_K || a->factors[FACTOR_B].is_transposed) {
        multiply<T, true>(a, c, sums, steps);
    } else {
        multiply<T, false>(a, c, sums, steps);
    }
}
