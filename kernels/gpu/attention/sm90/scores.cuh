/* What happens to a warp's scores before the softmax, in both passes. The forward's warp has 16
 * queries by many keys; the backward's is TRANSPOSED, with 16 keys by many queries. */
#pragma once

#include <math.h>

#include "fragment.cuh"
#include "gpu/attention/options.cuh"

/* A thread's way through its elements of a matrix, four registers (eight columns) at a time. */
typedef struct {
    uint8_t *first;
    int64_t row_bytes, column_bytes;
    int rows, columns; /* that are real, from the thread's first on */
} matrix_walk;

template <bool TRANSPOSED>
DEVICE_FN matrix_walk walk_of(const tfan_attn_matrix *m, int element_bytes, score_block block) {
    const int lane = opaque_lane_index(), row = lane / 4, column = lane % 4 * 2;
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
        for (int pair = 0; pair < 4; pair++)
            pairs[pair] = cap_pair(&scores[8 * group + 2 * pair], cap);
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
        for (int pair = 0; pair < 4; pair++)
            uncap_pair(&gradients[8 * group + 2 * pair], pairs[pair]);
    }
}
