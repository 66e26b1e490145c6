/* Scalar arithmetic that is one instruction, most of it the special function unit's. */
#pragma once

#include "gpu/vendor.h"

#ifdef __HIPCC__

DEVICE_FN float fast_exp2(float x) { return __builtin_amdgcn_exp2f(x); }
DEVICE_FN float fast_reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }
DEVICE_FN float fast_tanh(float x) { return tanhf(x); }
DEVICE_FN float fast_log2(float x) { return __builtin_amdgcn_logf(x); }

#else

/* Results below 2^-126 become 0. */
DEVICE_FN float fast_exp2(float x) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
    return power;
}

/* For x from 2^-126 to 2^126. */
DEVICE_FN float fast_reciprocal(float x) {
    float reciprocal;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(x));
    return reciprocal;
}

/* Within 2^-11 of the result. */
DEVICE_FN float fast_tanh(float x) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
}

/* Takes a subnormal for 0. */
DEVICE_FN float fast_log2(float x) {
    asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

#endif
