/* The norms' rows, which each path compiles for its own instruction set. A row is read several
 * times; after the first it is in cache. */
#pragma once

#include <math.h>
#include <string.h>

#include "cpu/common/row_chunks.h"
#include "cpu/isa/paths.h"
#include "shared/norm.h"

typedef struct {
    /* The mean is kept as two floats, so that rows far from zero keep their small differences. */
    float mean, mean_remainder;
    float rstd;
} row_stats;

static inline float normalised(float s, row_stats stats) {
    return (s - stats.mean - stats.mean_remainder) * stats.rstd;
}

static const float *view_gain(float *buffer, const tfan_norm *norm, chunk part) {
    if (!norm->weight.data) {
        for (int i = 0; i < part.count; i++) buffer[i] = 1;
        return buffer;
    }
    const float *weight = view_chunk(buffer, norm->weight.data, norm->weight.dtype, part);
    if (!norm->zero_centered) return weight;
    for (int i = 0; i < part.count; i++) buffer[i] = gain_of(norm, weight[i]);
    return buffer;
}

static row_stats measure_row(const tfan_norm *norm, const tfan_rows *s, row_index row) {
    const int64_t cols = norm->shape.cols;
    float buffer[CHUNK];
    row_stats stats = {0};
    if (norm->subtract_mean) {
        double sum = 0;
        for (chunk part = first_chunk(cols); part.count; part = next_chunk(part, cols))
            sum += total(view_row_chunk(buffer, s, row, part), part.count);
        stats.mean = (float)(sum / (double)cols);
    }
    double remainder = 0, squares = 0;
    for (chunk part = first_chunk(cols); part.count; part = next_chunk(part, cols)) {
        const float *values = view_row_chunk(buffer, s, row, part);
        if (norm->subtract_mean) {
            for (int i = 0; i < part.count; i++) buffer[i] = values[i] - stats.mean;
            values = buffer;
            remainder += total(values, part.count) / (double)cols;
        }
        squares += dot(values, values, part.count);
    }
    const double variance = squares / (double)cols - remainder * remainder;
    stats.mean_remainder = (float)remainder;
    stats.rstd = (float)(1 / sqrt((variance < 0 ? 0 : variance) + norm->eps));
    return stats;
}

static void add_residual(const tfan_norm_fwd_params *p, row_index row) {
    const int64_t cols = p->norm.shape.cols;
    float buffers[3][CHUNK];
    for (chunk part = first_chunk(cols); part.count; part = next_chunk(part, cols)) {
        const float *x = view_row_chunk(buffers[0], &p->x, row, part);
        const float *residual = view_row_chunk(buffers[1], &p->residual, row, part);
        float *sum = chunk_target(buffers[2], &p->sum, row, part);
        for (int i = 0; i < part.count; i++) sum[i] = x[i] + residual[i];
        finish_chunk(&p->sum, row, part, sum);
    }
}

static void norm_fwd_row(const void *job, int64_t number) {
    const tfan_norm_fwd_params *p = job;
    const row_index row = unfold_row(&p->norm.shape, number);
    const int64_t cols = p->norm.shape.cols;
    if (p->residual.data) add_residual(p, row);
    const tfan_rows *source = p->residual.data ? &p->sum : &p->x;
    const row_stats stats = measure_row(&p->norm, source, row);
    float buffers[3][CHUNK];
    for (chunk part = first_chunk(cols); part.count; part = next_chunk(part, cols)) {
        const float *s = view_row_chunk(buffers[0], source, row, part);
        const float *gain = view_gain(buffers[1], &p->norm, part);
        float *y = chunk_target(buffers[2], &p->y, row, part);
        for (int i = 0; i < part.count; i++) y[i] = normalised(s[i], stats) * gain[i];
        if (p->bias.data) {
            const float *bias = view_chunk(buffers[0], p->bias.data, p->bias.dtype, part);
            for (int i = 0; i < part.count; i++) y[i] += bias[i];
        }
        finish_chunk(&p->y, row, part, y);
    }
}

typedef struct {
    float g, gh;
} row_means;

