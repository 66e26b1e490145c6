/* What the producer's threads copy with cp.async: gathered rows, which Hopper's TMA cannot load,
 * and FP8's scales. */
#pragma once

#include "shared.cuh"

/* Eight threads copy a panel's row, and each has every 16th. */
enum {
    ROW_THREADS = PANEL_ROW_BYTES / 16,
    COPY_ROWS = WARPGROUP / ROW_THREADS,
    PANEL_COPIES = PANEL_ROWS / COPY_ROWS,
};

DEVICE_FN int first_copied_row() { return (int)(threadIdx.x / ROW_THREADS); }
DEVICE_FN uint32_t copied_byte() { return threadIdx.x % ROW_THREADS * 16; }

/* The sources of the thread's rows from `first` on, or -1 outside the span. */
template <int COUNT>
DEVICE_FN void load_sources(int (&sources)[COUNT], const int32_t *gather, int first,
                            row_span span) {
    UNROLL for (int i = 0; i < COUNT; i++) {
        const int row = first + first_copied_row() + i * COPY_ROWS;
        sources[i] = (uint32_t)(row - span.first) < (uint32_t)span.count ? gather[row] : -1;
    }
}

/* The thread's row of that number, counted on through the panels, gets the 128 bytes from `start`
 * on of its source. */
DEVICE_FN void gather_row(const gemm_gather &from, const uint8_t *panels, int number, int source,
                          uint32_t start) {
    const uint32_t byte = start + copied_byte();
    const uint32_t to = shared_address(panels) + swizzled(first_copied_row(), (int)copied_byte());
    cp_async_if<16>((uint32_t)source < (byte < from.row_bytes ? from.rows : 0),
                    to + number * COPY_ROWS * PANEL_ROW_BYTES,
                    from.data + byte + (uint64_t)(uint32_t)source * from.stride_bytes);
}

/* ---- Ragged in M, a thread's sources stay for all of a tile's steps ---- */

struct gathered_rows {
    int sources[A_PANELS * PANEL_COPIES];
};

DEVICE_FN void start_gather(gathered_rows *g, const gemm_args *a, const gemm_tile &tile) {
    load_sources(g->sources, a->gather.sources, tile.row,
                 {tile.row, tile.depth.count ? tile.rows : 0});
}

DEVICE_FN void gather_step(gathered_rows *g, const gemm_args *a, const gemm_tile &tile, int step,
                           const uint8_t *stage) {
    UNROLL for (int i = 0; i < A_PANELS * PANEL_COPIES; i++)
        if (i / PANEL_COPIES < panels_of_a(tile))
            gather_row(a->gather, stage, i, g->sources[i], step * PANEL_ROW_BYTES);
}

/* ---- Ragged in K, they are loaded a step ahead ---- */

struct gathered_depth {
    int sources[PANEL_COPIES];
};

DEVICE_FN void start_gather(gathered_depth *g, const gemm_args *a, const gemm_tile &tile) {
    load_sources(g->sources, a->gather.sources, first_of_step(tile, 0), tile.depth);
}

DEVICE_FN void gather_step(gathered_depth *g, const gemm_args *a, const gemm_tile &tile, int step,
                           const uint8_t *stage) {
    const gathered_depth now = *g;
    load_sources(g->sources, a->gather.sources, first_of_step(tile, step + 1), tile.depth);
    UNROLL for (int i = 0; i < A_PANELS * PANEL_COPIES; i++)
        gather_row(a->gather, stage, i, now.sources[i % PANEL_COPIES],
                   2u * (tile.row + i / PANEL_COPIES * PANEL_ROWS));
}

/* ---- Scales. Those that are left out are 0. ---- */

/* The row of a's data whose scales the thread copies, or -1. */
DEVICE_FN int scaled_row(const gemm_args *a, const gemm_tile &tile) {
    const int row = tile.row + (int)threadIdx.x;
    if ((int)threadIdx.x >= tile.rows) return -1;
    const int32_t *sources = a->gather.sources;
    return !sources ? row : (uint32_t)sources[row] < a->gather.rows ? sources[row] : -1;
}

template <gemm_kind KIND>
DEVICE_FN void copy_scales(const gemm_args *a, const gemm_tile &tile, int step, int stage,
                           int a_row) {
    auto *scales = &shared_of<KIND>()->scales[stage];
    const int thread = (int)threadIdx.x, block = first_block<KIND>(a, tile) + step;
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
        const int row = row_of_b(a, tile.col, thread * PANEL_ROWS);
        copy(&scales->b[thread], a->factors[FACTOR_B], row >> 7, row < a->n && !a->column_scales);
    }
}
