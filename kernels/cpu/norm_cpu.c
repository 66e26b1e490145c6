/* A row is read several times; after the first it is in cache.
 *
 * With h = (s - mean) * rstd and g = dy * gain:
 *     ds = rstd * (g - mean(g) - h * mean(g * h)) + dsum      (RMSNorm has neither mean)
 *     dweight = sum over rows of dy * h                       dbias = sum over rows of dy */
#include "norm_cpu.h"

#include <math.h>
#include <string.h>

#include "row_chunks.h"

/* Weight gradients are summed per task, then over tasks. The tasks depend on the shape alone, so
 * the result does not depend on the number of threads. */
enum { MAX_BWD_TASKS = 64 };

typedef struct {
    /* The mean is kept as two floats, so that rows far from zero keep their small differences. */
    float mean, mean_remainder;
    float rstd;
} row_stats;

static void load_gain(float *gain, const tfan_norm *norm, chunk part) {
    load_vector_chunk(gain, &norm->weight, part);
    if (norm->zero_centered)
        for (int i = 0; i < part.count; i++) gain[i] += 1;
}

/* (s - mean) * rstd */
static void load_normalised(float *h, const tfan_rows *s, row_index row, chunk part,
                            row_stats stats) {
    load_chunk(h, s, row, part);
    for (int i = 0; i < part.count; i++)
        h[i] = (h[i] - stats.mean - stats.mean_remainder) * stats.rstd;
}

static row_stats measure_row(const tfan_norm *norm, const tfan_rows *s, row_index row) {
    const int64_t cols = norm->shape.cols;
    float values[CHUNK];
    row_stats stats = {.rstd = 1};
    if (norm->subtract_mean) {
        double sum = 0;
        for (chunk part = first_chunk(cols); part.count; part = next_chunk(part, cols)) {
            load_chunk(values, s, row, part);
            sum += total(values, part.count);
        }
        stats.mean = (float)(sum / (double)cols);
    }
    double remainder = 0, squares = 0;
    for (chunk part = first_chunk(cols); part.count; part = next_chunk(part, cols)) {
        load_normalised(values, s, row, part, stats);
        squares += dot(values, values, part.count);
        if (norm->subtract_mean) remainder += total(values, part.count) / (double)cols;
    }
    const double variance = squares / (double)cols - remainder * remainder;
    stats.mean_remainder = (float)remainder;
    stats.rstd = (float)(1 / sqrt((variance < 0 ? 0 : variance) + norm->eps));
    return stats;
}

static void fwd_row(const void *job, int64_t number) {
    const tfan_norm_fwd_params *p = job;
    const row_index row = unfold_row(&p->norm.shape, number);
    const int64_t cols = p->norm.shape.cols;
    float values[CHUNK], operand[CHUNK];
    if (p->residual.data) {
        for (chunk part = first_chunk(cols); part.count; part = next_chunk(part, cols)) {
            load_chunk(values, &p->x, row, part);
            load_chunk(operand, &p->residual, row, part);
            for (int i = 0; i < part.count; i++) values[i] += operand[i];
            store_chunk(&p->sum, row, part, values);
        }
    }
    const tfan_rows *s = p->residual.data ? &p->sum : &p->x;
    const row_stats stats = measure_row(&p->norm, s, row);
    for (chunk part = first_chunk(cols); part.count; part = next_chunk(part, cols)) {
        load_normalised(values, s, row, part, stats);
        load_gain(operand, &p->norm, part);
        for (int i = 0; i < part.count; i++) values[i] *= operand[i];
        if (p->bias.data) {
            load_vector_chunk(operand, &p->bias, part);
            for (int i = 0; i < part.count; i++) values[i] += operand[i];
        }
        store_chunk(&p->y, row, part, values);
    }
}

void norm_fwd_cpu(const tfan_norm_fwd_params *p, const tfan_device *device) {
    run_rows(device, &p->norm.shape, fwd_row, p);
}

typedef struct {
    const tfan_norm_bwd_params *p;
    int64_t tasks;
    double *dweight, *dbias; /* [tasks, cols] partial sums, or NULL */
} bwd_job;

static void load_scaled_gradient(float *g, const tfan_norm_bwd_params *p, row_index row,
                                 chunk part) {
    float gain[CHUNK];
    load_chunk(g, &p->dy, row, part);
    load_gain(gain, &p->norm, part);
    for (int i = 0; i < part.count; i++) g[i] *= gain[i];
}

