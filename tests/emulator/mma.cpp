/* mma.sync.m16n8k16, with the layouts of the PTX manual's figures. */
#include "machine.h"

namespace emulator {
namespace {

struct Operands {
    tfan_dtype dtype;
    float *d;
    const uint32_t *a, *b;
};

float element_of(uint32_t pair, int half, tfan_dtype dtype) {
    const uint16_t bits = pair >> 16 * half;
    return dtype == TFAN_F16 ? (float)__builtin_bit_cast(Half, bits)
                             : __builtin_bit_cast(float, (uint32_t)bits << 16);
}

void multiply(Warp &warp, LaneSet) {
    float a[16][16];
    Floats b[16], d[16];
    for (int lane = 0; lane < LANES; lane++) {
        const Operands &own = warp.operands<Operands>(lane);
        const int group = lane / 4, pair = lane % 4 * 2;
        for (int i = 0; i < 8; i++)
            a[group + i / 2 % 2 * 8][pair + i % 2 + i / 4 * 8] =
                element_of(own.a[i / 2], i % 2, own.dtype);
        for (int i = 0; i < 4; i++) {
            b[pair + i % 2 + i / 2 * 8][group] = element_of(own.b[i / 2], i % 2, own.dtype);
            d[group + i / 2 * 8][pair + i % 2] = own.d[i];
        }
    }
    for (int k = 0; k < 16; k++)
        for (int row = 0; row < 16; row++) d[row] += a[row][k] * b[k];
    for (int lane = 0; lane < LANES; lane++)
        for (int i = 0; i < 4; i++)
            warp.operands<Operands>(lane).d[i] = d[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
}

constexpr Collective MMA = {"mma.sync", multiply};

} // namespace

void mma_sync(tfan_dtype dtype, float *d, const uint32_t *a, const uint32_t *b) {
    Operands operands = {dtype, d, a, b};
    meet(MMA, ALL_LANES, &operands);
}

} // namespace emulator
