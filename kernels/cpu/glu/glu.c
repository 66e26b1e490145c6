/* Gated linear units on the CPU, a chunk of a row at a time. */
#include "glu.h"

#include "cpu/common/row_chunks.h"
#include "cpu/isa/clones.h"

/* A side's part of `row`, where it starts at `first` and may alternate with the other side. */
static const float *view_side(float *buffer, const glu_job *job, const void *row, int first,
                              int count) {
    const tfan_dtype dtype = job->inputs[GATE].dtype;
    if (!job->interleaved) return view_chunk(buffer, row, dtype, (chunk){first, count});
    float wide[2 * CHUNK];
    const float *both = view_chunk(wide, row, dtype, (chunk){first, 2 * count - 1});
    for (int i = 0; i < count; i++) buffer[i] = both[2 * i];
    return buffer;
}

static const float *view_input(float *buffer, const glu_job *job, int side, row_index row,
                               chunk part) {
    const int first = (int)part.first;
    const float *input = view_side(buffer, job, row_start(&job->inputs[side], row),
                                   input_column(job, side, first), part.count);
    if (!job->bias) return input;
    float wide[CHUNK];
    const float *bias =
        view_side(wide, job, job->bias, packed_column(job, side, first), part.count);
    for (int i = 0; i < part.count; i++) buffer[i] = input[i] + bias[i];
    return buffer;
}

static void store_gradients(const glu_job *job, float values[SIDES][CHUNK], int64_t row,
                            chunk part) {
    const tfan_dtype dtype = job->inputs[GATE].dtype;
    const int64_t start = row * result_cols(job);
    if (job->packs && job->interleaved) {
        float both[2 * CHUNK];
        for (int i = 0; i < part.count; i++)
            both[2 * i] = values[GATE][i], both[2 * i + 1] = values[UP][i];
        narrow(element_at(job->results[GATE], dtype, start + 2 * part.first), dtype, both,
               2 * part.count);
        return;
    }
    for (int side = 0; side < SIDES; side++) {
        const int64_t first = start + result_column(job, side, (int)part.first);
        if (job->results[side])
            narrow(element_at(job->results[side], dtype, first), dtype, values[side], part.count);
    }
}

static void run_row(const void *argument, int64_t number) {
    const glu_job *job = argument;
    const int64_t cols = job->shape.cols;
    const tfan_dtype dtype = job->inputs[GATE].dtype;
    const row_index row = unfold_row(&job->shape, number);
    float buffers[SIDES + 1][CHUNK];
    glu_outputs out;
    for (chunk part = first_chunk(cols); part.count; part = next_chunk(part, cols)) {
        const glu_inputs in = {
            {view_input(buffers[GATE], job, GATE, row, part),
             view_input(buffers[UP], job, UP, row, part)},
            job->is_backward ? view_row_chunk(buffers[SIDES], &job->dy, row, part) : NULL};
        glu_chunk(job->formula, in, &out, part.count);
        if (in.dy) {
            store_gradients(job, out.gradients, number, part);
        } else {
            narrow(element_at(job->results[0], dtype, number * cols + part.first), dtype, out.y,
                   part.count);
        }
    }
}
ROW_CLONES(run_row)

/* A task goes down one chunk of dh's columns. */
static void sum_columns(const void *argument, int64_t task, int worker) {
    (void)worker;
    const glu_job *job = argument;
    const tfan_dtype dtype = job->inputs[GATE].dtype;
    const tfan_rows dh = {job->results[GATE], dtype, {result_cols(job)}};
    const chunk part = next_chunk((chunk){task * CHUNK, 0}, result_cols(job));
    double sums[CHUNK] = {0};
    float values[CHUNK];
    for (int64_t row = 0; row < job->shape.rows; row++) {
        load_chunk(values, &dh, (row_index){.inner = row}, part);
        for (int i = 0; i < part.count; i++) sums[i] += values[i];
    }
    for (int i = 0; i < part.count; i++) values[i] = (float)sums[i];
    narrow(element_at(job->dbias, dtype, part.first), dtype, values, part.count);
}

void glu_cpu(const glu_job *job, const tfan_device *device) {
    run_rows(device, &job->shape, CHOSEN_CLONE(run_row), job);
    if (job->dbias) run_tasks(device, ceil_div(result_cols(job), CHUNK), sum_columns, job);
}