static void input_gradient_row(const tfan_norm_bwd_params *p, row_index row, row_stats stats) {
    const int64_t cols = p->norm.shape.cols;
    float h[CHUNK], g[CHUNK];
    double sum_g = 0, sum_gh = 0;
    for (chunk part = first_chunk(cols); part.count; part = next_chunk(part, cols)) {
        load_normalised(h, &p->s, row, part, stats);
        load_scaled_gradient(g, p, row, part);
        sum_gh += dot(g, h, part.count);
        if (p->norm.subtract_mean) sum_g += total(g, part.count);
    }
    const float mean_g = (float)(sum_g / (double)cols), mean_gh = (float)(sum_gh / (double)cols);
    for (chunk part = first_chunk(cols); part.count; part = next_chunk(part, cols)) {
        load_normalised(h, &p->s, row, part, stats);
        load_scaled_gradient(g, p, row, part);
        for (int i = 0; i < part.count; i++) g[i] = stats.rstd * (g[i] - mean_g - h[i] * mean_gh);
        if (p->dsum.data) {
            load_chunk(h, &p->dsum, row, part);
            for (int i = 0; i < part.count; i++) g[i] += h[i];
        }
        if (p->dx.data) store_chunk(&p->dx, row, part, g);
        if (p->dresidual.data) store_chunk(&p->dresidual, row, part, g);
    }
}

static void add_weight_gradients(const bwd_job *job, int64_t task, row_index row, row_stats stats) {
    const int64_t cols = job->p->norm.shape.cols;
    float h[CHUNK], dy[CHUNK];
    for (chunk part = first_chunk(cols); part.count; part = next_chunk(part, cols)) {
        const int64_t at = task * cols + part.first;
        load_chunk(dy, &job->p->dy, row, part);
        if (job->dweight) {
            load_normalised(h, &job->p->s, row, part, stats);
            for (int i = 0; i < part.count; i++) job->dweight[at + i] += dy[i] * h[i];
        }
        if (job->dbias)
            for (int i = 0; i < part.count; i++) job->dbias[at + i] += dy[i];
    }
}

static void bwd_task(const void *argument, int64_t task, int worker) {
    (void)worker;
    const bwd_job *job = argument;
    const tfan_norm_bwd_params *p = job->p;
    const tfan_row_shape *shape = &p->norm.shape;
    const int64_t rows = ceil_div(shape->rows, job->tasks);
    for (int64_t number = task * rows; number < min_i64((task + 1) * rows, shape->rows); number++) {
        const row_index row = unfold_row(shape, number);
        const row_stats stats = measure_row(&p->norm, &p->s, row);
        if (job->dweight || job->dbias) add_weight_gradients(job, task, row, stats);
        if (p->dx.data || p->dresidual.data) input_gradient_row(p, row, stats);
    }
}

static void sum_partials(const tfan_vector *result, const double *partials, int64_t tasks,
                         int64_t cols) {
    for (chunk part = first_chunk(cols); part.count; part = next_chunk(part, cols)) {
        double sums[CHUNK] = {0};
        float values[CHUNK];
        for (int64_t task = 0; task < tasks; task++)
            for (int i = 0; i < part.count; i++) sums[i] += partials[task * cols + part.first + i];
        for (int i = 0; i < part.count; i++) values[i] = (float)sums[i];
        narrow(element_at(result->data, result->dtype, part.first), result->dtype, values,
               part.count);
    }
}

static int64_t bwd_task_count(const tfan_row_shape *shape) {
    return min_i64(row_task_count(shape), MAX_BWD_TASKS);
}

size_t norm_bwd_cpu_workspace(const tfan_norm_bwd_params *p) {
    const int vectors = (p->dweight.data != NULL) + (p->dbias.data != NULL);
    return sizeof(double) * vectors * bwd_task_count(&p->norm.shape) * p->norm.shape.cols;
}

void norm_bwd_cpu(const tfan_norm_bwd_params *p, const tfan_device *device, void *workspace) {
    const int64_t cols = p->norm.shape.cols;
    bwd_job job = {.p = p, .tasks = bwd_task_count(&p->norm.shape)};
    const size_t bytes = norm_bwd_cpu_workspace(p);
    if (bytes > 0) {
        memset(workspace, 0, bytes);
        if (p->dweight.data) job.dweight = workspace;
        if (p->dbias.data) job.dbias = (double *)workspace + (job.dweight ? job.tasks * cols : 0);
    }
    run_tasks(device, job.tasks, bwd_task, &job);
    if (p->dweight.data) sum_partials(&p->dweight, job.dweight, job.tasks, cols);
    if (p->dbias.data) sum_partials(&p->dbias, job.dbias, job.tasks, cols);
}
