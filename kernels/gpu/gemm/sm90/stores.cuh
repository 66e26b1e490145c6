/* How a warpgroup's results leave: in rounds, each of which stages two panels for TMA to store.
 *
 * An SM writes only some 25 bytes a cycle, so whatever the buffers do not hold is waited for. A
 * round's fence and barriers take some 500 cycles more. Its first two warps each store a panel. */
#pragma once

#include "products.cuh"

enum { PANEL_PAIRS = PANEL_SUMS / 2 };

/* The warpgroup's part of a tile. */
struct tile_part {
    int group, row, col;
    int rows;      /* that exist */
    int y, z;      /* of its first row, in a result's tensor map */
    bool has_sums; /* or it is all zeros */
};

/* Ragged in M, a result's window starts a panel before its position, so that no coordinate is
 * negative. The rows that do not exist hang over its end. */
template <gemm_kind KIND>
DEVICE_FN tile_part part_of_tile(const gemm_args *a, const consumer<KIND> *c,
                                 const gemm_tile *tile) {
    const int row = tile->row + first_row(c),
              rows = min(tile->rows - first_row(c), (int)PANEL_ROWS);
    const bool in_k = is_ragged_in_k<KIND>(a);
    return {.group = tile->group,
            .row = row,
            .col = tile->col + first_column(c),
            .rows = rows,
            .y = in_k ? row : PANEL_ROWS - rows,
            .z = in_k ? tile->group : row + rows,
            .has_sums = tile->depth.count > 0};
}

/* Where a panel goes. It is left out unless that result is wanted, and has the column. */
struct panel_target {
    int result, x, y;
};

DEVICE_FN bool is_wanted(const gemm_args *a, panel_target to) {
    return a->writes[to.result] && to.x < a->result_cols;
}

template <gemm_kind KIND> DEVICE_FN void meet_warpgroup(const consumer<KIND> *c) {
    named_barrier_sync(1 + c->warp / 4, WARPGROUP);
}

template <gemm_kind KIND> DEVICE_FN uint8_t *round_buffer(const consumer<KIND> *c) {
    return shared_of<KIND>()->rounds[c->warp / 4][c->round][0];
}

/* Waits until the buffer's last round has been read. */
template <gemm_kind KIND> DEVICE_FN uint8_t *start_round(const consumer<KIND> *c) {
    tma_wait_group_read<gemm_shared<KIND>::ROUNDS - 1>();
    meet_warpgroup(c);
    return round_buffer(c);
}

template <bool MAY_ADD, gemm_kind KIND, int COUNT>
DEVICE_FN void end_round(const gemm_args *a, consumer<KIND> *c, int z,
                         const panel_target (&to)[COUNT]) {
    fence_proxy_async();
    meet_warpgroup(c);
    const int own = c->warp % 4;
    const auto [result, x, y] = own ? to[COUNT - 1] : to[0];
    const uint32_t from = shared_address(round_buffer(c) + own % COUNT * PANEL_BYTES);
    if (own < COUNT && is_wanted(a, {result, x, y}) && elect_one()) {
        if (MAY_ADD && a->accumulates) {
            tma_reduce_add_3d(&a->results[result], x, y, z, from);
        } else {
            tma_store_3d(&a->results[result], x, y, z, from);
        }
    }
    tma_commit_group();
    c->round = (c->round + 1) & (gemm_shared<KIND>::ROUNDS - 1);
}

