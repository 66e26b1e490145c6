/* Spreads numbered tasks over the caller's workers. */
#pragma once

#include "shared/common.h"
#include "turbofan/rows.h"

/* `worker` is below worker_count(), and no two tasks that run at once have the same. */
typedef void (*task_fn)(const void *job, int64_t task, int worker);

static inline int worker_count(const tfan_device *device) {
    return device->run_workers && device->threads > 1 ? device->threads : 1;
}

void run_tasks(const tfan_device *device, int64_t count, task_fn run, const void *job);

/* For equal tasks on neighbouring rows. Each worker takes the same share in every call, as in
 * torch's operators, and so finds in its own cache what it wrote in the last. */
void run_row_tasks(const tfan_device *device, int64_t count, task_fn run, const void *job);

/* How many tasks these rows are worth. */
int64_t row_task_count(const tfan_row_shape *shape);

void run_rows(const tfan_device *device, const tfan_row_shape *shape,
              void (*run)(const void *job, int64_t row), const void *job);
