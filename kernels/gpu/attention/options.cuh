/* The arithmetic of attention's options, on scores in registers. A strip that is TRANSPOSED has
 * keys as its rows. */
#pragma once

#include <math.h>

#include "gpu/common/strip.cuh"
#include "gpu/ptx/math.cuh"
#include "shared/softmax.h"
#include "variants.h"

typedef struct {
    int sequence, head;
    int query, key; /* the first of each, counted from the sequence's start */
    int seq_q, seq_k;
} score_block;

/* Turns two x into cap * tanh(x). Returns their 1 - tanh^2, in fp16. */
DEVICE_FN uint32_t cap_pair(float *scores, float cap) {
    const float low = fast_tanh(scores[0]), high = fast_tanh(scores[1]);
    scores[0] = low * cap;
    scores[1] = high * cap;
    return pack_pair<TFAN_F16>(fmaf(-low, low, 1), fmaf(-high, high, 1));
}

DEVICE_FN void uncap_pair(float *gradients, uint32_t derivatives) {
    gradients[0] *= low_of_pair<TFAN_F16>(derivatives);
    gradients[1] *= high_of_pair<TFAN_F16>(derivatives);
}

DEVICE_FN float biased(float score, float bias, float factor, float hiding) {
    return fmaf(bias <= hiding ? -INFINITY : bias, factor, score);
}

/* ALiBi. `column_less_row` is for the thread's first register. */
template <bool TRANSPOSED, int COUNT>
DEVICE_FN void subtract_distances(float (&scores)[COUNT], const attn_options *o, score_block block,
                                  int column_less_row) {
    const float slope = LOG2_E * o->slopes[block.sequence * o->slopes_batch_stride + block.head];
    const int ahead = block.key - (block.query + block.seq_k - block.seq_q) +
                      attn_shift_of(o->shifts, block.sequence, block.seq_q);
    const float first = (float)((TRANSPOSED ? -ahead : ahead) + column_less_row);
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        const float distance = first + (float)(register_column(i) - 8 * register_half(i));
        scores[i] = fmaf(-slope, fabsf(distance), scores[i]);
    }
}

/* Padding's tiles belong to sequences that have no slope and no seed. */
DEVICE_FN bool block_is_real(score_block block) { return block.seq_q > 0; }

DEVICE_FN uint64_t seed_of(const attn_options *o, int sequence, int head) {
    return o->seeds[(int64_t)sequence * o->heads + head];
}

/* Hides, in the thread's upper and lower row, the strip's columns from `end` on. */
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
