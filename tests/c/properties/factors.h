/* Random groups and factors of products, and the values that those stand for. */
#pragma once

#include "harness.h"

double value_at(const void *data, tfan_dtype dtype, int64_t index);
void set_value(const void *data, tfan_dtype dtype, int64_t index, float value);

static inline bool is_by_m(const tfan_gemm_params *p) { return p->ragged == TFAN_RAGGED_M; }
static inline int64_t grouped_rows(const tfan_gemm_params *p) { return is_by_m(p) ? p->m : p->k; }

static inline int64_t offset(const tfan_gemm_params *p, int64_t group) {
    return p->groups.offsets ? p->groups.offsets[group] : group * grouped_rows(p);
}

/* What of a factor belongs to a group. */
typedef struct {
    int64_t first_row, rows, first_term, terms;
} part;

part part_of(const tfan_gemm_params *p, const tfan_factor *f, int64_t group);
/* That part's [rows][terms], for the caller to free. */
double *values_of(const tfan_gemm_params *p, const tfan_factor *f, int64_t g);

tfan_groups draw_groups(int64_t rows);
/* Sets a, b and c's dtype, from the sizes and groups. Regular ones suit sm_90's kernel. */
void draw_factors(tfan_gemm_params *p, bool is_regular);
/* Fills the groups' parts. A few have a NaN. */
void draw_values(const tfan_gemm_params *p, const tfan_factor *f);
