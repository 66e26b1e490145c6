/* What a consumer warp does with its sums. */
#pragma once

#include "gpu/common/glu.cuh"
#include "gpu/common/store_fp8.cuh"
#include "stores.cuh"

/* Multiplies each column by its element of the group's row of `vectors`, or adds that. */
template <tfan_dtype V, bool MULTIPLIES>
DEVICE_FN void apply_to_columns(const gemm_args *a, const strip &place, float (&sums)[SUMS],
                                const void *vectors) {
    const void *vector = element_at(vectors, V, (int64_t)place.group * a->n);
    const int first = place.col + opaque_lane_index() % 4 * COLUMN_RUN;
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
DEVICE_FN void activate_pairs(const gemm_args *a, uint32_t (&y)[CHUNK_PAIRS],
                              const uint32_t (&h)[SIDES][CHUNK_PAIRS]) {
    UNROLL for (int i = 0; i < CHUNK_PAIRS; i++) {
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

/* A strip of y is one block of each row, in E4M3. */
template <tfan_dtype T, gemm_kind KIND>
DEVICE_FN void quantize_strip(const gemm_args *a, consumer<KIND> *c, const strip &place,
                              const uint32_t (&y)[2][CHUNK_PAIRS]) {
    const int lane = opaque_lane_index();
    fp8_divisor by[LANE_ROWS];
    UNROLL for (int half = 0; half < LANE_ROWS; half++) {
        uint32_t largest = 0;
        UNROLL for (int i = half; i < CHUNK_PAIRS; i += LANE_ROWS)
            largest = larger_stored<T>(largest, larger_stored<T>(y[0][i], y[1][i]));
        largest = lane_reduction<MAX>(widened_maximum<T>(largest), LANES_IN_ROW);
        by[half] = fp8_divisor_for(TFAN_E4M3, f32_from_bits(largest));
        const int row = thread_row(lane) + 8 * half;
        store_if(row < place.rows && lane % LANES_IN_ROW == 0,
                 a->y_scales + (int64_t)(place.col / FP8_BLOCK) * a->m + place.row + row,
                 by[half].scale);
    }
    uint8_t *chunk = claim_chunk(c);
    UNROLL for (int pair = 0; pair < 2 * CHUNK_PAIRS; pair += LANE_ROWS) {
        float q[4];
        UNROLL for (int i = 0; i < 4; i++)
            q[i] =
                quotient(half_of_pair<T>(y[pair / CHUNK_PAIRS][pair % CHUNK_PAIRS + i / 2], i % 2),
                         by[i / 2].scale, by[i / 2].reciprocal);
        const uint32_t codes = pack_fp8x4<TFAN_E4M3>(q[0], q[1], q[2], q[3]);
        *pair_in_chunk<uint16_t>(chunk, lane, pair) = (uint16_t)codes;
        *pair_in_chunk<uint16_t>(chunk, lane, pair + 1) = (uint16_t)(codes >> 16);
    }
    send_chunk(a, c, place, RESULT_FP8, place.col);
}

/* The tile's halves are the gate and up, so a thread has both for its columns. Arithmetic follows
 * every second store, so that none waits for a buffer. */
template <tfan_dtype T, gemm_kind KIND>
DEVICE_FN void glu_forward(const gemm_args *a, consumer<KIND> *c, const strip &place,
                           const float (&sums)[SUMS]) {
    uint32_t h[2][SIDES][CHUNK_PAIRS], y[2][CHUNK_PAIRS];
    UNROLL for (int panel = 0; panel < B_PANELS; panel++)
        pack_panel<T>(h[panel % 2][panel / 2], sums, panel);
    store_pairs(a, c, place, RESULT_GATE, 0, h[0][GATE]);
    store_pairs(a, c, place, RESULT_UP, 0, h[0][UP]);
    IN_GLU_FORM(a, activate_pairs, y[0], h[0]);
    store_pairs(a, c, place, RESULT_GATE, 1, h[1][GATE]);
    store_pairs(a, c, place, RESULT_UP, 1, h[1][UP]);
    IN_GLU_FORM(a, activate_pairs, y[1], h[1]);
    UNROLL for (int panel = 0; panel < 2; panel++)
        store_pairs(a, c, place, RESULT_Y, panel, y[panel]);
    if (KIND == GEMM_FP8 && a->writes[RESULT_FP8]) quantize_strip<T>(a, c, place, y);
}

/* ---- Its backward ---- */

struct routing {
    float weights[LANE_ROWS], dweights[LANE_ROWS];
};

/* Turns h into dh. */
template <tfan_dtype T, glu_form FORM>
DEVICE_FN void differentiate_pairs(const gemm_args *a, uint32_t (&y)[CHUNK_PAIRS],
                                   uint32_t (&h)[SIDES][CHUNK_PAIRS], const float (&dy)[PANEL_SUMS],
                                   routing *r) {
    UNROLL for (int i = 0; i < CHUNK_PAIRS; i++) {
        const float weight = r->weights[i % LANE_ROWS];
        glu_results results[2];
        UNROLL for (int j = 0; j < 2; j++) {
            results[j] = evaluate<FORM>(&a->formula, half_of_pair<T>(h[GATE][i], j),
                                        half_of_pair<T>(h[UP][i], j), weight * dy[2 * i + j]);
            r->dweights[i % LANE_ROWS] =
                fmaf(results[j].y, dy[2 * i + j], r->dweights[i % LANE_ROWS]);
        }
        y[i] = pack_pair<T>(weight * results[0].y, weight * results[1].y);
        UNROLL for (int side = 0; side < SIDES; side++)
            h[side][i] = pack_pair<T>(results[0].gradients[side], results[1].gradients[side]);
    }
}

/* Registers cannot be indexed, and a loop's code is a quarter of the size. */
DEVICE_FN void take_panel(float (&values)[PANEL_SUMS], const float (&sums)[SUMS], int panel) {
    UNROLL for (int choice = 0; choice < B_PANELS; choice++) {
        if (panel != choice) continue;
        UNROLL for (int i = 0; i < PANEL_SUMS; i++)
            values[i] = sums[choice * PANEL_SUMS + i];
        fence_registers(values);
    }
}

/* Before the products, which hide its wait. */
template <gemm_kind KIND>
DEVICE_FN routing load_routing(const gemm_args *a, const consumer<KIND> *c, const gemm_tile *tile) {
    routing r = {};
    UNROLL for (int half = 0; half < LANE_ROWS; half++) {
        const int row = c->warp * CHUNK_ROWS + thread_row() + 8 * half;
        if (epilogue_steps<KIND>(a) && row < tile->rows)
            r.weights[half] = a->weights[tile->row + row];
    }
    return r;
}

template <tfan_dtype T, gemm_kind KIND>
DEVICE_FN void glu_backward(const gemm_args *a, consumer<KIND> *c, const strip &place,
                            const float (&sums)[SUMS], routing r) {
    const int lane = opaque_lane_index();
    NO_UNROLL for (int panel = 0; panel < B_PANELS; panel++) {
        await_step(c);
        if (place.col + panel * PANEL_ROWS >= a->cols) {
            end_step(c);
            continue;
        }
        uint32_t h[SIDES][CHUNK_PAIRS], y[CHUNK_PAIRS];
        UNROLL for (int side = 0; side < SIDES; side++) {
            const uint8_t *panels = shared_of<KIND>()->panels[c->at.stage][side * A_PANELS];
            const uint32_t first =
                matrix_row(panels + c->warp * CHUNK_ROWS * PANEL_ROW_BYTES, lane);
            UNROLL for (int i = 0; i < CHUNK_PAIRS; i += 4)
                ldmatrix<false>(h[side] + i, matrix_step<PANEL_ROWS>(first, i / 4));
        }
        float dy[PANEL_SUMS] = {};
        take_panel(dy, sums, panel);
        IN_GLU_FORM(a, differentiate_pairs, y, h, dy, &r);
        end_step(c);
        store_pairs(a, c, place, RESULT_GATE, panel, h[GATE]);
        store_pairs(a, c, place, RESULT_UP, panel, h[UP]);
        store_pairs(a, c, place, RESULT_Y, panel, y);
    }
    if (!a->dweights) return;
    float *partials = a->dweights + place.col / TILE_COLS * a->dweights_stride + place.row;
    UNROLL for (int half = 0; half < LANE_ROWS; half++) {
        const int row = thread_row(lane) + 8 * half;
        store_if(row < place.rows && lane % LANES_IN_ROW == 0, partials + row,
                 row_sum(r.dweights[half]));
    }
}

/* ---- The choice ---- */

template <tfan_dtype T, gemm_kind KIND>
DEVICE_FN void finish_strip(const gemm_args *a, consumer<KIND> *c, const strip &place,
                            float (&sums)[SUMS], const routing &r) {
    constexpr bool MAY_BE_RAGGED_IN_M = KIND == GEMM_RAGGED_M || KIND == GEMM_FP8;
    if (KIND == GEMM_FP8 && a->column_scales && place.has_sums)
        apply_to_columns<TFAN_F32, true>(a, place, sums, a->column_scales);
    if (MAY_BE_RAGGED_IN_M && a->bias && place.has_sums) {
        if (a->sums_in_fp32) apply_to_columns<TFAN_F32, false>(a, place, sums, a->bias);
        if (!a->sums_in_fp32) apply_to_columns<T, false>(a, place, sums, a->bias);
    }
    if (MAY_BE_RAGGED_IN_M && a->epilogue == EPILOGUE_GLU) {
        glu_forward<T>(a, c, place, sums);
    } else if (epilogue_steps<KIND>(a)) {
        glu_backward<T>(a, c, place, sums, r);
    } else {
        store_sums<T>(a, c, place, sums);
    }
}
