/* Gated linear units on the CPU, a chunk of a row at a time. */
#include "glu.h"

#include "cpu/common/row_chunks.h"

/* A side's part of `row`, where it starts at `first` and may alternate with the other side. */
static void load_side(float *to, const glu_job *job, const void *row, int first, int count) {
    const tfan_dtype dtype = job->inputs[GATE].dtype;
    float both[2 * CHUNK];
    widen(job->interleaved ? both : to, element_at(row, dtype, first), dtype,
          job->interleaved ? 2 * count - 1 : count);
    for (int i = 0; job->interleaved && i < count; i++) to[i] = both[2 * i];
}

static void load_input(float *to, const glu_job *job, int side, row_index row, chunk part) {
    const int first = (int)part.first;
    load_side(to, job, row_start(&job->inputs[side], row), input_column(job, side, first),
              part.count);
    if (!job->bias) return;
    float bias[CHUNK];
    load_side(bias, job, job->bias, packed_column(job, side, first), part.count);
    for (int i = 0; i < part.count; i++) to[i] += bias[i];
}

/* Puts the results in place of the inputs. */
static void evaluate(const glu_job *job, float values[SIDES][CHUNK], const float *dy, int count) {
    const glu_formula formula = job->formula;
    for (int i = 0; i < count; i++) {
        const glu_results results =
            glu_element(&formula, values[GATE][i], values[UP][i], dy ? dy[i] : 0);
        values[GATE][i] = dy ? results.gradients[GATE] : results.y;
        values[UP][i] = results.gradients[UP];
    }
}

static void store_results(const glu_job *job, float values[SIDES][CHUNK], int64_t row, chunk part) {
    const tfan_dtype dtype = job->inputs[GATE].dtype;
    const int64_t start = row * result_cols(job);
    if (job->packs && job->interleaved) {
        float both[2 * CHUNK];
        for (int i = 0; i < 2 * part.count; i++) both[i] = values[i % 2][i / 2];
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
    const row_index row = unfold_row(&job->shape, number);
    float values[SIDES][CHUNK], dy[CHUNK];
    for (chunk part = first_chunk(cols); part.count; part = next_chunk(part, cols)) {
        for (int side = 0; side < SIDES; side++) load_input(values[side], job, side, row, part);
        if (job->is_backward) load_chunk(dy, &job->dy, row, part);
        evaluate(job, values, job->is_backward ? dy : NULL, part.count);
        store_results(job, values, number, part);
    }
}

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
    run_rows(device, &job->shape, run_row, job);
    if (job->dbias) run_tasks(device, ceil_div(result_cols(job), CHUNK), sum_columns, job);
}
