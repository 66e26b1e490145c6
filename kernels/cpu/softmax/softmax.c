/* Softmax on the CPU. A row is read once for each pass, in chunks. */
#include "shared/softmax.h"

#include "cpu/common/exponential.h"
#include "cpu/common/row_chunks.h"
#include "cpu/isa/clones.h"

static void load_logits(float *logits, const tfan_softmax_fwd_params *p, int64_t number,
                        chunk part) {
    const row_index row = unfold_row(&p->shape, number);
    load_chunk(logits, &p->x, row, part);
    for (int i = 0; i < part.count; i++) logits[i] *= p->scale;
    if (p->bias.data) {
        float bias[CHUNK];
        load_chunk(bias, &p->bias, row, part);
        for (int i = 0; i < part.count; i++)
            logits[i] = add_bias(logits[i], bias[i], p->bias.dtype);
    }
    if (p->mask.data) {
        const uint8_t *mask =
            (const uint8_t *)p->mask.data + row_offset(&p->mask, row) + part.first;
        for (int i = 0; i < part.count; i++) logits[i] = mask[i] ? logits[i] : -INFINITY;
    }
    const int64_t visible = softmax_visible_columns(p, number) - part.first;
    for (int64_t i = max_i64(visible, 0); i < part.count; i++) logits[i] = -INFINITY;
}

static void load_weights(float *weights, const tfan_softmax_fwd_params *p, int64_t number,
                         chunk part, float shift) {
    load_logits(weights, p, number, part);
    for (int i = 0; i < part.count; i++) weights[i] = e_to_the(weights[i] - shift);
}

static void fwd_row(const void *job, int64_t number) {
    const tfan_softmax_fwd_params *p = job;
    const int64_t cols = p->shape.cols;
    float values[CHUNK], maximum = -INFINITY;
    for (chunk part = first_chunk(cols); part.count; part = next_chunk(part, cols)) {
        load_logits(values, p, number, part);
        maximum = maximum_of(values, part.count, maximum);
    }
    const float shift = maximum == -INFINITY ? 0 : maximum;
    double sum = 0;
    for (chunk part = first_chunk(cols); part.count; part = next_chunk(part, cols)) {
        load_weights(values, p, number, part, shift);
        sum += total(values, part.count);
    }
    const float normaliser = sum == 0 ? 0 : (float)(1 / sum);
    for (chunk part = first_chunk(cols); part.count; part = next_chunk(part, cols)) {
        /* A row of one chunk still has its weights. */
        if (cols > CHUNK) load_weights(values, p, number, part, shift);
        for (int i = 0; i < part.count; i++) values[i] *= normaliser;
        store_chunk(&p->y, unfold_row(&p->shape, number), part, values);
    }
}
ROW_CLONES(fwd_row)

static void bwd_row(const void *job, int64_t number) {
    const tfan_softmax_bwd_params *p = job;
    const int64_t cols = p->shape.cols;
    const row_index row = unfold_row(&p->shape, number);
    float y[CHUNK], dy[CHUNK];
    double sum = 0;
    for (chunk part = first_chunk(cols); part.count; part = next_chunk(part, cols)) {
        load_chunk(y, &p->y, row, part);
        load_chunk(dy, &p->dy, row, part);
        sum += dot(y, dy, part.count);
    }
    for (chunk part = first_chunk(cols); part.count; part = next_chunk(part, cols)) {
        load_chunk(y, &p->y, row, part);
        load_chunk(dy, &p->dy, row, part);
        for (int i = 0; i < part.count; i++) y[i] *= dy[i] - (float)sum;
        if (p->dlogits.data) store_chunk(&p->dlogits, row, part, y);
        for (int i = 0; i < part.count; i++) y[i] *= p->scale;
        if (p->dx.data) store_chunk(&p->dx, row, part, y);
    }
}
ROW_CLONES(bwd_row)

void softmax_fwd_cpu(const tfan_softmax_fwd_params *p, const tfan_device *device) {
    run_rows(device, &p->shape, CHOSEN_CLONE(fwd_row), p);
}

void softmax_bwd_cpu(const tfan_softmax_bwd_params *p, const tfan_device *device) {
    run_rows(device, &p->shape, CHOSEN_CLONE(bwd_row), p);
}
