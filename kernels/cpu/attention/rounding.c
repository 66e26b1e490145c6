/* Rounds attention's q, k and v to block-scaled E4M3. A task takes one head of one sequence. */
#include <string.h>

#include "attention.h"
#include "cpu/common/elements.h"
#include "cpu/common/tasks.h"
#include "shared/attention.h"
#include "shared/attention_fp8.h"

typedef struct {
    const tfan_attn_params *p;
    attn_fp8_operand x;
} rounding_job;

/* The rows of one head, from a sequence's start on. */
typedef struct {
    char *data;
    int64_t row_bytes;
} head_rows;

static head_rows rows_of(const tfan_attn_tensor *t, tfan_dtype dtype, int batch, int start,
                         int head) {
    return (head_rows){element_at(t->data, dtype, attn_offset(t, batch, start, head)),
                       t->seq_stride * dtype_bytes(dtype)};
}

static void round_block(head_rows to, head_rows from, int first, int end, int dim,
                        tfan_dtype dtype) {
    float values[TFAN_ATTN_MAX_DIM];
    uint32_t amax_bits = 0;
    for (int row = first; row < end; row++) {
        widen(values, from.data + row * from.row_bytes, dtype, dim);
        for (int i = 0; i < dim; i++) {
            const uint32_t bits = magnitude_bits(values[i]);
            amax_bits = bits > amax_bits ? bits : amax_bits;
        }
    }
    const attn_fp8_scale scale = attn_fp8_scale_of(amax_bits, dtype);
    for (int row = first; row < end; row++) {
        widen(values, from.data + row * from.row_bytes, dtype, dim);
        for (int i = 0; i < dim; i++) values[i] = attn_fp8_rounded(values[i], scale);
        narrow(to.data + row * to.row_bytes, dtype, values, dim);
    }
}

static void round_sequence(const void *argument, int64_t task, int worker) {
    (void)worker;
    const rounding_job *job = argument;
    const tfan_attn_params *p = job->p;
    const attn_fp8_operand *x = &job->x;
    const int head = (int)(task % x->heads), sequence = (int)(task / x->heads) - attn_is_packed(p);
    const int batch = attn_is_packed(p) ? 0 : sequence;
    const attn_span span = attn_span_of(&x->sequences, (int)p->batch, x->rows, sequence);
    const head_rows from = rows_of(&x->from, p->dtype, batch, span.start, head);
    const head_rows to = rows_of(&x->to, p->dtype, batch, span.start, head);
    for (int row = 0; row < span.length; row += ATTN_FP8_BLOCK_ROWS)
        round_block(to, from, row, (int)min_i64(row + ATTN_FP8_BLOCK_ROWS, span.length), x->dim,
                    p->dtype);
    for (int row = span.length; row < span.room; row++)
        memset(to.data + row * to.row_bytes, 0, (size_t)x->dim * dtype_bytes(p->dtype));
}

void attn_round_fp8_cpu(const tfan_attn_params *p, const tfan_attn_tensor rounded[3],
                        const tfan_device *device) {
    const int64_t spans = attn_is_packed(p) ? p->batch + 2 : p->batch;
    for (int i = 0; i < 3; i++) {
        const rounding_job job = {p, attn_fp8_operand_of(p, rounded, i)};
        if (job.x.rows > 0) run_tasks(device, spans * job.x.heads, round_sequence, &job);
    }
}
