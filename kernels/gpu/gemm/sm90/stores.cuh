/* How a consumer warp's 16 rows leave. It stages a chunk in a buffer of its own and has TMA store
 * that, so warps never wait for each other, and go on to the next tile while their last is stored.
 */
#pragma once

#include "products.cuh"

enum { CHUNK_PAIRS = PANEL_SUMS / 2 };

/* The warp's part of a tile. */
struct strip {
    int group, row, col;
    int rows;      /* that exist */
    int y, z;      /* of its chunks, in a result's tensor map */
    bool has_sums; /* or it is all zeros */
};

/* Ragged in M, a result's window starts 16 rows before its position, so that no coordinate is
 * negative. The rows that do not exist hang over its end. */
template <gemm_kind KIND>
DEVICE_FN strip strip_of(const gemm_args *a, const consumer<KIND> *c, const gemm_tile *tile) {
    const int row = tile->row + c->warp * CHUNK_ROWS;
    const int rows = min(max(tile->rows - c->warp * CHUNK_ROWS, 0), (int)CHUNK_ROWS);
    const bool in_k = is_ragged_in_k<KIND>(a);
    return {.group = tile->group,
            .row = row,
            .col = tile->col,
            .rows = rows,
            .y = in_k ? row : CHUNK_ROWS - rows,
            .z = in_k ? tile->group : row + rows,
            .has_sums = tile->depth.count > 0};
}

/* Waits until the next buffer's last chunk has been read. */
template <gemm_kind KIND> DEVICE_FN uint8_t *claim_chunk(const consumer<KIND> *c) {
    tma_wait_group_read<gemm_shared<KIND>::BUFFERS - 1>();
    __syncwarp();
    return shared_of<KIND>()->chunks[c->warp][c->buffer];
}

template <gemm_kind KIND>
DEVICE_FN void send_chunk(const gemm_args *a, consumer<KIND> *c, const strip &place, int result,
                          int col) {
    const uint32_t from = shared_address(shared_of<KIND>()->chunks[c->warp][c->buffer]);
    fence_proxy_async();
    __syncwarp();
    if (elect_one()) {
        if (result == RESULT_GATE && a->accumulates) {
            tma_reduce_add_3d(&a->results[result], col, place.y, place.z, from);
        } else {
            tma_store_3d(&a->results[result], col, place.y, place.z, from);
        }
        tma_commit_group();
    }
    c->buffer = (c->buffer + 1) & (gemm_shared<KIND>::BUFFERS - 1);
}

/* The strip's panel of that number, in 16 bits, if the result is wanted and has those columns. */
template <gemm_kind KIND>
DEVICE_FN void store_pairs(const gemm_args *a, consumer<KIND> *c, const strip &place, int result,
                           int panel, const uint32_t (&pairs)[CHUNK_PAIRS]) {
    const int col = place.col + panel * PANEL_ROWS;
    if (!a->writes[result] || col >= a->cols) return;
    stage_rows<CHUNK_ROWS>(claim_chunk(c), pairs, opaque_lane_index());
    send_chunk(a, c, place, result, col);
}

template <tfan_dtype T>
DEVICE_FN void pack_panel(uint32_t (&pairs)[CHUNK_PAIRS], const float (&sums)[SUMS], int panel) {
    const float *values = sums + panel * PANEL_SUMS;
    UNROLL for (int i = 0; i < CHUNK_PAIRS; i++)
        pairs[i] = pack_pair<T>(values[2 * i], values[2 * i + 1]);
}

/* Where the thread's pair of that number goes, in a chunk of such elements. */
template <typename Pair> DEVICE_FN Pair *pair_in_chunk(uint8_t *chunk, int lane, int pair) {
    const int byte = (pair / 2 * 4 + lane % 4) * (int)sizeof(Pair);
    return (Pair *)(chunk + swizzled(lane / 4, byte) + pair % 2 * 8 * PANEL_ROW_BYTES);
}

template <tfan_dtype T, gemm_kind KIND>
DEVICE_FN void store_sums(const gemm_args *a, consumer<KIND> *c, const strip &place,
                          const float (&sums)[SUMS]) {
    enum { FLOATS = PANEL_ROW_BYTES / sizeof(float) };
    if (!a->sums_in_fp32) {
        UNROLL for (int panel = 0; panel < B_PANELS; panel++) {
            uint32_t pairs[CHUNK_PAIRS];
            pack_panel<T>(pairs, sums, panel);
            store_pairs(a, c, place, RESULT_GATE, panel, pairs);
        }
        return;
    }
    const int lane = opaque_lane_index();
    UNROLL for (int first = 0; first < TILE_COLS; first += FLOATS) {
        if (place.col + first >= a->cols) break;
        uint8_t *chunk = claim_chunk(c);
        UNROLL for (int i = 0; i < FLOATS / 2; i += 2)
            *pair_in_chunk<float2>(chunk, lane, i / 2) =
                make_float2(sums[first / 2 + i], sums[first / 2 + i + 1]);
        send_chunk(a, c, place, RESULT_GATE, place.col + first);
    }
}
