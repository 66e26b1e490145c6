/* What the options do to one strip of scores, and to its gradient. Both passes have queries as
 * rows. Matrices are read element by element, so any strides will do. */
#pragma once

#include "gpu/attention/elements.cuh"
#include "gpu/attention/options.cuh"
#include "gpu/common/cores.cuh"
#include "gpu/ptx/compiler.cuh"
#include "kernels.h"

/* Calls visit(i, offset) for each register whose query and key are real. */
template <int COUNT, typename Visit>
DEVICE_FN void for_real_elements(const tfan_attn_matrix *m, score_block block, Visit visit) {
    const int query = block.query + thread_row(), key = block.key + thread_column();
    const int64_t first = attn_matrix_offset(m, block.sequence, block.head, query, key);
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        if (8 * register_half(i) < block.seq_q - query && register_column(i) < block.seq_k - key)
            visit(i, first + 8 * register_half(i) * m->query_stride +
                         register_column(i) * m->key_stride);
}

template <typename Element, int COUNT>
DEVICE_FN void read_elements(uint32_t (&bits)[COUNT], const tfan_attn_matrix *m,
                             score_block block) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) bits[i] = 0;
    for_real_elements<COUNT>(m, block,
                             [&](int i, int64_t at) { bits[i] = ((const Element *)m->data)[at]; });
}

/* Turns products into scores in base 2, with the cap, the bias and the slopes. With a cap,
 * `derivatives` gets its 1 - tanh^2, as fp16. */
template <int COUNT>
DEVICE_FN void change_scores(float (&scores)[COUNT], const attn_options *o, float scale_log2,
                             score_block block, uint32_t (&derivatives)[COUNT / 2]) {
    const float factor = o->cap_out != 0 ? o->cap_in : scale_log2;
    scale_rows(scores, factor, factor);
    if (o->cap_out != 0) {
#pragma unroll
        for (int i = 0; i < COUNT / 2; i++) derivatives[i] = cap_pair(&scores[2 * i], o->cap_out);
    }
    if (o->bias.data) {
        uint32_t bits[COUNT];
        if (o->bias.dtype == TFAN_F32)
            read_elements<uint32_t>(bits, &o->bias, block);
        else
            read_elements<uint16_t>(bits, &o->bias, block);
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            scores[i] = biased(scores[i], widen(bits[i], o->bias.dtype), o->bias_factor,
                               hiding_bias(o->bias.dtype));
    }
    if (o->slopes) subtract_distances<false>(scores, o, block, thread_column() - thread_row());
}

template <int COUNT>
DEVICE_FN void hide_masked(float (&scores)[COUNT], const tfan_attn_matrix *mask,
                           score_block block) {
    uint32_t shown[COUNT];
    read_elements<uint8_t>(shown, mask, block);
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        if (!shown[i]) scores[i] = -INFINITY;
}

template <typename Patch>
DEVICE_FN void hide_outside_band(Patch &scores, attn_band band, int query, int key) {
    const auto for_strips = [&](auto hide) {
        const int row = thread_row((int)(opaque_thread_index() % LANES));
#pragma unroll
        for (int strip = 0; strip < Patch::STRIPS; strip++) {
            const int upper = query + 16 * strip + row;
            hide(scores.strips[strip], upper, upper + 8 * LOWER_ROW);
        }
    };
    if (band_key_end(band, query) < key + Patch::COLUMNS)
        for_strips([&](auto &strip, int upper, int lower) {
            hide_from(strip, band_key_end(band, upper) - key, band_key_end(band, lower) - key);
        });
    if (band_key_begin(band, query + Patch::ROWS - 1) > key)
        for_strips([&](auto &strip, int upper, int lower) {
            hide_before(strip, band_key_begin(band, upper) - key,
                        band_key_begin(band, lower) - key);
        });
}

/* Everything between a warp's product and the exponential. Returns the factor that is left to
 * apply. */
template <bool GENERAL, typename Patch>
DEVICE_FN float adjust_scores(Patch &scores, const portable_problem *p, attn_band band,
                              score_block block, bool reads_mask,
                              uint32_t (&derivatives)[Patch::STRIPS][Patch::COUNT / 2]) {
    const bool changes = GENERAL && p->options.changes_scores;
    score_block own = block;
#pragma unroll
    for (int strip = 0; strip < Patch::STRIPS; strip++, own.query += 16) {
        if (changes)
            change_scores(scores.strips[strip], &p->options, p->scale_log2, own,
                          derivatives[strip]);
        if (GENERAL && reads_mask) hide_masked(scores.strips[strip], &p->options.mask, own);
    }
    hide_outside_band(scores, band, block.query, block.key);
    return changes ? 1 : p->scale_log2;
}

/* A bit for each register, set where dropout keeps its weight. */
template <int COUNT> DEVICE_FN uint64_t draw_kept(const attn_options *o, score_block block) {
    const uint64_t seed = seed_of(o, block.sequence, block.head);
    uint64_t kept = 0;
#pragma unroll
    for (int i = 0; i < COUNT; i += 2) {
        /* On NVIDIA the four pairs of a square share a counter, and the compiler draws once. */
        const uint32_t row = thread_row() + 8 * register_half(i);
        const uint32_t column = thread_column() + register_column(i % SQUARE_REGISTERS);
        const random_words draws = dropout_draws_of(
            seed, (uint32_t)block.query / 16, (uint32_t)block.key / 16 + i / SQUARE_REGISTERS,
            LANES == 32 ? lane_index() : row % 8 * 4 + column % 8 / 2);
        const uint32_t word = column < 8 ? (row < 8 ? draws.word[0] : draws.word[1])
                                         : (row < 8 ? draws.word[2] : draws.word[3]);
        const uint32_t pair = dropout_kept_pair(word, o->dropout.threshold);
        kept |= (uint64_t)((pair >> 15 & 1) | (pair >> 30 & 2)) << i;
    }
    return kept;
}

template <int COUNT> DEVICE_FN void drop(float (&values)[COUNT], uint64_t kept) {
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        if (!(kept >> i & 1)) values[i] = 0;
}

/* Adds factor * ds to dbias. Where the queries share an element, the warp sums them first. */
template <int COUNT>
DEVICE_FN void add_to_dbias(const tfan_attn_matrix *dbias, float factor, const float (&ds)[COUNT],
                            score_block block) {
    const bool sums_queries = dbias->query_stride == 0;
    float terms[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; i++) terms[i] = factor * ds[i];
    if (sums_queries) {
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            if (register_half(i) == 0)
                terms[i] = column_sum(terms[i] + (LANE_ROWS == 2 ? terms[i ^ 2] : 0));
        block.seq_q = min(block.seq_q, block.query + 1);
    }
    for_real_elements<COUNT>(
        dbias, block, [&](int i, int64_t at) { atomicAdd((float *)dbias->data + at, terms[i]); });
}
