/* Stands in for kernels/gpu/ptx/math.cuh, which says what these do. */
#pragma once

#include "gpu/vendor.h"

DEVICE_FN float fast_exp2(float x) { return flushed_exp2(x); }
DEVICE_FN float fast_reciprocal(float x) { return flushed(1 / flushed(x)); }

/* Rounded to 12 bits, which gives half the error that the instruction may have. */
DEVICE_FN float fast_tanh(float x) {
    return isnan(x) ? x : __uint_as_float((__float_as_uint(tanhf(x)) + 0x800) & ~0xFFFu);
}

DEVICE_FN float fast_log2(float x) { return log2f(flushed(x)); }
