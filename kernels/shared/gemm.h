/* Where the elements and scales of a product's factors are, on every device. */
#pragma once

#include "formats.h"
#include "groups.h"
#include "turbofan/gemm.h"

typedef enum { FACTOR_A, FACTOR_B, FACTORS } factor_side;

/* An FP8 factor's scale for group g, row i and the b-th 128 of its depth is at
 *     g * by_group + (i >> row_shift) * by_row + b * by_block.
 * i is the data's row, after any gather. Under TFAN_RAGGED_K, b is the band's number. */
typedef struct {
    int64_t by_group, by_row, by_block;
    int row_shift;
} factor_scales;

SHARED_FN factor_scales scales_of_factor(const tfan_gemm_params *p, factor_side side) {
    const tfan_factor *factor = side == FACTOR_A ? &p->a : &p->b;
    const int64_t rows = side == FACTOR_B ? p->n : factor->gather ? factor->source_rows : p->m;
    const int64_t blocks = ceil_div(p->k, FP8_BLOCK);
    const bool rows_are_grouped = p->ragged == TFAN_RAGGED_M && side == FACTOR_A;
    const factor_scales by_scaling[] = {{1, 0, 0, 0},
                                        {rows_are_grouped ? 0 : rows, 1, 0, 0},
                                        {0, 1, rows, 0},
                                        {ceil_div(rows, FP8_BLOCK) * blocks, blocks, 1, 7}};
    return by_scaling[factor->scaling];
}