/* A round of 16-bit panels. If the first is not wanted, neither is the second. */
template <bool MAY_ADD = false, bool TRANSPOSES = false, gemm_kind KIND>
DEVICE_FN void store_pairs(const gemm_args *a, consumer<KIND> *c, int z,
                           const panel_target (&to)[ROUND_PANELS],
                           const uint32_t (&pairs)[ROUND_PANELS][PANEL_PAIRS]) {
    if (!is_wanted(a, to[0])) return;
    const int lane = opaque_lane_index(), row = warp_row(c);
    uint8_t *panels = start_round(c);
    UNROLL for (int i = 0; i < ROUND_PANELS; i++, panels += PANEL_BYTES) {
        if (!TRANSPOSES) stage_rows<PANEL_ROWS>(panels + row * PANEL_ROW_BYTES, pairs[i], lane);
        /* Matrix m has the rows from 8 * (m % 2) on, and the columns from 8 * (m / 2) on. */
        const int first = swizzled(lane / 16 * 8 + lane % 8, 2 * (row + lane / 8 % 2 * 8));
        UNROLL for (int j = 0; TRANSPOSES && j < PANEL_PAIRS; j += 4)
            stmatrix<true>(shared_address(panels) + first + 4 * j * PANEL_ROW_BYTES, pairs[i] + j);
    }
    end_round<MAY_ADD>(a, c, z, to);
}

template <tfan_dtype T>
DEVICE_FN void pack_panel(uint32_t (&pairs)[PANEL_PAIRS], const float (&sums)[SUMS], int panel) {
    const float *values = sums + panel * PANEL_SUMS;
    UNROLL for (int i = 0; i < PANEL_PAIRS; i++)
        pairs[i] = pack_pair<T>(values[2 * i], values[2 * i + 1]);
}

/* Of an element in staged panels, whose rows go on from one to the next. */
template <typename Element>
DEVICE_FN Element *staged_element(uint8_t *panels, int row, int column) {
    const uint32_t byte = column * sizeof(Element);
    return (Element *)(panels + byte / PANEL_ROW_BYTES * PANEL_BYTES +
                       swizzled(row, (int)(byte % PANEL_ROW_BYTES)));
}

/* In fp32, a panel of sums is a whole round. */
template <bool TRANSPOSES, gemm_kind KIND>
DEVICE_FN void store_floats(const gemm_args *a, consumer<KIND> *c, int z, panel_target to,
                            const float *sums) {
    if (!is_wanted(a, to)) return;
    const int lane = opaque_lane_index(), first = lane % LANES_IN_ROW * COLUMN_RUN;
    uint8_t *panels = start_round(c);
    UNROLL for (int i = 0; i < PANEL_SUMS; i++) {
        const int row = warp_row(c) + thread_row(lane) + 8 * register_half(i);
        const int column = first + register_column(i);
        if (TRANSPOSES) *staged_element<float>(panels, column, row) = sums[i];
        if (!TRANSPOSES && i % 2 == 0)
            *staged_element<float2>(panels, row, column / 2) = make_float2(sums[i], sums[i + 1]);
    }
    end_round<true>(a, c, z, {to, {to.result, to.x + PANEL_ROW_BYTES / 4, to.y}});
}

template <tfan_dtype T, bool TRANSPOSES, gemm_kind KIND>
DEVICE_FN void store_sums(const gemm_args *a, consumer<KIND> *c, const tile_part &part,
                          const float (&sums)[SUMS]) {
    const auto target = [&](int panel) {
        constexpr int ACROSS = SPLITS_COLUMNS<KIND> ? B_PANELS / 2 : B_PANELS;
        const int x = part.col + panel % ACROSS * PANEL_ROWS,
                  y = part.y + panel / ACROSS * PANEL_ROWS;
        return TRANSPOSES ? panel_target{RESULT_GATE, y, x} : panel_target{RESULT_GATE, x, y};
    };
    if (a->sums_in_fp32) {
        UNROLL for (int panel = 0; panel < B_PANELS; panel++)
            store_floats<TRANSPOSES>(a, c, part.z, target(panel), sums + panel * PANEL_SUMS);
        return;
    }
    UNROLL for (int panel = 0; panel < B_PANELS; panel += ROUND_PANELS) {
        uint32_t pairs[ROUND_PANELS][PANEL_PAIRS];
        UNROLL for (int i = 0; i < ROUND_PANELS; i++)
            pack_panel<T>(pairs[i], sums, panel + i);
        store_pairs<true, TRANSPOSES>(a, c, part.z, {target(panel), target(panel + 1)}, pairs);
    }
}
