/* clang's builtins for AMD's matrix cores. */
#pragma once

using four_floats = float __attribute__((vector_size(16)));
using four_bf16s = short __attribute__((vector_size(8)));
using four_f16s = _Float16 __attribute__((vector_size(8)));

/* The last three arguments broadcast parts of the operands. */
four_floats __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(four_bf16s a, four_bf16s b, four_floats c,
                                                      int cbsz, int abid, int blgp);
four_floats __builtin_amdgcn_mfma_f32_16x16x4f32(float a, float b, four_floats c, int cbsz,
                                                 int abid, int blgp);
four_floats __builtin_amdgcn_mfma_f32_16x16x16f16(four_f16s a, four_f16s b, four_floats c, int cbsz,
                                                  int abid, int blgp);
