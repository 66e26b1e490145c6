/* Copies a factor's panel to shared memory, a step of depth at a time. Whatever is outside the
 * panel becomes 0 there, and is not read. */
#pragma once

#include <type_traits>

#include "gpu/common/packet.cuh"
#include "gpu/common/patch.cuh"
#include "kernels.h"

enum { STEP_ROW_BYTES = LANES == 32 ? 128 : 64, FP8_CODES = 256 };

/* In shared memory, elements are of type T and lines are the rows of a Tile. */
template <tfan_dtype T, bool FP8, bool BY_ROWS> struct panel_reader {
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
    using Chunks = std::conditional_t<FP8, packet<TFAN_BF16, 8>, chunk_in_flight>[CHUNKS];

    const tfan_factor *factor;
    factor_panel panel;
    int chunked_steps;   /* later ones go an element at a time */
    int sources[CHUNKS]; /* of the next step's chunks, so that no copy waits for its gather */
};

template <typename Reader> DEVICE_FN int own_line(int chunk) {
    return (int)(threadIdx.x / Reader::LINE_CHUNKS) + chunk * Reader::LINES_AT_ONCE;
}

template <typename Reader> DEVICE_FN int own_element() {
    return (int)(threadIdx.x % Reader::LINE_CHUNKS) * Reader::CHUNK;
}

template <typename Reader> DEVICE_FN uint16_t *own_place(typename Reader::Tile *to, int chunk) {
    auto *line = (typename Reader::Element *)to->at[own_line<Reader>(chunk)];
    return (uint16_t *)(line + own_element<Reader>());
}

template <typename Reader> DEVICE_FN factor_panel panel_from(const Reader *reader, int step) {
    return panel_after(reader->panel, Reader::HAS_ROWS, step * Reader::DEPTH);
}

template <typename Reader> DEVICE_FN int source_in_step(const Reader *reader, int step, int line) {
    const row_span lines = panel_from(reader, step).lines;
    return line < lines.count ? source_line(reader->factor, lines.first + line) : -1;
}

template <typename Reader> DEVICE_FN void fetch_sources(Reader *reader, int step) {
    UNROLL for (int i = 0; i < Reader::CHUNKS; i++)
        reader->sources[i] = source_in_step(reader, step, own_line<Reader>(i));
}

template <typename Reader>
DEVICE_FN Reader open_panel(const tfan_gemm_params *p, factor_side side, const gemm_tile *tile) {
    const factor_panel panel = panel_of(p, side, tile, Reader::IS_FP8, Reader::HAS_ROWS);
    Reader reader = {factor_of(p, side), panel};
    const int64_t size = sizeof(typename Reader::Stored), line_bytes = panel.line_stride * size;
    const bool is_aligned =
        (((uintptr_t)reader.factor->data + panel.origin * size) | line_bytes) % 16 == 0;
    if (panel.step == 1 && is_aligned && line_bytes == (uint32_t)line_bytes)
        reader.chunked_steps = panel.length % Reader::CHUNK == 0 ? INT32_MAX
                               : Reader::HAS_ROWS                ? panel.length / Reader::DEPTH
                                                                 : 0;
    fetch_sources(&reader, 0);
    return reader;
}

/* On NVIDIA this may write to the tile at once. FP8's lines are always aligned, and padded with
 * zeros to whole chunks. */
template <typename Reader>
DEVICE_FN void start_step(Reader *reader, typename Reader::Chunks &chunks,
                          typename Reader::Tile *to, int step) {
    if (!Reader::IS_FP8 && step >= reader->chunked_steps) return;
    const factor_panel panel = panel_from(reader, step);
    const int element = own_element<Reader>();
    const auto *first =
        (const typename Reader::Stored *)reader->factor->data + panel.origin + element;
    const uint64_t line_bytes = (uint32_t)(panel.line_stride * sizeof *first);
    UNROLL for (int i = 0; i < Reader::CHUNKS; i++) {
        const bool exists = element < panel.length && has_line(reader->factor, reader->sources[i]);
        const char *from =
            (const char *)first + (uint32_t)(exists ? reader->sources[i] : 0) * line_bytes;
        if constexpr (Reader::IS_FP8)
            chunks[i] = load_packet<TFAN_BF16, 8>(from, 0, exists);
        else
            start_chunk(&chunks[i], own_place<Reader>(to, i), (const uint16_t *)from, exists);
    }
    if (!Reader::HAS_ROWS) fetch_sources(reader, step + 1);
}

/* The tile is whole after cp_async_wait_all() and a barrier. */
template <typename Reader>
DEVICE_FN void finish_step(const Reader *reader, const typename Reader::Chunks &chunks,
                           typename Reader::Tile *to, int step) {
    if (step < reader->chunked_steps) {
        UNROLL for (int i = 0; i < Reader::CHUNKS; i++)
            land_chunk(&chunks[i], own_place<Reader>(to, i));
        return;
    }
    using Element = typename Reader::Element;
    const factor_panel panel = panel_from(reader, step);
    const unsigned thread = opaque_thread_index();
    const int element = (int)(thread % Reader::LENGTH);
    const int64_t first = panel.origin + element * panel.step;
#pragma unroll 1
    for (int line = (int)(thread / Reader::LENGTH); line < Reader::LINES;
         line += GEMM_THREADS / Reader::LENGTH) {
        const int source = source_in_step(reader, step, line);
        const bool exists = element < panel.length && has_line(reader->factor, source);
        ((Element *)to->at[line])[element] =
            exists ? ((const Element *)reader->factor->data)[first + source * panel.line_stride]
                   : 0;
    }
}

/* The same for FP8. `widened` has each code's value in bf16, which holds every format's exactly. */
template <typename Reader>
DEVICE_FN void finish_fp8_step(const typename Reader::Chunks &chunks, typename Reader::Tile *to,
                               const uint16_t *widened) {
    UNROLL for (int i = 0; i < Reader::CHUNKS; i++) {
        packet<TFAN_BF16, 16> values;
        UNROLL for (int pair = 0; pair < 8; pair++) {
            const uint32_t codes = chunks[i].words[pair / 2] >> pair % 2 * 16;
            values.words[pair] = widened[codes & 0xFF] | (uint32_t)widened[codes >> 8 & 0xFF] << 16;
        }
        store_packet(own_place<Reader>(to, i), 0, true, values);
    }
}
