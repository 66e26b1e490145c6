/* Vectors of LANES floats, in the compiler's own notation. The including file defines LANES, and
 * afterwards the functions that these headers only declare. */
#pragma once

#include <string.h>

#include "cpu/common/elements.h"

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef uint32_t lane_bits __attribute__((vector_size(4 * LANES)));

#define UNROLLED _Pragma("GCC unroll 16")

static inline floats broadcast(float value);

static inline floats load(const void *from) {
    floats value;
    memcpy(&value, from, sizeof value);
    return value;
}

static inline void store(float *to, floats value) { memcpy(to, &value, sizeof value); }

static inline floats only_where(lane_bits mask, floats a) { return (floats)((lane_bits)a & mask); }
