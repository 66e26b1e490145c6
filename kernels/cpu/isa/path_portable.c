/* The path for any CPU. Four floats are one register on all that torch runs on. */
#include "paths.h"

#define LANES 4
#define BLOCK_VECTORS 2
#include "vector/kernels.h"

static inline floats choose(lane_bits mask, floats a, floats b) {
    return (floats)(((lane_bits)a & mask) | ((lane_bits)b & ~mask));
}

static inline floats broadcast(float value) { return (floats){value, value, value, value}; }
static inline floats multiply_add(floats a, floats b, floats c) { return a * b + c; }
static inline floats larger(floats a, floats b) { return choose((lane_bits)(a > b), a, b); }
static inline floats smaller(floats a, floats b) { return choose((lane_bits)(a < b), a, b); }
static inline floats zip_low(floats a, floats b) { return (floats){a[0], b[0], a[1], b[1]}; }
static inline floats zip_high(floats a, floats b) { return (floats){a[2], b[2], a[3], b[3]}; }

static inline bool any_differ(floats a, floats b) {
    const lane_bits differs = (lane_bits)(a != b);
    return differs[0] | differs[1] | differs[2] | differs[3];
}

static inline floats product_unless_below(floats a, floats b, floats x, float least) {
    return only_where(~(lane_bits)(x < least), a * b);
}

const vector_kernels portable_kernels = VECTOR_KERNELS;
