/* Stored elements: their rows, their values as floats, dot products of packed ones, and their
 * rounding to FP8. */
#pragma once

#include "gpu/common/packet.cuh"
#include "gpu/vendor.h"
#include "shared/attention.h"
#include "shared/attention_fp8.h"

typedef struct {
    int row, head, batch;
} tile_origin;

/* 16-bit rows in global memory. Only `rows` of them and `columns` (a multiple of 8) exist. */
typedef struct {
    uint16_t *first;
    int64_t stride;
    int rows, columns;
} global_rows;

DEVICE_FN global_rows rows_at(const tfan_attn_tensor *t, tile_origin at, int rows, int dim,
                              int first_column = 0) {
    return {(uint16_t *)t->data + attn_offset(t, at.batch, at.row, at.head) + first_column,
            t->seq_stride, rows, dim - first_column};
}

/* An element in the low bits of a word. */
DEVICE_FN float widen(uint32_t bits, tfan_dtype dtype) {
    const float as_f16 = low_of_pair<TFAN_F16>(bits);
    return dtype == TFAN_F16 ? as_f16 : __uint_as_float(bits << (dtype == TFAN_BF16 ? 16 : 0));
}

template <tfan_dtype T> DEVICE_FN float dot_of_pairs(uint32_t a, uint32_t b, float sum) {
    sum = fmaf(low_of_pair<T>(a), low_of_pair<T>(b), sum);
    return fmaf(high_of_pair<T>(a), high_of_pair<T>(b), sum);
}

template <tfan_dtype T> DEVICE_FN float dot_of_eights(uint4 a, uint4 b, float sum) {
    sum = dot_of_pairs<T>(a.y, b.y, dot_of_pairs<T>(a.x, b.x, sum));
    return dot_of_pairs<T>(a.w, b.w, dot_of_pairs<T>(a.z, b.z, sum));
}

template <tfan_dtype T>
DEVICE_FN packet<T, 8> rounded_to_fp8(packet<T, 8> stored, attn_fp8_scale scale) {
    float values[8];
    unpack(values, stored);
    UNROLL for (float &value : values)
        value = attn_fp8_rounded(value, scale);
    return rounded<T>(values);
}
