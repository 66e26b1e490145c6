/* What happens to a warp's scores before the softmax, in both passes. The forward's warp has 16
 * queries by many keys; the backward's is TRANSPOSED, with 16 keys by many queries. */
#pragma once

#include <float.h>
#include <math.h>

#include "fragment.cuh"

typedef struct {
    int sequence, head;
    int query, key; /* the first of each, counted from the sequence's start */
    int seq_q, seq_k;
} score_block;

/* For a product of FP8 tiles. It is never 0, which would turn hidden scores into NaN. */
DEVICE_FN float fp8_score_factor(float query_factor, float key_scale) {
    return fmaf(query_factor, key_scale, FLT_MIN);
}

/* Hides, in each of the thread's two rows, the block's columns from `end` on. */
template <int COUNT>
DEVICE_FN void hide_from(float (&scores)[COUNT], int upper_end, int lower_end) {
    const int end[2] = {upper_end - thread_column(), lower_end - thread_column()};
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        if (register_column(i) >= end[register_half(i)]) scores[i] = -INFINITY;
}

template <int COUNT>
DEVICE_FN void hide_before(float (&scores)[COUNT], int upper_begin, int lower_begin) {
    const int begin[2] = {upper_begin - thread_column(), lower_begin - thread_column()};
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        if (register_column(i) < begin[register_half(i)]) scores[i] = -INFINITY;
}

/* A thread's way through its elements of a matrix, four registers (eight columns) at a time. */
typedef struct {
    uint8_t *first;
    int64_t row_bytes, column_bytes;
    int rows, columns; /* that are real, from the thread's first on */
} matrix_walk;

template <bool TRANSPOSED>
DEVICE_FN matrix_walk walk_of(const tfan_attn_matrix *m, int element_bytes, score_block block) {
    const int lane = fresh_lane_index(), row = lane / 4, column = lane % 4 * 2;
    const int query = block.query + (TRANSPOSED ? column : row);
    const int key = block.key + (TRANSPOSED ? row : column);
    uint8_t *first = (uint8_t *)m->data +
                     element_bytes * attn_matrix_offset(m, block.sequence, block.head, query, key);
    const int64_t query_bytes = element_bytes * m->query_stride;
    const int64_t key_bytes = element_bytes * m->key_stride;
    if (TRANSPOSED) return {first, key_bytes, query_bytes, block.seq_k - key, block.seq_q - query};
    return {first, query_bytes, key_bytes, block.seq_q - query, block.seq_k - key};
}

/* `i` is one of the four registers. */
DEVICE_FN bool walk_has(const matrix_walk *w, int i) {
    return 8 * register_half(i) < w->rows && i % 2 < w->columns;
}

DEVICE_FN void *walk_element(const matrix_walk *w, int i) {
    return w->first + 8 * register_half(i) * w->row_bytes + i % 2 * w->column_bytes;
}

DEVICE_FN void walk_on(matrix_walk *w) {
    w->first += 8 * w->column_bytes;
    w->columns -= 8;
}

/* Turns x into cap * tanh(x). The backward passes `derivatives`: the warp's shared
 * memory for 1 - tanh^2 in fp16, for which there are no registers. */
template <int COUNT>
DEVICE_FN void cap_scores(float (&scores)[COUNT], float cap, uint4 *derivatives) {
#pragma unroll
    for (int group = 0; group < COUNT / 8; group++) {
        uint32_t pairs[4];
#pragma unroll
        for (int pair = 0; pair < 4; pair++) {
            float *two = &scores[8 * group + 2 * pair];
            const float low = fast_tanh(two[0]), high = fast_tanh(two[1]);
            pairs[pair] = pack_pair<TFAN_F16>(fmaf(-low, low, 1), fmaf(-high, high, 1));
            two[0] = low * cap;
            two[1] = high * cap;
        }
        if (derivatives)
            derivatives[group * LANES + lane_index()] =
                make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]);
    }
}

template <int COUNT>
DEVICE_FN void apply_cap_derivatives(float (&gradients)[COUNT], const uint4 *derivatives) {
#pragma unroll
    for (int group = 0; group < COUNT / 8; group++) {
        const uint4 eight = derivatives[group * LANES + lane_index()];
        const uint32_t pairs[4] = {eight.x, eight.y, eight.z, eight.w};
#pragma unroll
        for (int pair = 0; pair < 4; pair++) {
            gradients[8 * group + 2 * pair] *= low_of_pair<TFAN_F16>(pairs[pair]);
            gradients[8 * group + 2 * pair + 1] *= high_of_pair<TFAN_F16>(pairs[pair]);
        }
    }
}

/* ALiBi. */
template <bool TRANSPOSED, int COUNT>
DEVICE_FN void subtract_distances(float (&scores)[COUNT], const attn_options *o,
                                  score_block block) {
    const float slope = LOG2_E * o->slopes[block.sequence * o->slopes_batch_stride + block.head];
    const int ahead = block.key - (block.query + block.seq_k - block.seq_q) +
                      attn_shift_of(o->shifts, block.sequence, block.seq_q);
    const int lane = fresh_lane_index();
    const int column_less_row = lane % 4 * 2 - lane / 4;
    const float first = (float)((TRANSPOSED ? -ahead : ahead) + column_less_row);
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        const float distance = first + (float)(register_column(i) - 8 * register_half(i));
        scores[i] = fmaf(-slope, fabsf(distance), scores[i]);
    }
}

/* Padding's tiles belong to sequences that have no slope and no seed. */
DEVICE_FN bool block_is_real(score_block block) { return block.seq_q > 0; }
