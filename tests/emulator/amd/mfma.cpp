/* v_mfma_f32_16x16x16 for bf16 and f16: D = A B + C, as AMD's matrix instruction calculator lays it
 * out. Element e of lane l is A[l % 16][4 * (l / 16) + e], and [4 * (l / 16) + e][l % 16] of the
 * others. */
#include "include/mfma.h"

#include "../machine.h"

namespace emulator {
namespace {

struct Operands {
    four_floats a, b, d;
};

__attribute__((no_sanitize("address"))) void multiply(Warp &warp, LaneSet) {
    using Column = float __attribute__((vector_size(64)));
    union {
        Column whole;
        four_floats quarters[4];
    } d;
    Column a[16];
    for (int lane = 0; lane < LANES; lane++)
        for (int e = 0; e < 4; e++)
            a[4 * (lane / 16) + e][lane % 16] = ((Operands *)warp.threads[lane].operands)->a[e];
    for (int column = 0; column < 16; column++) {
        Operands *holders[4];
        for (int quarter = 0; quarter < 4; quarter++) {
            holders[quarter] = (Operands *)warp.threads[16 * quarter + column].operands;
            d.quarters[quarter] = holders[quarter]->d;
        }
        for (int k = 0; k < 16; k++) d.whole += a[k] * holders[k / 4]->b[k % 4];
        for (int quarter = 0; quarter < 4; quarter++) holders[quarter]->d = d.quarters[quarter];
    }
}

constexpr Collective MFMA = {"MFMA", multiply};

four_floats mfma(Operands operands, bool broadcasts) {
    if (broadcasts) fault("the emulator has no MFMA that broadcasts");
    meet(MFMA, ALL_LANES, &operands);
    return operands.d;
}

four_floats widened(four_bf16s values) {
    using Words = uint32_t __attribute__((vector_size(16)));
    return (four_floats)(__builtin_convertvector(values, Words) << 16);
}

four_floats widened(four_f16s values) {
    const four_floats wide = __builtin_convertvector(values, four_floats);
#ifdef __gfx90a__
    return wide > -0x1p-14f && wide < 0x1p-14f ? 0 : wide;
#else
    return wide;
#endif
}

} // namespace
} // namespace emulator

four_floats __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(four_bf16s a, four_bf16s b, four_floats c,
                                                      int cbsz, int abid, int blgp) {
    return emulator::mfma({emulator::widened(a), emulator::widened(b), c}, cbsz | abid | blgp);
}

four_floats __builtin_amdgcn_mfma_f32_16x16x16f16(four_f16s a, four_f16s b, four_floats c, int cbsz,
                                                  int abid, int blgp) {
    return emulator::mfma({emulator::widened(a), emulator::widened(b), c}, cbsz | abid | blgp);
}

/* Lane l has A[l % 16][l / 16] and B[l / 16][l % 16]. */
four_floats __builtin_amdgcn_mfma_f32_16x16x4f32(float a, float b, four_floats c, int cbsz,
                                                 int abid, int blgp) {
    return emulator::mfma({four_floats{a}, four_floats{b}, c}, cbsz | abid | blgp);
}
