/* The quantisers' C API, and a proof by exhaustion of the GPU's division. test_api.py runs it. */
#include <stdalign.h>
#include <stdio.h>

#include "expect.h"
#include "shared/formats.h"

#define EXPECT_REFUSAL(p, field, value, words)                                                     \
    do {                                                                                           \
        tfan_quantize_params changed = p;                                                          \
        changed.field = value;                                                                     \
        const tfan_status status = tfan_quantize(&changed, &cpu, (tfan_workspace){0});             \
        EXPECT(status.code != TFAN_OK && strstr(status.why, words));                               \
    } while (0)

static const tfan_device cpu = {0};

static void rowwise_there_and_back(void) {
    const float x[2][2] = {{896, -2}, {0, 224}};
    alignas(16) uint8_t data[4], data_t[4];
    alignas(16) float scales[2] = {0}, scales_t[2] = {0}, y[4], maxima[4];
    const tfan_quantize_params p = {
        .x = x,
        .rows = 2,
        .cols = 2,
        .row_stride = 2,
        .col_stride = 1,
        .scaling = TFAN_PER_ROW,
        .plain = {.data = data, .scales = scales, .rows = 2, .cols = 2},
        .transposed = {.data = data_t, .scales = scales_t, .rows = 2, .cols = 2}};
    size_t bytes = 0;
    EXPECT(tfan_quantize_workspace(&p, &cpu, &bytes).code == TFAN_OK && bytes <= sizeof maxima);
    EXPECT(tfan_quantize(&p, &cpu, (tfan_workspace){maxima, bytes}).code == TFAN_OK);
    EXPECT(!memcmp(data, "\x7E\xB8\x00\x7E", 4) && scales[0] == 2 && scales[1] == 0.5f);
    EXPECT(!memcmp(data_t, "\x7E\x00\xC8\x7E", 4) && scales_t[0] == 2 && scales_t[1] == 0.5f);

    tfan_dequantize_params back = {
        .data = data, .scales = scales, .rows = 2, .cols = 2, .scaling = TFAN_PER_ROW, .y = y};
    EXPECT(tfan_dequantize(&back, &cpu).code == TFAN_OK);
    EXPECT(y[0] == 896 && y[1] == -2 && y[2] == 0 && y[3] == 224);
    back.format = TFAN_E2M1;
    EXPECT(strstr(tfan_dequantize(&back, &cpu).why, "TFAN_PER_BLOCK or TFAN_PER_TILE"));
    back.scaling = TFAN_PER_BLOCK;
    EXPECT(strstr(tfan_dequantize(&back, &cpu).why, "cols is 2"));

    const int64_t seed = 1;
    EXPECT_REFUSAL(p, rows, 2, "workspace has 0 bytes");
    EXPECT_REFUSAL(p, rows, -1, "x has -1 rows");
    EXPECT_REFUSAL(p, rows, 3, "the plain copy has 2 rows of 2; it must have at least 3 of 2");
    EXPECT_REFUSAL(p, x, NULL, "x must not be NULL");
    EXPECT_REFUSAL(p, scaling, TFAN_PER_TENSOR, "amax is NULL");
    EXPECT_REFUSAL(p, given_amax, y, "only TFAN_PER_TENSOR");
    EXPECT_REFUSAL(p, seed, &seed, "only MXFP4");
    EXPECT_REFUSAL(p, plain.hadamard, true, "only MXFP4");
    EXPECT_REFUSAL(p, plain.scales, NULL, "data and no scales");
    EXPECT_REFUSAL(p, transposed.data, data_t + 1, "aligned to 16 bytes");
}

/* Each field of the result has two names, which must be for the same bytes. */
#define EXPECT_ONE_FIELD(field)                                                                    \
    EXPECT(offsetof(tfan_quantize_params, field) == offsetof(tfan_quantize_params, y.field))

