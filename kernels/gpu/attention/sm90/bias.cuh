/* A warp's block of the bias, and of its gradient.
 *
 * A staged bias goes through the warp's own shared memory, one step ahead of its use. Any other is
 * read element by element. Either way it counts as 0 outside the sequences, where it may be NaN. */
#pragma once

#include "scores.cuh"

/* Whether the block's first query can stand for all. L2 would be the limit if it were asked for
 * their one row over and over. */
DEVICE_FN bool has_one_row(const tfan_attn_matrix *bias, score_block block, int queries) {
    return bias->query_stride == 0 && block.query + queries <= block.seq_q;
}

/* The forward stages a tile of 16 rows, laid out as in descriptors.cuh. The backward stages 16
 * bytes for each lane and each 16 queries, in the order that ldmatrix wants. Neighbouring lanes
 * read neighbouring bytes, or L2 would be asked twice for each sector. */
template <bool TRANSPOSED, int COLUMNS>
DEVICE_FN void start_staging_bias(uint8_t *staging, const tfan_attn_matrix *bias,
                                  score_block block) {
    constexpr int ROW_LANES = TRANSPOSED ? 2 : COLUMNS / 8, ROWS_AT_ONCE = LANES / ROW_LANES;
    const unsigned lane = opaque_lane_index();
    const int row = (int)(lane / ROW_LANES);
    const int chunk = (int)(lane % ROW_LANES);
    const int query = block.query + row, key = block.key + 8 * chunk;
    const int bytes = 2 * clamp_int(block.seq_k - key, 0, 8);
    const uint16_t *from = (const uint16_t *)bias->data + key +
                           attn_matrix_offset(bias, block.sequence, block.head, query, 0);
#pragma unroll
    for (int pass = 0; pass < COLUMNS / 16; pass++, from += ROWS_AT_ONCE * bias->query_stride) {
        const unsigned tile_row = pass * ROWS_AT_ONCE + row;
        const unsigned place = TRANSPOSED
                                   ? (pass * LANES + row / 8 * 16 + chunk * 8 + row % 8) * 16
                                   : (chunk / 8 * FRAGMENT_ROWS + tile_row) * PANEL_ROW_BYTES +
                                         (chunk % 8 ^ tile_row % 8) * 16;
        cp_async_16(shared_address(staging) + place, from,
                    pass * ROWS_AT_ONCE < block.seq_q - query ? bytes : 0);
        if (!TRANSPOSED && pass == 0 && has_one_row(bias, block, FRAGMENT_ROWS)) break;
    }
}

/* Whether the backward's `next` block is the one that it has. */
template <int QUERIES>
DEVICE_FN bool is_staged_already(const tfan_attn_matrix *bias, score_block block,
                                 score_block next) {
    return has_one_row(bias, block, QUERIES) && has_one_row(bias, next, QUERIES) &&
           (bias->head_stride == 0 || block.head == next.head);
}

template <tfan_dtype T, bool TRANSPOSED, int COUNT>
DEVICE_FN void add_staged_bias(float (&scores)[COUNT], const uint8_t *staging,
                               const attn_options *o, score_block block) {
    const unsigned lane = opaque_lane_index();
    const uint32_t first =
        TRANSPOSED
            ? shared_address(staging) + 16 * lane
            : matrix_row(staging, has_one_row(&o->bias, block, FRAGMENT_ROWS) ? lane & 16 : lane);
    cp_async_wait_all();
    __syncwarp();
#pragma unroll
    for (int step = 0; step < COUNT / 8; step++) {
        uint32_t pairs[4];
        ldmatrix<TRANSPOSED>(pairs, TRANSPOSED ? first + step * LANES * 16
                                               : matrix_step<FRAGMENT_ROWS>(first, step));
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const float bias = i % 2 ? high_of_pair<T>(pairs[i / 2]) : low_of_pair<T>(pairs[i / 2]);
            scores[8 * step + i] =
                biased(scores[8 * step + i], bias, o->bias_factor, hiding_bias(T));
        }
    }
    __syncwarp();
}

/* A thread gathers half of its elements at a time, as floats, in its part of the staging memory. A
 * loop can do that, where one over the scores' registers would have to be unrolled. */
