/* Writing out one warp's strip of an accumulator (strip.cuh). */
#pragma once

#include "gpu/attention/elements.cuh"
#include "gpu/common/strip.cuh"
#include "gpu/ptx/compiler.cuh"
#include "gpu/ptx/memory.cuh"
#include "gpu/sm90/descriptors.cuh"
#include "kernels.h"

/* Rounds the warp's rows and writes them in whole 128-byte lines, by way of `staging`: 16 rows of a
 * shared tile of TILE_ROWS that no other warp uses. Every staged byte is read back, so the writes
 * have landed on return and TMA may refill the tile without a proxy fence. */
template <tfan_dtype T, int TILE_ROWS, int COUNT>
DEVICE_FN void store_rows(global_rows to, const float (&values)[COUNT], uint8_t *staging) {
    const int lane = opaque_lane_index(), chunk = lane % 8;
    uint32_t pairs[COUNT / 2];
    pack<T>(pairs, values);
    stage_rows<TILE_ROWS>(staging, pairs, lane);
    __syncwarp();
    uint16_t *line = to.first + lane / 8 * to.stride + 8 * chunk;
#pragma unroll
    for (int pass = 0; pass < 4; pass++, line += 4 * to.stride) {
        const int row = 4 * pass + lane / 8;
#pragma unroll
        for (int panel = 0; panel < 2 * COUNT / PANEL; panel++) {
            const uint4 eight =
                *(const uint4 *)(staging + (panel * TILE_ROWS + row) * PANEL_ROW_BYTES +
                                 (chunk ^ row % 8) * 16);
            store_if(row < to.rows && panel * PANEL + 8 * chunk < to.columns, line + panel * PANEL,
                     eight);
        }
    }
    __syncwarp();
}

/* The same by way of a staging tile of 16 rows and one panel. */
template <tfan_dtype T, int COUNT>
DEVICE_FN void store_rows_by_panel(global_rows to, const float (&values)[COUNT], uint8_t *staging) {
#pragma unroll
    for (int first = 0; first < COUNT; first += PANEL / 2, to.first += PANEL, to.columns -= PANEL) {
        float panel[PANEL / 2];
#pragma unroll
        for (int i = 0; i < PANEL / 2; i++) panel[i] = values[first + i];
        store_rows<T, FRAGMENT_ROWS>(to, panel, staging);
    }
}

/* Writes fp32 fragments in register order, to shared or global memory. */
template <int COUNT> DEVICE_FN void store_fragments(float *to, const float (&values)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT / 4; i++)
        ((float4 *)to)[i * LANES + lane_index()] =
            make_float4(values[4 * i], values[4 * i + 1], values[4 * i + 2], values[4 * i + 3]);
}

template <int COUNT> DEVICE_FN void load_fragments(float (&values)[COUNT], const float *from) {
#pragma unroll
    for (int i = 0; i < COUNT; i += 4) {
        const float4 four = ((const float4 *)from)[i / 4 * LANES + lane_index()];
        values[i] = four.x, values[i + 1] = four.y, values[i + 2] = four.z, values[i + 3] = four.w;
    }
}