static void a_result_given_whole(void) {
    EXPECT_ONE_FIELD(format);
    EXPECT_ONE_FIELD(scaling);
    EXPECT_ONE_FIELD(plain);
    EXPECT_ONE_FIELD(transposed);
    EXPECT_ONE_FIELD(gemm_scales);
    EXPECT_ONE_FIELD(amax);

    const float x[2] = {114688, -2};
    alignas(16) uint8_t data[2];
    float scale = 0, amax = 0;
    tfan_quantized_tensor y = {
        .format = TFAN_E5M2, .plain = {data, &scale, 1, 2, false}, .amax = &amax};
    const tfan_quantize_params p = {.x = x, .rows = 1, .cols = 2, .col_stride = 1, .y = y};
    EXPECT(tfan_check_quantized(&y).code == TFAN_OK);
    EXPECT(tfan_quantize(&p, &cpu, (tfan_workspace){0}).code == TFAN_OK);
    EXPECT(!memcmp(data, "\x7B\xBC", 2) && scale == 2 && amax == 114688);

    y = (tfan_quantized_tensor){TFAN_E2M1, TFAN_PER_BLOCK, .transposed = {.rows = 1, .cols = 32}};
    EXPECT(tfan_check_quantized(&y).code == TFAN_OK);
    y.gemm_scales = true;
    EXPECT(strstr(tfan_check_quantized(&y).why, "the transposed copy has 1 rows of 32"));
    EXPECT(tfan_check_quantized(NULL).code == TFAN_INVALID);
}

#define ONE 0x3F800000u
enum { SIGNIFICANDS = 1 << 23 };

static inline int differs(float x, float scale, float reciprocal) {
    return f32_bits(quotient(x, scale, reciprocal)) != f32_bits(x / scale);
}

/* Exponents change nothing until the error term underflows, which takes a quotient below 2^-50. */
static void quotients_of_every_16_bit_significand_by_every_scale(void) {
    int64_t wrong = 0;
    for (uint32_t bits = ONE; bits < ONE + SIGNIFICANDS; bits++) {
        const float scale = f32_from_bits(bits), reciprocal = 1 / scale;
        int count = 0;
        for (uint32_t i = 0; i < 1024; i++)
            count += differs(f32_from_bits(ONE + (i << 13)), scale, reciprocal);
        wrong += count;
    }
    EXPECT(wrong == 0);
}

/* An fp32 x gets another code only if its quotient is within a few last bits of a tie, and every
 * tie of every format has five significant bits at most. */
static void quotients_of_fp32_beside_every_tie_by_every_scale(void) {
    int64_t wrong = 0;
    for (uint32_t bits = ONE; bits < ONE + SIGNIFICANDS; bits++) {
        const float scale = f32_from_bits(bits), reciprocal = 1 / scale;
        for (int tie = 16; tie < 32; tie++) {
            const uint32_t first = f32_bits((float)tie * scale) - 8;
            int count = 0;
            for (uint32_t i = 0; i < 16; i++)
                count += differs(f32_from_bits(first + i), scale, reciprocal);
            wrong += count;
        }
    }
    EXPECT(wrong == 0);
}

static void quotients_over_the_whole_range_give_the_same_codes(void) {
    int wrong = 0;
    for (int exponent = -40; exponent < 128; exponent++) {
        for (tfan_format format = TFAN_E4M3; format <= TFAN_E5M2_FNUZ; format++) {
            const float amax = 1.9371f * power_of_two(exponent), scale = fp8_scale(format, amax);
            for (uint32_t bf16 = 0; bf16 < 1 << 16; bf16++) {
                const float x = f32_from_bits(bf16 << 16);
                wrong += fabsf(x) <= amax && fp8_encode(format, quotient(x, scale, 1 / scale)) !=
                                                 fp8_encode(format, x / scale);
            }
        }
    }
    EXPECT(wrong == 0);
}

int main(void) {
    rowwise_there_and_back();
    a_result_given_whole();
    quotients_of_every_16_bit_significand_by_every_scale();
    quotients_of_fp32_beside_every_tie_by_every_scale();
    quotients_over_the_whole_range_give_the_same_codes();
    printf("%d failures\n", failures);
    return failures > 0;
}