/* Adds the row to the task's weight gradients, and returns the means that ds needs. */
static row_means sum_gradients(const norm_bwd_job *job, int64_t task, row_index row,
                               row_stats stats) {
    const tfan_norm_bwd_params *p = job->p;
    const int64_t cols = p->norm.shape.cols;
    float buffers[3][CHUNK], h[CHUNK], g[CHUNK];
    double sum_g = 0, sum_gh = 0;
    for (chunk part = first_chunk(cols); part.count; part = next_chunk(part, cols)) {
        const float *s = view_row_chunk(buffers[0], &p->s, row, part);
        const float *dy = view_row_chunk(buffers[1], &p->dy, row, part);
        const float *gain = view_gain(buffers[2], &p->norm, part);
        for (int i = 0; i < part.count; i++) {
            h[i] = normalised(s[i], stats);
            g[i] = dy[i] * gain[i];
        }
        sum_gh += dot(g, h, part.count);
        if (p->norm.subtract_mean) sum_g += total(g, part.count);
        const int64_t at = task * cols + part.first;
        if (job->dweight)
            for (int i = 0; i < part.count; i++) job->dweight[at + i] += dy[i] * h[i];
        if (job->dbias)
            for (int i = 0; i < part.count; i++) job->dbias[at + i] += dy[i];
    }
    return (row_means){(float)(sum_g / (double)cols), (float)(sum_gh / (double)cols)};
}

static void write_input_gradients(const tfan_norm_bwd_params *p, row_index row, row_stats stats,
                                  row_means means) {
    const int64_t cols = p->norm.shape.cols;
    const tfan_rows *result = p->dx.data ? &p->dx : &p->dresidual;
    float buffers[4][CHUNK];
    for (chunk part = first_chunk(cols); part.count; part = next_chunk(part, cols)) {
        const float *s = view_row_chunk(buffers[0], &p->s, row, part);
        const float *dy = view_row_chunk(buffers[1], &p->dy, row, part);
        const float *gain = view_gain(buffers[2], &p->norm, part);
        /* A result may be in dsum's memory, so with that the values wait in a buffer. */
        float *ds = p->dsum.data ? buffers[3] : chunk_target(buffers[3], result, row, part);
        for (int i = 0; i < part.count; i++)
            ds[i] = norm_gradient(dy[i] * gain[i], normalised(s[i], stats), stats.rstd, means.g,
                                  means.gh);
        if (p->dsum.data) {
            const float *dsum = view_row_chunk(buffers[0], &p->dsum, row, part);
            for (int i = 0; i < part.count; i++) ds[i] += dsum[i];
        }
        if (ds == buffers[3]) store_chunk(result, row, part, ds);
        if (p->dx.data && p->dresidual.data) store_chunk(&p->dresidual, row, part, ds);
    }
}

/* A row of up to this many elements is widened once, rather than in each of three passes. */
enum { SHORT_ROW = 2048 };

/* Whichever row is asked for, the result gives this one. */
static tfan_rows widened_row(float *buffer, const tfan_rows *from, row_index row, chunk whole) {
    return (tfan_rows){.data = (void *)view_row_chunk(buffer, from, row, whole), .dtype = TFAN_F32};
}

static void norm_bwd_task(const void *argument, int64_t task, int worker) {
    (void)worker;
    const norm_bwd_job *given = argument;
    tfan_norm_bwd_params params = *given->p, *p = &params;
    const norm_bwd_job own = {p, given->tasks, given->dweight, given->dbias}, *job = &own;
    const tfan_row_shape *shape = &p->norm.shape;
    const bool widens = p->dy.dtype != TFAN_F32 && shape->cols <= SHORT_ROW;
    const chunk whole = {0, widens ? (int)shape->cols : 0};
    float buffers[3][SHORT_ROW];
    if (widens) {
        p->norm.weight = (tfan_vector){(void *)view_gain(buffers[0], &p->norm, whole), TFAN_F32};
        p->norm.zero_centered = false;
    }
    const int64_t rows = ceil_div(shape->rows, job->tasks);
    if (job->dweight) memset(job->dweight + task * shape->cols, 0, sizeof(double) * shape->cols);
    if (job->dbias) memset(job->dbias + task * shape->cols, 0, sizeof(double) * shape->cols);
    for (int64_t number = task * rows; number < min_i64((task + 1) * rows, shape->rows); number++) {
        const row_index row = unfold_row(shape, number);
        if (widens) {
            p->s = widened_row(buffers[1], &given->p->s, row, whole);
            p->dy = widened_row(buffers[2], &given->p->dy, row, whole);
        }
        const row_stats stats = measure_row(&p->norm, &p->s, row);
        const row_means means = sum_gradients(job, task, row, stats);
        if (p->dx.data || p->dresidual.data) write_input_gradients(p, row, stats, means);
    }
}
