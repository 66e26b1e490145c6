/* How tfan_attn_merge weighs its parts, on every device. */
#pragma once

#include <math.h>

#include "attention_remainder.h"
#include "turbofan/usp.h"

/* The parts, and then `earlier`. */
enum { MERGE_TERMS = TFAN_MERGED_PARTS + 1 };

typedef struct {
    int64_t batch, position, head;
} merge_row;

/* Rows are numbered as [batch][seq][heads]. */
SHARED_FN merge_row merge_row_at(const tfan_attn_merge_params *p, int64_t number) {
    const int64_t token = number / p->heads;
    const merge_row row = {token / p->seq, token % p->seq, number % p->heads};
    return row;
}

SHARED_FN const tfan_attn_part *merge_term(const tfan_attn_merge_params *p, int term) {
    return term < TFAN_MERGED_PARTS ? &p->parts[term] : &p->earlier;
}

SHARED_FN bool part_covers(const tfan_attn_part *part, merge_row row) {
    return row.position >= part->rows.first && row.position < part->rows.first + part->rows.count;
}

SHARED_FN void *part_row(const tfan_attn_part *part, tfan_dtype dtype, merge_row row) {
    return element_at(
        part->values.data, dtype,
        attn_offset(&part->values, row.batch, row.position - part->rows.first, row.head));
}

SHARED_FN int64_t merge_lse_index(const tfan_attn_merge_params *p, tfan_range rows, merge_row row) {
    return (row.batch * p->heads + row.head) * rows.count + row.position - rows.first;
}

SHARED_FN int64_t merge_remainder_offset(const tfan_attn_merge_params *p, tfan_range rows,
                                         merge_row row) {
    return merge_lse_index(p, rows, row) * remainder_row_bytes((int)p->dim);
}

/* To `count` of a part's values, from column `first` on, if it covers the row and has them. */
SHARED_FN void add_part_remainders(float *values, const tfan_attn_merge_params *p,
                                   const tfan_attn_part *part, merge_row row, int first,
                                   int count) {
    if (part->remainder && part_covers(part, row))
        add_remainders(values, part->remainder + merge_remainder_offset(p, part->rows, row), first,
                       count, p->dtype);
}

/* For as many sums, and what they were rounded to. */
SHARED_FN void write_merged_remainders(const tfan_attn_merge_params *p, merge_row row, int first,
                                       int count, const float *sums, const float *rounded) {
    const tfan_range all = {0, p->seq};
    write_remainders(p->remainder + merge_remainder_offset(p, all, row), (int)p->dim, first, count,
                     sums, rounded, p->dtype);
}

/* Sets each term's weight, and the row's lse if the result has one and `writes_lse`. */
SHARED_FN void merge_weights(float weights[MERGE_TERMS], const tfan_attn_merge_params *p,
                             merge_row row, bool writes_lse) {
    for (int i = 0; i < MERGE_TERMS; i++) weights[i] = 1;
    if (!p->lse) return;
    float top = -INFINITY, sum = 0;
    for (int i = 0; i < MERGE_TERMS; i++) {
        const tfan_attn_part *part = merge_term(p, i);
        weights[i] =
            part_covers(part, row) ? part->lse[merge_lse_index(p, part->rows, row)] : -INFINITY;
        top = fmaxf(top, weights[i]);
    }
    if (top == -INFINITY) top = 0;
    for (int i = 0; i < MERGE_TERMS; i++) sum += weights[i] = expf(weights[i] - top);
    const float inverse = sum == 0 ? 0 : 1 / sum;
    for (int i = 0; i < MERGE_TERMS; i++) weights[i] *= inverse;
    const tfan_range all = {0, p->seq};
    if (writes_lse) p->lse[merge_lse_index(p, all, row)] = top + logf(sum);
}
