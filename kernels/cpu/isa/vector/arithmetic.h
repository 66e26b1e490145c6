/* Arithmetic lane by lane: what each path defines, and the exponential that is built on it. */
#pragma once

#include "lanes.h"

static inline floats multiply_add(floats a, floats b, floats c);
/* b where either is NaN. */
static inline floats larger(floats a, floats b);
static inline floats smaller(floats a, floats b);
static inline bool any_differ(floats a, floats b);
/* 0 where x < least, else a * b. */
static inline floats product_unless_below(floats a, floats b, floats x, float least);

/* exp(x) = 2^n exp(r), for n = round(x / ln 2) and r = x - n ln 2. As |r| < 0.35, Taylor's series
 * up to r^7 is within a tenth of a rounding step, and up to r^4 within 2^-14. A result below the
 * normal floats is 0. x must not exceed 89, which gives infinity. */
SPECIALISED floats exponential(floats x, bool coarse) {
    /* Adding this rounds to an integer, and leaves it plus fp32's exponent bias in the low bits. */
    const floats rounder = broadcast(0x1.8p23f + 127);
    const floats biased = multiply_add(x, broadcast(LOG2_E), rounder), n = biased - rounder;
    floats r, series = broadcast(1.0f / 24);
    if (coarse) {
        r = multiply_add(n, broadcast(-LN_2), x);
    } else {
        /* ln 2 in two parts, the first so short that its product is exact. */
        r = multiply_add(n, broadcast(-0x1.62e4p-1f), x);
        r = multiply_add(n, broadcast(-0x1.7f7d1cp-20f), r);
        floats tail = multiply_add(r, broadcast(1.0f / 5040), broadcast(1.0f / 720));
        tail = multiply_add(tail, r, broadcast(1.0f / 120));
        series = multiply_add(tail, r, series);
    }
    series = multiply_add(series, r, broadcast(1.0f / 6));
    series = multiply_add(series, r, broadcast(1.0f / 2));
    series = multiply_add(series, r, broadcast(1));
    series = multiply_add(series, r, broadcast(1));
    return product_unless_below(series, (floats)((lane_bits)biased << 23), x, -87.0f);
}