template <bool TRANSPOSED, int COUNT>
DEVICE_FN void add_strided_bias(float (&scores)[COUNT], const attn_options *o, score_block block,
                                uint8_t *staging) {
    const tfan_dtype dtype = o->bias.dtype;
    matrix_walk walk = walk_of<TRANSPOSED>(&o->bias, dtype_bytes(dtype), block);
    float4 *own = (float4 *)staging + opaque_lane_index();
#pragma unroll
    for (int first = 0; first < COUNT; first += COUNT / 2) {
#pragma unroll 1
        for (int group = 0; group < COUNT / 8; group += 4) {
            uint32_t bits[16];
#pragma unroll
            for (int i = 0; i < 16; i++) {
                const void *element = walk_element(&walk, i % 4);
                bits[i] = 0;
                if (walk_has(&walk, i % 4) && dtype == TFAN_F32)
                    bits[i] = *(const uint32_t *)element;
                if (walk_has(&walk, i % 4) && dtype != TFAN_F32)
                    bits[i] = *(const uint16_t *)element;
                if (i % 4 == 3) walk_on(&walk);
            }
#pragma unroll
            for (int i = 0; i < 16; i += 4)
                own[(group + i / 4) * LANES] =
                    make_float4(widen(bits[i], dtype), widen(bits[i + 1], dtype),
                                widen(bits[i + 2], dtype), widen(bits[i + 3], dtype));
        }
#pragma unroll
        for (int group = 0; group < COUNT / 8; group++) {
            const float4 four = own[group * LANES];
            const float biases[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
            for (int i = first + 4 * group; i < first + 4 * group + 4; i++)
                scores[i] = biased(scores[i], biases[i % 4], o->bias_factor, hiding_bias(dtype));
        }
    }
}

/* Turns products into scores in base 2, with the cap, the bias and the slopes. A staged bias for
 * `next` is started, unless its query or key is negative. */
template <tfan_dtype T, bool TRANSPOSED, int COUNT>
DEVICE_FN void change_scores(float (&scores)[COUNT], const attn_options *o, float scale_log2,
                             score_block block, score_block next, uint8_t *bias_staging,
                             uint4 *cap_derivatives) {
    const float factor = o->cap_out != 0 ? o->cap_in : scale_log2;
    scale_rows(scores, factor, factor);
    if (o->cap_out != 0) cap_scores(scores, o->cap_out, cap_derivatives);
    if (o->bias_is_staged) {
        add_staged_bias<T, TRANSPOSED>(scores, bias_staging, o, block);
        if (next.query >= 0 && next.key >= 0 &&
            !(TRANSPOSED && is_staged_already<2 * COUNT>(&o->bias, block, next)))
            start_staging_bias<TRANSPOSED, 2 * COUNT>(bias_staging, &o->bias, next);
    } else if (o->bias.data) {
        add_strided_bias<TRANSPOSED>(scores, o, block, bias_staging);
    }
    if (!o->slopes || !block_is_real(block)) return;
    const int lane = opaque_lane_index();
    subtract_distances<TRANSPOSED>(scores, o, block, lane % 4 * 2 - lane / 4);
}

/* L2 is limited by the number of requests, which is one for each query that an instruction touches.
 * So neighbouring lanes first trade, until each has four queries of one key in every eight.
 *
 * ptxas makes a branch of each predicated addition, so a WHOLE block goes without. */
template <bool WHOLE, int COUNT>
DEVICE_FN void add_elements(const tfan_attn_matrix *dbias, float factor, const float (&ds)[COUNT],
                            score_block block) {
    const int lane = opaque_lane_index();
    const bool is_odd = lane % 2;
    const int key = block.key + lane / 4 + 8 * is_odd, query = block.query + lane % 4 / 2 * 4;
    const int queries = key < block.seq_k ? block.seq_q - query : 0;
    float *to =
        (float *)dbias->data + attn_matrix_offset(dbias, block.sequence, block.head, query, key);
#pragma unroll
    for (int first = 0; first < COUNT; first += 4, to += 8 * dbias->query_stride) {
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const float upper = factor * ds[first + i], lower = factor * ds[first + 2 + i];
            const float traded = shuffle_xor(is_odd ? upper : lower, 1);
            red_add_if(WHOLE || 2 * first + i < queries, to + i * dbias->query_stride,
                       is_odd ? traded : upper);
            red_add_if(WHOLE || 2 * first + i + 2 < queries, to + (i + 2) * dbias->query_stride,
                       is_odd ? lower : traded);
        }
    }
}

/* Adds factor * ds to dbias. Where the queries share an element, the warp sums them first. */
template <int COUNT>
DEVICE_FN void add_to_dbias(const tfan_attn_matrix *dbias, float factor, const float (&ds)[COUNT],
                            score_block block) {
    if (dbias->query_stride == 0) {
        const matrix_walk walk = walk_of<true>(dbias, 4, block);
        float sums[2] = {0, 0};
#pragma unroll
        for (int i = 0; i < COUNT; i++) sums[register_half(i)] += ds[i];
#pragma unroll
        for (int half = 0; half < 2; half++)
            red_add_if(thread_column() == 0 && walk_has(&walk, 2 * half),
                       (float *)walk_element(&walk, 2 * half), factor * row_sum(sums[half]));
    } else if (block.key + FRAGMENT_ROWS <= block.seq_k && block.query + 2 * COUNT <= block.seq_q) {
        add_elements<true>(dbias, factor, ds, block);
    } else {
        add_elements<false>(dbias, factor, ds, block);
    }
}
