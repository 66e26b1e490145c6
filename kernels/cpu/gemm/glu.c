/* The GLU after a grouped product, a chunk of a row at a time. */
#include "glu.h"

#include "cpu/common/row_chunks.h"
#include "cpu/glu/glu.h"

/* Returns the chunk's part of dweights. */
static float run_chunk(const grouped_glu *job, int64_t row, chunk part) {
    const tfan_dtype dtype = job->dtype;
    const glu_formula formula = job->formula;
    const int64_t start = row * job->cols, at = start + part.first;
    const float weight = job->weights ? job->weights[row] : 1;
    float sides[SIDES][CHUNK], y[CHUNK], gradient[CHUNK] = {0};
    for (int side = 0; side < SIDES; side++)
        widen(sides[side],
              element_at(job->h, dtype, row * job->h_stride + side * job->cols + part.first), dtype,
              part.count);
    if (job->gradient) widen(gradient, element_at(job->gradient, dtype, at), dtype, part.count);

    for (int i = 0; i < part.count; i++) {
        const glu_results r =
            glu_element(&formula, sides[GATE][i], sides[UP][i], weight * gradient[i]);
        sides[GATE][i] = r.gradients[GATE], sides[UP][i] = r.gradients[UP];
        gradient[i] *= r.y;
        y[i] = weight * r.y;
    }
    if (job->y) narrow(element_at(job->y, dtype, at), dtype, y, part.count);
    for (int side = 0; job->dh && side < SIDES; side++)
        narrow(element_at(job->dh, dtype, start + at + side * job->cols), dtype, sides[side],
               part.count);
    return total(gradient, part.count);
}

static void run_row(const void *argument, int64_t row) {
    const grouped_glu *job = argument;
    float sum = 0;
    for (chunk part = first_chunk(job->cols); part.count; part = next_chunk(part, job->cols))
        sum += run_chunk(job, row, part);
    if (job->dweights) job->dweights[row] = sum;
}

void grouped_glu_cpu(const grouped_glu *job, const tfan_device *device) {
    const tfan_row_shape shape = {.rows = rows_in_groups(job), .cols = max_i64(job->cols, 1)};
    run_rows(device, &shape, run_row, job);
}
