#include "tasks.h"

#include <stdatomic.h>

typedef struct {
    task_fn run;
    const void *job;
    int64_t count;
    atomic_llong next;
} task_queue;

static void drain(int64_t first_worker, int64_t end_worker, void *argument) {
    task_queue *queue = argument;
    if (first_worker >= end_worker) return;
    for (int64_t task; (task = atomic_fetch_add(&queue->next, 1)) < queue->count;)
        queue->run(queue->job, task, (int)first_worker);
}

void run_tasks(const tfan_device *device, int64_t count, task_fn run, const void *job) {
    task_queue queue = {.run = run, .job = job, .count = count};
    const int64_t workers = min_i64(worker_count(device), count);
    if (workers > 1) {
        device->run_workers(workers, drain, &queue);
    } else {
        drain(0, 1, &queue);
    }
}

typedef struct {
    task_fn run;
    const void *job;
    int64_t count, workers;
} task_shares;

static void run_shares(int64_t first_worker, int64_t end_worker, void *argument) {
    const task_shares *s = argument;
    const int64_t end = end_worker * s->count / s->workers;
    for (int64_t task = first_worker * s->count / s->workers; task < end; task++)
        s->run(s->job, task, (int)first_worker);
}

void run_row_tasks(const tfan_device *device, int64_t count, task_fn run, const void *job) {
    task_shares shares = {run, job, count, min_i64(worker_count(device), count)};
    if (shares.workers > 1)
        device->run_workers(shares.workers, run_shares, &shares);
    else
        run_tasks(device, count, run, job);
}

static int64_t rows_per_task(const tfan_row_shape *shape) {
    const int64_t elements_worth_a_task = 1 << 14;
    return ceil_div(elements_worth_a_task, shape->cols);
}

int64_t row_task_count(const tfan_row_shape *shape) {
    return shape->cols == 0 ? 0 : ceil_div(shape->rows, rows_per_task(shape));
}

typedef struct {
    const tfan_row_shape *shape;
    void (*run)(const void *job, int64_t row);
    const void *job;
} row_job;

static void row_task(const void *argument, int64_t task, int worker) {
    (void)worker;
    const row_job *rows = argument;
    const int64_t count = rows_per_task(rows->shape);
    for (int64_t row = task * count; row < min_i64((task + 1) * count, rows->shape->rows); row++)
        rows->run(rows->job, row);
}

void run_rows(const tfan_device *device, const tfan_row_shape *shape,
              void (*run)(const void *job, int64_t row), const void *job) {
    const row_job rows = {shape, run, job};
    run_row_tasks(device, row_task_count(shape), row_task, &rows);
}
