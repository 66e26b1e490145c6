/* The GLU after a grouped product, a chunk of a row at a time. */
#include "glu.h"

#include "cpu/common/row_chunks.h"
#include "cpu/glu/glu.h"
#include "cpu/isa/clones.h"

/* Returns the chunk's part of dweights. */
static float run_chunk(const grouped_glu *job, int64_t row, chunk part) {
    const tfan_dtype dtype = job->dtype;
    const int64_t start = row * job->cols, at = start + part.first;
    const float weight = job->weights ? job->weights[row] : 1;
    float sides[SIDES][CHUNK], dy[CHUNK], gradient[CHUNK] = {0};
    for (int side = 0; side < SIDES; side++)
        widen(sides[side],
              element_at(job->h, dtype, row * job->h_stride + side * job->cols + part.first), dtype,
              part.count);
    if (job->gradient) widen(gradient, element_at(job->gradient, dtype, at), dtype, part.count);

    for (int i = 0; i < part.count; i++) dy[i] = weight * gradient[i];
    glu_outputs out;
    glu_chunk(job->formula, (glu_inputs){{sides[GATE], sides[UP]}, dy}, &out, part.count);
    for (int i = 0; i < part.count; i++) {
        gradient[i] *= out.y[i];
        out.y[i] *= weight;
    }
    if (job->y) narrow(element_at(job->y, dtype, at), dtype, out.y, part.count);
    for (int side = 0; job->dh && side < SIDES; side++)
        narrow(element_at(job->dh, dtype, start + at + side * job->cols), dtype,
               out.gradients[side], part.count);
    return total(gradient, part.count);
}

static void run_row(const void *argument, int64_t row) {
    const grouped_glu *job = argument;
    float sum = 0;
    for (chunk part = first_chunk(job->cols); part.count; part = next_chunk(part, job->cols))
        sum += run_chunk(job, row, part);
    if (job->dweights) job->dweights[row] = sum;
}
ROW_CLONES(run_row)

void grouped_glu_cpu(const grouped_glu *job, const tfan_device *device) {
    const tfan_row_shape shape = {.rows = rows_in_groups(job), .cols = max_i64(job->cols, 1)};
    run_rows(device, &shape, CHOSEN_CLONE(run_row), job);
}
