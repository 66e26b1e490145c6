/* Divides the norms into tasks. rows.h has the maths. */
#include "shared/norm.h"

#include "cpu/common/row_chunks.h"
#include "cpu/isa/paths.h"

/* Weight gradients are summed per task, then over tasks. The tasks depend on the shape alone, so
 * the result does not depend on the number of threads. */
enum { MAX_BWD_TASKS = 64 };

void norm_fwd_cpu(const tfan_norm_fwd_params *p, const tfan_device *device) {
    run_rows(device, &p->norm.shape, chosen_path().vectors->norm_fwd_row, p);
}

/* Few columns to a task, since the partial sums are in other cores' caches. */
enum { SUM_COLUMNS = 64 };

typedef struct {
    const tfan_vector *result;
    const double *partials;
    int64_t tasks, cols;
    tfan_accumulation accumulation;
} partial_sums;

static void sum_chunk(const void *argument, int64_t number, int worker) {
    (void)worker;
    const partial_sums *job = argument;
    const int64_t first = number * SUM_COLUMNS;
    const chunk part = {first, (int)min_i64(SUM_COLUMNS, job->cols - first)};
    double sums[SUM_COLUMNS] = {0};
    float values[SUM_COLUMNS];
    for (int64_t task = 0; task < job->tasks; task++)
        for (int i = 0; i < part.count; i++)
            sums[i] += job->partials[task * job->cols + part.first + i];
    for (int i = 0; i < part.count; i++) values[i] = (float)sums[i];
    store_sums(job->result, job->accumulation, part, values);
}

static void sum_partials(const tfan_device *device, partial_sums job) {
    const tfan_device one_thread = {0};
    if (job.result->data)
        run_tasks(job.tasks > 1 ? device : &one_thread, ceil_div(job.cols, SUM_COLUMNS), sum_chunk,
                  &job);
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
    norm_bwd_job job = {.p = p, .tasks = bwd_task_count(&p->norm.shape)};
    if (norm_bwd_cpu_workspace(p) > 0) {
        if (p->dweight.data) job.dweight = workspace;
        if (p->dbias.data) job.dbias = (double *)workspace + (job.dweight ? job.tasks * cols : 0);
    }
    run_row_tasks(device, job.tasks, chosen_path().vectors->norm_bwd_task, &job);
    sum_partials(device,
                 (partial_sums){&p->dweight, job.dweight, job.tasks, cols, p->accumulation});
    sum_partials(device, (partial_sums){&p->dbias, job.dbias, job.tasks, cols, p->accumulation});
}
