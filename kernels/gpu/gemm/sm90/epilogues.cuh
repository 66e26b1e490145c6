/* What a consumer warpgroup does with its sums. */
#pragma once

#include "gpu/common/glu.cuh"
#include "gpu/common/store_fp8.cuh"
#include "stores.cuh"

/* Multiplies each column by its element of the group's row of `vectors`, or adds that. */
template <tfan_dtype V, bool MULTIPLIES>
DEVICE_FN void apply_to_columns(const gemm_args *a, const tile_part &part, float (&sums)[SUMS],
                                const void *vectors) {
    const void *vector = element_at(vectors, V, (int64_t)part.group * a->n);
    const int first = part.col + opaque_lane_index() % 4 * COLUMN_RUN;
    UNROLL for (int i = 0; i < SUMS; i += 4) {
        const int row = row_of_b(a, first, register_column(i));
        float values[COLUMN_RUN];
        unpack(values, load_packet<V, COLUMN_RUN>(vector, row, row < a->n));
        UNROLL for (int j = i; j < i + 4; j++)
            sums[j] = MULTIPLIES ? __fmul_rn(sums[j], values[j % 2]) : sums[j] + values[j % 2];
    }
}

/* ---- The GLU ---- */

template <tfan_dtype T> DEVICE_FN float half_of_pair(uint32_t pair, int which) {
    return which ? high_of_pair<T>(pair) : low_of_pair<T>(pair);
}

template <tfan_dtype T, glu_form FORM>
DEVICE_FN void activate_pairs(const gemm_args *a, uint32_t (&y)[PANEL_PAIRS],
                              const uint32_t (&h)[SIDES][PANEL_PAIRS]) {
    UNROLL for (int i = 0; i < PANEL_PAIRS; i++) {
        float values[2];
        UNROLL for (int j = 0; j < 2; j++)
            values[j] = evaluate<FORM>(&a->formula, half_of_pair<T>(h[GATE][i], j),
                                       half_of_pair<T>(h[UP][i], j), 0)
                            .y;
        y[i] = pack_pair<T>(values[0], values[1]);
    }
}

#define IN_GLU_FORM(a, function, ...)                                                              \
    ((a)->formula.form == GLU_PLAIN     ? function<T, GLU_PLAIN>(a, __VA_ARGS__)                   \
     : (a)->formula.form == GLU_SIGMOID ? function<T, GLU_SIGMOID>(a, __VA_ARGS__)                 \
                                        : function<T, GLU_NORMAL>(a, __VA_ARGS__))

/* A tile of y is one block of each row, in E4M3. */
template <tfan_dtype T, gemm_kind KIND>
DEVICE_FN void quantize_part(const gemm_args *a, consumer<KIND> *c, const tile_part &part,
                             const uint32_t (&y)[2][PANEL_PAIRS]) {
    const int lane = opaque_lane_index();
    fp8_divisor by[LANE_ROWS];
    UNROLL for (int half = 0; half < LANE_ROWS; half++) {
        uint32_t largest = 0;
        UNROLL for (int i = half; i < PANEL_PAIRS; i += LANE_ROWS)
            largest = larger_stored<T>(largest, larger_stored<T>(y[0][i], y[1][i]));
        largest = lane_reduction<MAX>(widened_maximum<T>(largest), LANES_IN_ROW);
        by[half] = fp8_divisor_for(TFAN_E4M3, f32_from_bits(largest));
        const int row = warp_row(c) + thread_row(lane) + 8 * half;
        store_if(row < part.rows && lane % LANES_IN_ROW == 0,
                 a->y_scales + (int64_t)(part.col / FP8_BLOCK) * a->m + part.row + row,
                 by[half].scale);
    }
    uint8_t *panel = start_round(c);
    UNROLL for (int pair = 0; pair < 2 * PANEL_PAIRS; pair += LANE_ROWS) {
        float q[4];
        UNROLL for (int i = 0; i < 4; i++)
            q[i] =
                quotient(half_of_pair<T>(y[pair / PANEL_PAIRS][pair % PANEL_PAIRS + i / 2], i % 2),
                         by[i / 2].scale, by[i / 2].reciprocal);
        const uint32_t codes = pack_fp8x4<TFAN_E4M3>(q[0], q[1], q[2], q[3]);
        UNROLL for (int half = 0; half < LANE_ROWS; half++)
            *staged_element<uint16_t>(panel, warp_row(c) + thread_row(lane) + 8 * half,
                                      2 * pair + lane % LANES_IN_ROW) =
                (uint16_t)(codes >> 16 * half);
    }
    end_round<false>(a, c, part.z, {{RESULT_FP8, part.col, part.y}});
}

