/* Cross-entropy on the CPU. A row is read once for each pass, in chunks. */
#include "shared/loss.h"

#include "cpu/common/exponential.h"
#include "cpu/common/row_chunks.h"
#include "cpu/isa/clones.h"

typedef struct {
    const tfan_rows *logits;
    const tfan_loss_options *options;
    row_index index;
    int64_t cols;
} logit_row;

static const float *view_u(float *buffer, const logit_row *row, chunk part) {
    const float inner = inner_scale(row->options);
    const float *logits = view_row_chunk(buffer, row->logits, row->index, part);
    if (row->options->softcap == 0) return logits;
    for (int i = 0; i < part.count; i++) buffer[i] = tanhf(inner * logits[i]);
    return buffer;
}

static bool has_column(chunk part, int64_t column) {
    return column >= part.first && column < part.first + part.count;
}

static int first_equal(const float *u, int count, float value) {
    int first = count;
    for (int i = 0; i < count; i++) {
        const int place = u[i] == value ? i : count;
        first = place < first ? place : first;
    }
    return first;
}

static tfan_loss_stats stats_of_row(const logit_row *row, int target_column) {
    const float outer = outer_scale(row->options);
    tfan_loss_stats stats = no_stats();
    float buffer[CHUNK];
    for (chunk part = first_chunk(row->cols); part.count; part = next_chunk(part, row->cols)) {
        const float *u = view_u(buffer, row, part);
        if (has_column(part, target_column)) stats.at_target = u[target_column - part.first];
        const float maximum = maximum_of(u, part.count, stats.maximum);
        if (maximum > stats.maximum)
            stats.argmax = (uint32_t)part.first + first_equal(u, part.count, maximum);
        stats.maximum = maximum;
    }
    double sum = 0, gap = 0;
    for (chunk part = first_chunk(row->cols); part.count; part = next_chunk(part, row->cols)) {
        const float *u = view_u(buffer, row, part);
        for (int i = 0; i < part.count; i++) buffer[i] = u[i] - stats.maximum;
        gap -= total(buffer, part.count);
        for (int i = 0; i < part.count; i++) buffer[i] = e_to_the(outer * buffer[i]);
        sum += total(buffer, part.count);
    }
    stats.sum = (float)sum;
    stats.gap = (float)gap;
    stats.count = (float)row->cols;
    return stats;
}

static void make_gradient(float *values, const logit_row *row, chunk part, gradient_terms terms) {
    const float outer = outer_scale(row->options);
    float buffer[CHUNK];
    const float *u = view_u(buffer, row, part);
    for (int i = 0; i < part.count; i++)
        values[i] = terms.factor * e_to_the(outer * (u[i] - terms.maximum)) - terms.spread;
    if (has_column(part, terms.column)) values[terms.column - part.first] -= terms.peak;
    if (row->options->softcap == 0) return;
    for (int i = 0; i < part.count; i++) values[i] *= 1 - u[i] * u[i];
}

static void write_gradient(const tfan_rows *dlogits, const logit_row *row, gradient_terms terms) {
    float values[CHUNK] = {0};
    for (chunk part = first_chunk(row->cols); part.count; part = next_chunk(part, row->cols)) {
        if (terms.column != TFAN_TARGET_IGNORED) make_gradient(values, row, part, terms);
        store_chunk(dlogits, row->index, part, values);
    }
}

static void fwd_row(const void *job, int64_t number) {
    const tfan_loss_fwd_params *p = job;
    const logit_row row = {&p->logits, &p->options, unfold_row(&p->shape, number), p->shape.cols};
    const target_place place = place_target(&p->targets, number, row.cols);
    const tfan_loss_stats stats =
        place.column == TFAN_TARGET_IGNORED ? no_stats() : stats_of_row(&row, place.column);
    if (p->targets.offsets) {
        p->stats[number] = stats;
        return;
    }
    const tfan_loss_token token = finish_token(&p->results, number, &p->options, place, stats);
    if (p->dlogits.data) write_gradient(&p->dlogits, &row, terms_of(&p->options, token, 1));
}
ROW_CLONES(fwd_row)

static void bwd_row(const void *job, int64_t number) {
    const tfan_loss_bwd_params *p = job;
    const logit_row row = {&p->logits, &p->options, unfold_row(&p->shape, number), p->shape.cols};
    write_gradient(&p->dlogits, &row, terms_of_row(p, number));
}
ROW_CLONES(bwd_row)

void loss_fwd_cpu(const tfan_loss_fwd_params *p, const tfan_device *device) {
    /* A row of no columns has results too. */
    const tfan_row_shape work = {.rows = p->shape.rows, .cols = max_i64(p->shape.cols, 1)};
    run_rows(device, &work, CHOSEN_CLONE(fwd_row), p);
}

void loss_merge_cpu(const tfan_loss_merge_params *p) {
    for (int64_t row = 0; row < p->rows; row++) merge_token(p, row);
}

void loss_reduce_cpu(const tfan_loss_reduce_params *p) {
    double sum = 0, count = 0;
    for (int64_t row = 0; row < p->rows; row++) {
        sum += p->losses[row];
        count += p->tokens[row].column != TFAN_TARGET_IGNORED;
    }
    finish_reduction(p, (float)sum, (float)count);
}

void loss_bwd_cpu(const tfan_loss_bwd_params *p, const tfan_device *device) {
    run_rows(device, &p->shape, CHOSEN_CLONE(bwd_row), p);
}
