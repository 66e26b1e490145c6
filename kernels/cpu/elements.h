/* Runs of stored elements to and from fp32, and sums over them. */
#pragma once

#include "common.h"

void widen(float *restrict to, const void *restrict from, tfan_dtype dtype, int64_t count);

/* Rounds to nearest, ties to even. Overflow gives infinity. */
void narrow(void *restrict to, tfan_dtype dtype, const float *restrict from, int64_t count);

/* Summed in eight interleaved parts, which vectorises and keeps the rounding error down. */
float dot(const float *a, const float *b, int64_t count);
float total(const float *a, int64_t count);
