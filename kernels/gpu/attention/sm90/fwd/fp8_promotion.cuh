/* Promotion to fp32, which keeps the FP8 forward's wgmma accumulator small.
 *
 * An FP8 product adds with 13 bits after the accumulator's leading one, and truncates. Terms of one
 * sign thus lose a share that grows with their number: 1% at 512, and all from about 16000 on. So
 * every few key tiles, the accumulator's contents move to a promoted one, which fp32 instructions
 * add to.
 *
 * At head dim 128 that is in registers. Otherwise it is in shared memory, which at 256 has room
 * only for bf16, and what that rounds off stays in the accumulator. */
#pragma once

#include "gpu/attention/sm90/fragment.cuh"

enum { KEY_TILES_PER_PROMOTION = 4 };

template <int DIM> struct promoted_accumulator {
    float sums[DIM == 128 ? DIM / 2 : 1];
    float decay[2]; /* of each row, since the last promotion */
};

/* `memory` is the warp's own. */
DEVICE_FN uint4 *promoted_chunk(uint8_t *memory, int first_register) {
    return (uint4 *)memory + first_register / 8 * LANES + lane_index();
}

template <int DIM>
DEVICE_FN void begin_promotion(promoted_accumulator<DIM> *promoted, uint8_t *memory) {
    promoted->decay[0] = promoted->decay[1] = 1;
    clear(promoted->sums);
    if constexpr (DIM != 128) {
#pragma unroll
        for (int first = 0; first < DIM / 2; first += 8)
            *promoted_chunk(memory, first) = make_uint4(0, 0, 0, 0);
    }
}

DEVICE_FN void add_promoted_chunk(float *out, uint4 chunk, const float (&decay)[2]) {
    const uint32_t pairs[4] = {chunk.x, chunk.y, chunk.z, chunk.w};
#pragma unroll
    for (int pair = 0; pair < 4; pair++, out += 2) {
        out[0] = fmaf(low_of_pair<TFAN_BF16>(pairs[pair]), decay[pair % 2], out[0]);
        out[1] = fmaf(high_of_pair<TFAN_BF16>(pairs[pair]), decay[pair % 2], out[1]);
    }
}

/* Leaves the whole sum in `out`. */
template <int DIM>
DEVICE_FN void end_promotion(const promoted_accumulator<DIM> *promoted, uint8_t *memory,
                             float (&out)[DIM / 2]) {
    if constexpr (DIM == 128) {
#pragma unroll
        for (int i = 0; i < DIM / 2; i++)
            out[i] = fmaf(promoted->sums[i], promoted->decay[register_half(i)], out[i]);
    } else {
#pragma unroll
        for (int first = 0; first < DIM / 2; first += 8)
            add_promoted_chunk(out + first, *promoted_chunk(memory, first), promoted->decay);
        __syncwarp();
    }
}

template <int DIM>
DEVICE_FN void promote(promoted_accumulator<DIM> *promoted, uint8_t *memory,
                       float (&out)[DIM / 2]) {
    if constexpr (DIM == 128) {
#pragma unroll
        for (int i = 0; i < DIM / 2; i++)
            promoted->sums[i] = fmaf(promoted->sums[i], promoted->decay[register_half(i)], out[i]);
        clear(out);
    } else {
#pragma unroll
        for (int first = 0; first < DIM / 2; first += 8) {
            uint32_t pairs[4];
            add_promoted_chunk(out + first, *promoted_chunk(memory, first), promoted->decay);
#pragma unroll
            for (int pair = 0; pair < 4; pair++) {
                float *two = out + first + 2 * pair;
                pairs[pair] = pack_pair<TFAN_BF16>(two[0], two[1]);
                two[0] -= low_of_pair<TFAN_BF16>(pairs[pair]);
                two[1] -= high_of_pair<TFAN_BF16>(pairs[pair]);
            }
            *promoted_chunk(memory, first) = make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]);
        }
    }
    promoted->decay[0] = promoted->decay[1] = 1;
}