/* The tile's halves are the gate and up, so a thread has both for its columns. */
template <tfan_dtype T, gemm_kind KIND>
DEVICE_FN void glu_forward(const gemm_args *a, consumer<KIND> *c, const tile_part &part,
                           const float (&sums)[SUMS]) {
    uint32_t h[2][SIDES][PANEL_PAIRS], y[2][PANEL_PAIRS];
    UNROLL for (int panel = 0; panel < B_PANELS; panel++)
        pack_panel<T>(h[panel % 2][panel / 2], sums, panel);
    UNROLL for (int panel = 0; panel < 2; panel++) {
        const int col = part.col + panel * PANEL_ROWS;
        store_pairs(a, c, part.z, {{RESULT_GATE, col, part.y}, {RESULT_UP, col, part.y}}, h[panel]);
        IN_GLU_FORM(a, activate_pairs, y[panel], h[panel]);
    }
    store_pairs(a, c, part.z,
                {{RESULT_Y, part.col, part.y}, {RESULT_Y, part.col + PANEL_ROWS, part.y}}, y);
    if (KIND == GEMM_FP8 && a->writes[RESULT_FP8]) quantize_part<T>(a, c, part, y);
}

/* ---- Its backward ---- */

struct routing {
    float weights[LANE_ROWS], dweights[LANE_ROWS];
};

/* Turns h into dh. */
template <tfan_dtype T, glu_form FORM>
DEVICE_FN void differentiate_pairs(const gemm_args *a, uint32_t (&y)[PANEL_PAIRS],
                                   uint32_t (&h)[SIDES][PANEL_PAIRS],
                                   const uint32_t (&dy)[PANEL_PAIRS], routing *r) {
    UNROLL for (int i = 0; i < PANEL_PAIRS; i++) {
        /* ptxas would overlap them all, and run out of predicates and registers. */
        if (FORM != GLU_PLAIN && i % 4 == 0) end_basic_block(a->m == -1 - i);
        const float weight = r->weights[i % LANE_ROWS];
        glu_results results[2];
        UNROLL for (int j = 0; j < 2; j++) {
            const float unweighted = half_of_pair<T>(dy[i], j);
            results[j] = evaluate<FORM>(&a->formula, half_of_pair<T>(h[GATE][i], j),
                                        half_of_pair<T>(h[UP][i], j), weight * unweighted);
            r->dweights[i % LANE_ROWS] = fmaf(results[j].y, unweighted, r->dweights[i % LANE_ROWS]);
        }
        y[i] = pack_pair<T>(weight * results[0].y, weight * results[1].y);
        UNROLL for (int side = 0; side < SIDES; side++)
            h[side][i] = pack_pair<T>(results[0].gradients[side], results[1].gradients[side]);
    }
}

/* Before the products, which hide its wait. */
template <gemm_kind KIND>
DEVICE_FN routing load_routing(const gemm_args *a, const consumer<KIND> *c, const tile_part &part) {
    routing r = {};
    UNROLL for (int half = 0; half < LANE_ROWS; half++) {
        const int row = warp_row(c) + thread_row() + 8 * half;
        if (epilogue_steps<KIND>(a) && row < part.rows)
            r.weights[half] = a->weights[part.row + row];
    }
    return r;
}

