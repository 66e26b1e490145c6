/* Philox4x32-7 with the key 0. Seven rounds are the fewest that pass BigCrush (Salmon et al.,
 * "Parallel random numbers: as easy as 1, 2, 3", 2011).
 *
 * The counter is (first, the seed's low word, second, the seed's high word). A seed in the key
 * would serve as well, but the round keys would then not be constants. */
#pragma once

#include "common.h"

typedef struct {
    uint32_t word[4];
} random_words;

/* Of a 64-bit product, ptxas would add the constant factor's high word, 0, with an instruction. */
SHARED_FN uint32_t high_product(uint32_t a, uint32_t b) {
#ifdef __CUDA_ARCH__
    return __umulhi(a, b);
#else
    return (uint32_t)((uint64_t)a * b >> 32);
#endif
}

SHARED_FN random_words philox(uint64_t seed, uint32_t first, uint32_t second) {
    random_words x = {{first, (uint32_t)seed, second, (uint32_t)(seed >> 32)}};
    for (uint32_t round = 0; round < 7; round++) {
        const uint32_t left = x.word[0], right = x.word[2];
        x.word[0] = high_product(right, 0xCD9E8D57u) ^ x.word[1] ^ round * 0x9E3779B9u;
        x.word[1] = right * 0xCD9E8D57u;
        x.word[2] = high_product(left, 0xD2511F53u) ^ x.word[3] ^ round * 0xBB67AE85u;
        x.word[3] = left * 0xD2511F53u;
    }
    return x;
}
