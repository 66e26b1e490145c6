/* A warp's block of the mask, as bits: bit i % 32 of word i / 32 says whether register i is shown.
 */
#pragma once

#include "gpu/attention/marks.cuh"
#include "scores.cuh"

template <bool TRANSPOSED, int WORDS>
DEVICE_FN void read_mask_bytes(uint32_t (&shown)[WORDS], const tfan_attn_matrix *mask,
                               score_block block) {
    matrix_walk walk = walk_of<TRANSPOSED>(mask, 1, block);
#pragma unroll
    for (int word = 0; word < WORDS; word++) {
        shown[word] = 0;
#pragma unroll 1
        for (int first_bit = 0; first_bit < 32; first_bit += 16) {
            uint32_t bits = 0;
#pragma unroll
            for (int i = 0; i < 16; i++) {
                const uint32_t byte =
                    walk_has(&walk, i % 4) ? *(const uint8_t *)walk_element(&walk, i % 4) : 0;
                bits |= min(byte, 1u) << i;
                if (i % 4 == 3) walk_on(&walk);
            }
            shown[word] |= bits << first_bit;
        }
    }
}

DEVICE_FN const uint4 *mask_chunks(const tfan_attn_matrix *mask, score_block block, int query,
                                   int key) {
    return (const uint4 *)((const uint8_t *)mask->data + block.key + key +
                           attn_matrix_offset(mask, block.sequence, block.head, block.query + query,
                                              0));
}

/* The four lanes of two rows read 32 keys each, and sort their bits into a field of 16 for each
 * of the four. */
template <int WORDS>
DEVICE_FN void read_mask_rows(uint32_t (&shown)[WORDS], const tfan_attn_matrix *mask,
                              score_block block) {
    const int lane = opaque_lane_index();
    uint32_t fields[2] = {0, 0};
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const uint4 *chunks =
            mask_chunks(mask, block, lane / 4 + 8 * half, lane % (2 * WORDS) * 32);
        const uint4 low = chunks[0], high = chunks[1];
        const uint32_t words[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const uint32_t set = bytes_set(words[i]);
            fields[i % 2] |= ((set | set >> 7) & 0x00030003u) << (i / 2 * 4 + 2 * half);
        }
    }
#pragma unroll
    for (int reader = 0; reader < 2 * WORDS; reader++) {
        const uint32_t low = __shfl_sync(~0u, fields[0], lane / 4 * 4 + reader);
        const uint32_t high = __shfl_sync(~0u, fields[1], lane / 4 * 4 + reader);
        const uint32_t field = (lane & 2 ? high : low) >> lane % 2 * 16 & 0xFFFF;
        shown[reader / 2] = reader % 2 ? shown[reader / 2] | field << 16 : field;
    }
}

/* Bit n says whether byte n is not 0. The product gathers four bytes' bits at its top. */
DEVICE_FN uint32_t chunk_bits(uint4 chunk) {
    const uint32_t low = bytes_set(chunk.x) | bytes_set(chunk.y) << 4;
    const uint32_t high = bytes_set(chunk.z) | bytes_set(chunk.w) << 4;
    return low * 0x01020408u >> 24 | high * 0x01020408u >> 24 << 8;
}

/* A lane reads the 16 keys of two queries that are 32 apart, and each lane then takes its two keys
 * from those that read its queries. */
template <int WORDS>
DEVICE_FN void read_mask_columns(uint32_t (&shown)[WORDS], const tfan_attn_matrix *mask,
                                 score_block block) {
    const int lane = opaque_lane_index();
#pragma unroll
    for (int word = 0; word < WORDS; word++) {
        const uint32_t own = chunk_bits(*mask_chunks(mask, block, 64 * word + lane, 0)) |
                             chunk_bits(*mask_chunks(mask, block, 64 * word + 32 + lane, 0)) << 16;
        shown[word] = 0;
#pragma unroll
        for (int i = 0; i < 16; i += i % 2 ? 3 : 1) {
            const uint32_t four =
                __shfl_sync(~0u, own, register_column(i) + lane % 4 * 2) >> lane / 4 & 0x01010101u;
            shown[word] |= ((four | four >> 6) & 0x00050005u) << i;
        }
    }
}

template <bool TRANSPOSED, int WORDS>
DEVICE_FN void read_mask(uint32_t (&shown)[WORDS], const attn_options *o, score_block block) {
    const bool is_whole = block.query + (TRANSPOSED ? 64 * WORDS : FRAGMENT_ROWS) <= block.seq_q &&
                          block.key + (TRANSPOSED ? FRAGMENT_ROWS : 64 * WORDS) <= block.seq_k;
    if (!o->mask_is_aligned || !is_whole)
        read_mask_bytes<TRANSPOSED>(shown, &o->mask, block);
    else if (TRANSPOSED)
        read_mask_columns(shown, &o->mask, block);
    else
        read_mask_rows(shown, &o->mask, block);
}

template <int COUNT>
DEVICE_FN void hide_masked(float (&scores)[COUNT], const uint32_t (&shown)[COUNT / 32]) {
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        if (!(shown[i / 32] >> i % 32 & 1)) scores[i] = -INFINITY;
}