template <tfan_dtype T, gemm_kind KIND>
DEVICE_FN void glu_backward(const gemm_args *a, consumer<KIND> *c, const tile_part &part,
                            const float (&sums)[SUMS], routing r) {
    /* In fp32 they would leave too few registers for the arithmetic to overlap. */
    uint32_t dy[B_PANELS][PANEL_PAIRS], y[ROUND_PANELS][PANEL_PAIRS] = {};
    UNROLL for (int panel = 0; panel < B_PANELS; panel++)
        pack_panel<T>(dy[panel], sums, panel);
    NO_UNROLL for (int panel = 0; panel < B_PANELS; panel++) {
        const int col = part.col + panel * PANEL_ROWS;
        uint32_t h[SIDES][PANEL_PAIRS];
        await_step(c);
        UNROLL for (int side = 0; side < SIDES; side++) {
            const uint8_t *panels = shared_of<KIND>()->panels[c->at.stage][side * A_PANELS];
            const uint32_t first =
                matrix_row(panels + c->warp * WARP_ROWS * PANEL_ROW_BYTES, opaque_lane_index());
            UNROLL for (int i = 0; i < PANEL_PAIRS; i += 4)
                ldmatrix<false>(h[side] + i, matrix_step<PANEL_ROWS>(first, i / 4));
        }
        memcpy(y[0], y[1], sizeof y[0]);
        if (col < a->result_cols) IN_GLU_FORM(a, differentiate_pairs, y[1], h, dy[0], &r);
        end_step(c);
        store_pairs(a, c, part.z, {{RESULT_GATE, col, part.y}, {RESULT_UP, col, part.y}}, h);
        if (panel % 2)
            store_pairs(a, c, part.z,
                        {{RESULT_Y, col - PANEL_ROWS, part.y}, {RESULT_Y, col, part.y}}, y);
        UNROLL for (int later = 1; later < B_PANELS; later++)
            memcpy(dy[later - 1], dy[later], sizeof dy[0]);
    }
    if (!a->dweights) return;
    const int lane = opaque_lane_index();
    float *partials = a->dweights + part.col / TILE_COLS * a->dweights_stride + part.row;
    UNROLL for (int half = 0; half < LANE_ROWS; half++) {
        const int row = warp_row(c) + thread_row(lane) + 8 * half;
        store_if(row < part.rows && lane % LANES_IN_ROW == 0, partials + row,
                 row_sum(r.dweights[half]));
    }
}

/* ---- The choice ---- */

template <tfan_dtype T, gemm_kind KIND>
DEVICE_FN void finish_part(const gemm_args *a, consumer<KIND> *c, const tile_part &part,
                           float (&sums)[SUMS], const routing &r) {
    constexpr bool MAY_BE_RAGGED_IN_M = KIND == GEMM_RAGGED_M || KIND == GEMM_FP8;
    if (KIND == GEMM_FP8 && a->column_scales && part.has_sums)
        apply_to_columns<TFAN_F32, true>(a, part, sums, a->column_scales);
    if (MAY_BE_RAGGED_IN_M && a->bias && part.has_sums) {
        if (a->sums_in_fp32) apply_to_columns<TFAN_F32, false>(a, part, sums, a->bias);
        if (!a->sums_in_fp32) apply_to_columns<T, false>(a, part, sums, a->bias);
    }
    if (MAY_BE_RAGGED_IN_M && a->epilogue == EPILOGUE_GLU) {
        glu_forward<T>(a, c, part, sums);
    } else if (epilogue_steps<KIND>(a)) {
        glu_backward<T>(a, c, part, sums, r);
    } else if (KIND == GEMM_RAGGED_K && a->transposes) {
        store_sums<T, true>(a, c, part, sums);
    } else {
        store_sums<T, false>(a, c, part, sums);
    }
}
