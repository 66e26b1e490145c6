/* How any kernel stores FP8: a thread divides a run of neighbouring values by their scale, and
 * writes the codes and that scale. Finding the amax is the kernel's own business. */
#pragma once

#include "gpu/ptx/packed.cuh"
#include "packet.cuh"

struct fp8_divisor {
    float scale, reciprocal;
};

DEVICE_FN fp8_divisor fp8_divisor_for(tfan_format format, float amax) {
    const float scale = fp8_scale(format, amax);
    return {scale, 1 / scale};
}

template <int N> struct alignas(N) fp8_codes {
    uint32_t words[N / 4];
};

#define EACH_BYTE(value) (0x01010101u * (value))

/* 0xFF in each byte whose top bit is set. */
DEVICE_FN uint32_t byte_mask(uint32_t flags) { return (flags >> 7 & EACH_BYTE(1)) * 0xFFu; }

/* An FNUZ code is twice the value in the format F that has the same fields. From 2 on, where twice
 * could overflow F, it is found as the value's own code with one added to the exponent. */
template <tfan_format F> DEVICE_FN uint32_t pack_fnuzx4(float a, float b, float c, float d) {
    const uint32_t once = pack_fp8x4<F>(a, b, c, d),
                   twice = pack_fp8x4<F>(2 * a, 2 * b, 2 * c, 2 * d);
    const uint32_t raised = (once & EACH_BYTE(0x7F)) + EACH_BYTE(1 << fp8_mantissa_bits(F));
    const uint32_t is_large = byte_mask(once << 1), is_nan = byte_mask(raised);
    const uint32_t size = select_bits(is_large, raised, twice) & EACH_BYTE(0x7F) & ~is_nan;
    const uint32_t is_nonzero = size + EACH_BYTE(0x7F);
    return select_bits(EACH_BYTE(0x80), (once & is_nonzero) | raised, size);
}

template <tfan_format F, bool FNUZ, int N> DEVICE_FN fp8_codes<N> encode_fp8(const float (&q)[N]) {
    fp8_codes<N> codes;
    UNROLL for (int i = 0; i < N; i += 4)
        codes.words[i / 4] = FNUZ ? pack_fnuzx4<F>(q[i], q[i + 1], q[i + 2], q[i + 3])
                                  : pack_fp8x4<F>(q[i], q[i + 1], q[i + 2], q[i + 3]);
    return codes;
}

/* No quotient is larger than the format's largest value by more than its rounding error. */
template <int N>
DEVICE_FN fp8_codes<N> encode_fp8(tfan_format format, const float (&quotients)[N]) {
    if (format == TFAN_E4M3) return encode_fp8<TFAN_E4M3, false>(quotients);
    if (format == TFAN_E5M2) return encode_fp8<TFAN_E5M2, false>(quotients);
    if (format == TFAN_E4M3_FNUZ) return encode_fp8<TFAN_E4M3, true>(quotients);
    return encode_fp8<TFAN_E5M2, true>(quotients);
}

/* A run's codes start at data[index], and its row's or block's scale is scales[scale_index]. */
struct fp8_destination {
    uint8_t *data;
    int64_t index;
    bool wanted;     /* or nothing is stored */
    int count;       /* of the row's columns from the run's first on; 0 or less for none */
    bool is_aligned; /* `index` and `count` are multiples of the run's length */
    float *scales;   /* NULL in all but one of the runs that share the scale */
    int64_t scale_index;
};

struct fp8_scaling {
    /* The row, or its block, has a scale of its own, for these magnitude_bits(). */
    bool by_row;
    uint32_t largest;
    /* Otherwise a tile or the tensor has one, which the kernel works out and stores once. */
    fp8_divisor by;
    float limit; /* to which values are clamped; 0 if none exceeds the scale's range */
};

template <tfan_dtype T, int N>
DEVICE_FN void store_fp8(fp8_destination to, tfan_format format, fp8_scaling scaling,
                         packet<T, N> run) {
    if (scaling.by_row) {
        scaling.by = fp8_divisor_for(format, f32_from_bits(scaling.largest));
        if (to.scales && to.wanted) to.scales[to.scale_index] = scaling.by.scale;
    }
    float values[N];
    unpack(values, run);
    if (scaling.limit > 0) {
        UNROLL for (float &value : values)
            value = fabsf(value) > scaling.limit ? copysignf(scaling.limit, value) : value;
    }
    UNROLL for (float &value : values)
        value = quotient(value, scaling.by.scale, scaling.by.reciprocal);
    const fp8_codes<N> codes = encode_fp8(format, values);
    if (!to.wanted || to.count <= 0) return;
    if (to.is_aligned) {
        *(fp8_codes<N> *)(to.data + to.index) = codes;
        return;
    }
    UNROLL for (int i = 0; i < N; i++)
        if (i < to.count) (to.data + to.index)[i] = (uint8_t)(codes.words[i / 4] >> i % 4 * 8);
}
