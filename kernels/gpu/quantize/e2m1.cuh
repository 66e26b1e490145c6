/* Eight values times `factor`, a power of two that leaves them below 8, as a word of E2M1 codes.
 *
 * Integer and logic instructions run at half the rate of the others, and a code is only half a
 * byte of traffic, so these do what they can in floating point and on whole words. */
#pragma once

#include "gpu/common/packet.cuh"
#include "gpu/ptx/packed.cuh"

#define EACH_NIBBLE(value) (0x11111111u * (value))
#define LOW_NIBBLES 0x0F0F0F0Fu

/* `sizes` has nibbles from 0 to 8, and `signs` the sign at the top of each. */
DEVICE_FN uint32_t saturated_codes(uint32_t sizes, uint32_t signs) {
    return (sizes - (sizes >> 3 & EACH_NIBBLE(1))) | (signs & EACH_NIBBLE(8));
}

/* Each byte of the result is the high nibble of `even`'s byte, and above it that of `odd`'s. */
DEVICE_FN uint32_t high_nibbles(uint32_t even, uint32_t odd) {
    return select_bits(LOW_NIBBLES, even >> 4, odd);
}

/* e2m1_encode(). The code of v is the least of 2v, v + 2 and v / 2 + 4, rounded. Each is formed in
 * the last bits of a float, so one fused multiply-add scales, offsets and rounds. */
DEVICE_FN uint32_t encode_e2m1(const float *values, float factor) {
    const float rounder = 0x1p22f; /* its last bit is worth 1/2 */
    uint32_t sizes = 0, signs = 0;
    UNROLL for (int i = 7; i >= 0; i--) {
        const float size = fabsf(values[i]);
        const uint32_t small = f32_bits(fmaf(size, factor, rounder));
        const uint32_t middle = f32_bits(fmaf(size, factor / 2, rounder + 1));
        const uint32_t large = f32_bits(fmaf(size, factor / 4, rounder + 2));
        sizes = sizes * 16 + min(min(small, middle), large);
        signs = signs << 4 | f32_bits(values[i]) >> 28;
    }
    return saturated_codes(sizes - EACH_NIBBLE(f32_bits(rounder)), signs);
}

/* |x| * factor + addend for a pair of bf16. `factor` is a power of two, and both it and `addend`
 * are exact in bf16. */
DEVICE_FN uint32_t scale_sizes_and_add(uint32_t x, float factor, float addend) {
    const uint32_t factors = __byte_perm(f32_bits(factor), 0, 0x3232);
    return abs_fma_bf16x2(x, factors, (f32_bits(addend) >> 16) * 0x10001u);
}

/* encode_e2m1() for four pairs of bf16, two values to an instruction. */
DEVICE_FN uint32_t encode_e2m1_from_bf16(const uint32_t *pairs, float factor) {
    const float rounder = 32; /* its last bit is worth 1/4 */
    uint32_t codes[4];
    UNROLL for (int i = 0; i < 4; i++)
        codes[i] = least_of_pairs(scale_sizes_and_add(pairs[i], factor / 2, rounder),
                                  scale_sizes_and_add(pairs[i], factor / 4, rounder + 0.5f),
                                  scale_sizes_and_add(pairs[i], factor / 8, rounder + 1));
    /* In bytes, values 0, 2, 1, 3 and 4, 6, 5, 7, each but the first plus the rounder's top byte.
     */
    const uint32_t first = codes[0] + codes[1] * 256, second = codes[2] + codes[3] * 256;
    const uint32_t top = f32_bits(rounder) >> 24, excess = top * 0x01000100u + top * 0x10101010u;
    const uint32_t sizes =
        __byte_perm(first, second, 0x5410) + __byte_perm(first, second, 0x7632) * 16;

    const uint32_t first_signs = __byte_perm(pairs[0], pairs[1], 0x7351);
    const uint32_t second_signs = __byte_perm(pairs[2], pairs[3], 0x7351);
    return saturated_codes(sizes - excess,
                           high_nibbles(__byte_perm(first_signs, second_signs, 0x5410),
                                        __byte_perm(first_signs, second_signs, 0x7632)));
}

/* e2m1_encode_stochastic(), with a byte of `draws` for each value. As fp16, v * 2^-14 has v's code
 * in bits 9 to 11 and below them the way to the next code, to which the draw is added. */
DEVICE_FN uint32_t encode_e2m1_stochastic(const float *values, float factor,
                                          const uint32_t *draws) {
    const float shrink = factor * 0x1p-14f;
    uint32_t top_bytes[2]; /* of the even values and of the odd */
    UNROLL for (int odd = 0; odd < 2; odd++) {
        uint32_t pairs[2];
        UNROLL for (int i = 0; i < 2; i++) {
            const float *first = values + 4 * i + odd;
            /* 2 * draw + 1 in each half. */
            const uint32_t nudges = __byte_perm(0x80, draws[i], odd ? 0x7050 : 0x6040) >> 7;
            pairs[i] = truncate_to_f16_pair(first[0] * shrink, first[2] * shrink) + nudges;
        }
        top_bytes[odd] = __byte_perm(pairs[0], pairs[1], 0x7531);
    }
    /* A byte is the sign, two zeros, a size from 0 to 8 in four bits, and one of the fraction. */
    const uint32_t sizes = select_bits(LOW_NIBBLES, top_bytes[0] >> 1, top_bytes[1] << 3);
    const uint32_t signs_and_eights = high_nibbles(top_bytes[0], top_bytes[1]);
    return (sizes - (signs_and_eights & EACH_NIBBLE(1))) | (signs_and_eights & EACH_NIBBLE(8));
}
