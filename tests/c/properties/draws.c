/* Seeded random numbers. */
#include "harness.h"

static uint64_t state;

void seed_draws(uint64_t seed) { state = seed; }

/* SplitMix64. */
static uint64_t next_word(void) {
    uint64_t x = state += 0x9E3779B97F4A7C15u;
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9u;
    x = (x ^ x >> 27) * 0x94D049BB133111EBu;
    return x ^ x >> 31;
}

int64_t between(int64_t least, int64_t most) {
    return least + (int64_t)(next_word() % (uint64_t)(most - least + 1));
}

bool one_in(int64_t count) { return between(1, count) == 1; }

int64_t draw_size(int64_t most) {
    if (one_in(16)) return 0;
    const int64_t edge = ((int64_t)1 << between(3, 12)) + between(-1, 1);
    if (edge <= most && one_in(2)) return edge;
    return between(1, one_in(3) ? min_i64(most, 5) : most);
}

int64_t wild(void) {
    if (one_in(4)) return between(-1, 2);
    const int bits = one_in(4) ? (int)between(0, 63) : ONE_OF(int, 28, 29, 30, 31, 32, 48, 56, 63);
    const uint64_t size = ((uint64_t)1 << bits) + (uint64_t)between(-1, 1);
    return (int64_t)(one_in(6) ? -size : size);
}

void scramble(int64_t **fields) {
    const int64_t odds = between(1, 4);
    for (; *fields; fields++)
        if (one_in(odds)) **fields = one_in(5) ? 0 : wild();
}

tfan_dtype draw_dtype(void) { return ONE_OF(tfan_dtype, TFAN_F32, TFAN_BF16, TFAN_F16); }
