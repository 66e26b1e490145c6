/* Merges the blocks of a ring, a row at a time. */
#include "merge.h"

#include "cpu/common/elements.h"
#include "cpu/common/tasks.h"
#include "shared/usp_merge.h"

static void merge_one_row(const void *argument, int64_t number) {
    const tfan_attn_merge_params *p = argument;
    const merge_row row = merge_row_at(p, number);
    float weights[MERGE_TERMS], values[TFAN_ATTN_MAX_DIM], sum[TFAN_ATTN_MAX_DIM] = {0};
    float exact[TFAN_ATTN_MAX_DIM] = {0};
    merge_weights(weights, p, row, true);
    for (int term = 0; term < MERGE_TERMS; term++) {
        const tfan_attn_part *part = merge_term(p, term);
        tfan_dtype dtype = p->dtype;
        if (part == &p->earlier) dtype = TFAN_F32;
        if (!part_covers(part, row)) continue;
        widen(values, part_row(part, dtype, row), dtype, p->dim);
        for (int i = 0; i < p->dim; i++) sum[i] += weights[term] * values[i];
        add_part_remainders(values, p, part, row, 0, (int)p->dim);
        for (int i = 0; i < p->dim; i++) exact[i] += weights[term] * values[i];
    }
    void *out = element_at(p->out.data, p->out_dtype,
                           attn_offset(&p->out, row.batch, row.position, row.head));
    narrow(out, p->out_dtype, p->remainder ? sum : exact, p->dim);
    if (!p->remainder) return;
    widen(values, out, p->out_dtype, p->dim);
    write_merged_remainders(p, row, 0, (int)p->dim, exact, values);
}

void attn_merge_cpu(const tfan_attn_merge_params *p, const tfan_device *device) {
    const tfan_row_shape shape = {.rows = p->batch * p->seq * p->heads, .cols = p->dim};
    run_rows(device, &shape, merge_one_row, p);
}
