/* A step's part of a factor, on its way to shared memory. Whatever is outside the tile's rows or
 * depth becomes 0 there, and is not read. */
#pragma once

#include <type_traits>

#include "gpu/common/packet.cuh"
#include "gpu/common/patch.cuh"
#include "kernels.h"

enum { STEP_ROW_BYTES = LANES == 32 ? 128 : 64, FP8_CODES = 256 };

/* In shared memory, elements are of type T and lines are the rows of a Tile. */
template <tfan_dtype T, bool FP8, bool BY_ROWS> struct panel_copy {
    using Element = std::conditional_t<T == TFAN_F32, uint32_t, uint16_t>;
    using Stored = std::conditional_t<FP8, uint8_t, Element>;
    static constexpr bool IS_FP8 = FP8, HAS_ROWS = BY_ROWS;
    static constexpr int DEPTH = STEP_ROW_BYTES / sizeof(Element), BLOCK_STEPS = GEMM_TILE / DEPTH;
    static constexpr int LINES = BY_ROWS ? (int)GEMM_TILE : DEPTH,
                         LENGTH = GEMM_TILE * DEPTH / LINES;
    using Tile = shared_tile<LINES, LENGTH * sizeof(Element) / 2>;

    /* A thread takes the same 16 stored bytes of several lines. */
    static constexpr int CHUNK = 16 / sizeof(Stored), LINE_CHUNKS = LENGTH / CHUNK;
    static constexpr int LINES_AT_ONCE = GEMM_THREADS / LINE_CHUNKS, CHUNKS = LINES / LINES_AT_ONCE;
    std::conditional_t<FP8, packet<TFAN_BF16, 8>, chunk_in_flight> chunks[CHUNKS];
    bool in_chunks;
};

/* Its lines and length are those that exist, which may be more than the step has room for. */
template <typename Copy>
DEVICE_FN factor_panel panel_of_step(const tfan_gemm_params *p, factor_side side,
                                     const gemm_tile *tile, int step) {
    factor_panel panel =
        panel_of(p, side, tile, step / Copy::BLOCK_STEPS, Copy::IS_FP8, Copy::HAS_ROWS);
    const int skipped = step % Copy::BLOCK_STEPS * Copy::DEPTH;
    if (Copy::HAS_ROWS)
        panel.origin += skipped * panel.step, panel.length -= skipped;
    else
        panel.lines.first += skipped, panel.lines.count -= skipped;
    return panel;
}

DEVICE_FN int source_in_panel(const tfan_factor *factor, const factor_panel &panel, int line,
                              int element) {
    const bool exists = line < panel.lines.count && element < panel.length;
    return exists ? source_line(factor, panel.lines.first + line) : -1;
}

template <typename Copy> DEVICE_FN int own_line(int chunk) {
    return (int)(threadIdx.x / Copy::LINE_CHUNKS) + chunk * Copy::LINES_AT_ONCE;
}

template <typename Copy> DEVICE_FN int own_element() {
    return (int)(threadIdx.x % Copy::LINE_CHUNKS) * Copy::CHUNK;
}

template <typename Copy> DEVICE_FN uint16_t *own_place(typename Copy::Tile *to, int chunk) {
    return (uint16_t *)((typename Copy::Element *)to->at[own_line<Copy>(chunk)] +
                        own_element<Copy>());
}

/* On NVIDIA this may write to the tile at once. */
template <typename Copy>
DEVICE_FN void start_panel(Copy *copy, typename Copy::Tile *to, const tfan_gemm_params *p,
                           factor_side side, const gemm_tile *tile, int step) {
    const tfan_factor *factor = factor_of(p, side);
    const factor_panel panel = panel_of_step<Copy>(p, side, tile, step);
    const auto *first = (const typename Copy::Stored *)factor->data + panel.origin;
    /* FP8's lines are aligned, and padded with zeros to whole chunks. */
    copy->in_chunks =
        Copy::IS_FP8 || (panel.step == 1 && (uintptr_t)first % 16 == 0 &&
                         (panel.line_stride | min(panel.length, Copy::LENGTH)) % Copy::CHUNK == 0);
    if (!copy->in_chunks) return;

    int sources[Copy::CHUNKS];
    UNROLL for (int i = 0; i < Copy::CHUNKS; i++)
        sources[i] = source_in_panel(factor, panel, own_line<Copy>(i), own_element<Copy>());
    UNROLL for (int i = 0; i < Copy::CHUNKS; i++) {
        const auto *from = first + own_element<Copy>() + max(sources[i], 0) * panel.line_stride;
        if constexpr (Copy::IS_FP8)
            copy->chunks[i] = load_packet<TFAN_BF16, 8>(from, 0, sources[i] >= 0);
        else
            start_chunk(&copy->chunks[i], own_place<Copy>(to, i), (const uint16_t *)from,
                        sources[i] >= 0);
    }
}

/* The tile is whole after cp_async_wait_all() and a barrier. */
template <typename Copy>
DEVICE_FN void finish_panel(const Copy *copy, typename Copy::Tile *to, const tfan_gemm_params *p,
                            factor_side side, const gemm_tile *tile, int step) {
    if (copy->in_chunks) {
        UNROLL for (int i = 0; i < Copy::CHUNKS; i++)
            land_chunk(&copy->chunks[i], own_place<Copy>(to, i));
        return;
    }
    using Element = typename Copy::Element;
    const tfan_factor *factor = factor_of(p, side);
    const factor_panel panel = panel_of_step<Copy>(p, side, tile, step);
    const int element = (int)(threadIdx.x % Copy::LENGTH);
    const int64_t first = panel.origin + element * panel.step;
    NO_UNROLL for (int line = (int)(threadIdx.x / Copy::LENGTH); line < Copy::LINES;
                    line += GEMM_THREADS / Copy::LENGTH) {
        const int source = source_in_panel(factor, panel, line, element);
        ((Element *)to->at[line])[element] =
            source < 0 ? 0 : ((const Element *)factor->data)[first + source * panel.line_stride];
    }
}

/* The same for FP8. `widened` has each code's value in bf16, which holds every format's exactly. */
template <typename Copy>
DEVICE_FN void finish_fp8_panel(const Copy *copy, typename Copy::Tile *to,
                                const uint16_t *widened) {
    UNROLL for (int i = 0; i < Copy::CHUNKS; i++) {
        packet<TFAN_BF16, 16> values;
        UNROLL for (int pair = 0; pair < 8; pair++) {
            const uint32_t codes = copy->chunks[i].words[pair / 2] >> pair % 2 * 16;
            values.words[pair] = widened[codes & 0xFF] | (uint32_t)widened[codes >> 8 & 0xFF] << 16;
        }
        store_packet(own_place<Copy>(to, i), 0, true, values);
    }
}
