/* E4M3 as the hardware has it: the conversion, and the short accumulator of Hopper's FP8 products.
 * It shares no code with the kernels that it checks. */
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "machine.h"

namespace emulator {
namespace {

using Ints = int32_t __attribute__((vector_size(sizeof(Floats))));

constexpr int SIGN = 0x80, NOT_A_NUMBER = 0x7F, FRACTION_BITS = 13;

const auto VALUES = [] {
    std::array<float, 256> values{};
    for (int code = 0; code < SIGN; code++) {
        const int exponent = code / 8, significand = code % 8 + (exponent > 0 ? 8 : 0);
        values[code] =
            code == NOT_A_NUMBER ? NAN : std::ldexp((float)significand, std::max(exponent, 1) - 10);
        values[SIGN + code] = -values[code];
    }
    return values;
}();

Ints magnitude_bits(Floats x) { return (Ints)x & INT32_MAX; }
Ints larger(Ints a, Ints b) { return a > b ? a : b; }

} // namespace

uint8_t round_to_e4m3(float value) {
    if (std::isnan(value)) return NOT_A_NUMBER;
    const float magnitude = std::min(std::fabs(value), 448.0f);
    const int exponent = (std::bit_cast<int>(std::max(magnitude, 0x1p-6f)) >> 23) - 127;
    const int steps = (int)std::rint(magnitude * std::bit_cast<float>((127 + 3 - exponent) << 23));
    return (std::signbit(value) ? SIGN : 0) | (8 * (exponent + 6) + steps);
}

void widen_e4m3(const uint8_t *from, int count, float *to) {
    for (int i = 0; i < count; i++) to[i] = VALUES[from[i]];
}

/* An E5M2 code is the upper half of an fp16. */
void widen_e5m2(const uint8_t *from, int count, float *to) {
    for (int i = 0; i < count; i++) to[i] = (float)std::bit_cast<Half>((uint16_t)(from[i] << 8));
}

/* The products and the accumulator are aligned to the largest exponent among them, and cut toward
 * zero to 13 bits after the point. So is their sum. */
Floats add_e4m3_products(Floats sums, const Floats a[E4M3_DEPTH], const float b[E4M3_DEPTH]) {
    Floats products[E4M3_DEPTH];
    Ints largest = magnitude_bits(sums);
    for (int k = 0; k < E4M3_DEPTH; k++) {
        products[k] = a[k] * b[k];
        largest = larger(largest, magnitude_bits(products[k]));
    }
    const Ints is_finite = largest >> 23 != 255;
    const Ints unit_exponent = larger((largest >> 23) - FRACTION_BITS, Ints{} + 1);
    const auto unit = (Floats)(unit_exponent << 23),
               per_unit = (Floats)((254 - unit_exponent) << 23);
    const auto in_units = [&](Floats x) {
        return __builtin_convertvector((Floats)((Ints)x & is_finite) * per_unit, Ints);
    };
    Ints total = in_units(sums);
    for (const Floats &product : products) total += in_units(product);
    const Ints cut = (Ints) __builtin_convertvector(total, Floats) & -(1 << (23 - FRACTION_BITS));
    /* Products are finite or NaN, so an infinity is the accumulator's. */
    return is_finite ? (Floats)cut * unit : largest == 255 << 23 ? sums : Floats{} + NAN;
}

} // namespace emulator
