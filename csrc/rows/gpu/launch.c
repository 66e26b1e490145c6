/* Launches row kernels as plan.c lays them out, and adds up their partial sums. */
#include "plan.h"

static tfan_status run_planned(const row_request *request, row_launch *planned, const void *args,
                               row_plan *plans, const tfan_device *device) {
    for (int job = 0; job < ROW_JOBS && request->shapes[job]; job++)
        plans[job] = planned->plan[job];
    planned->launch.args = args;
    return gpu_run(&planned->launch, device);
}

tfan_status launch_rows(const row_request *request, const void *args, row_plan *plans,
                        const tfan_device *device) {
    row_launch planned;
    TRY(plan_rows(request, device, &planned));
    return run_planned(request, &planned, args, plans, device);
}

tfan_status add_up_partials(partial_sum_args sums, const tfan_device *device) {
    gpu_launch launch = {
        .kernel = partial_sum_kernel, .args = &sums, .threads = COLUMN_THREADS, .pdl = true};
    for (int i = 0; i < COLUMN_SUMS * ROW_JOBS; i++) {
        partial_sum *sum = &sums.sums[i];
        /* Down to a sector of each row, until all of a thread's loads are in flight at once. */
        sum->span = COLUMN_SPAN;
        while (sum->span > 2 * COLUMN_PACKET &&
               sum->rows > COLUMN_LOADS * COLUMN_ROWS * COLUMN_SPAN / sum->span)
            sum->span /= 2;
        sum->blocks = sum->result.data ? (int)ceil_div(sum->cols, sum->span) : 0;
        launch.blocks += sum->blocks;
    }
    return gpu_run(&launch, device);
}

/* All zeros where there is nothing to add up: the result is not wanted, or one block has all of it.
 */
static partial_sum plan_partial_sum(tfan_vector result, const row_request *request,
                                    const row_launch *planned, int job) {
    if (!result.data) return (partial_sum){0};
    const tfan_row_shape *shape = request->shapes[job];
    const tfan_accumulation accumulation = request->accumulation[job];
    const row_plan *plan = &planned->plan[job];
    const int64_t teams = (int64_t)plan->blocks * (planned->launch.threads >> plan->team_log2);
    const int rows =
        plan->pools_teams ? plan->blocks : (int)min_i64(teams >> plan->cluster_log2, shape->rows);
    if (rows == 1 && !planned->streaming && !accumulation.adds && aligned_16(result.data))
        return (partial_sum){0};
    return (partial_sum){
        .result = result, .rows = rows, .cols = (int)shape->cols, .accumulation = accumulation};
}

tfan_status launch_rows_and_sum(const row_request *request, const void *args, row_plan *plans,
                                row_partials partials, const tfan_device *device, scratch memory) {
    enum { SUMS = COLUMN_SUMS * ROW_JOBS };
    row_launch planned;
    TRY(plan_rows(request, device, &planned));

    partial_sum_args sums;
    int64_t offsets[SUMS + 1] = {0};
    for (int i = 0; i < SUMS; i++) {
        const int job = i % ROW_JOBS;
        const partial_sum sum =
            plan_partial_sum(partials[i / ROW_JOBS][job], request, &planned, job);
        sums.sums[i] = sum;
        offsets[i + 1] = offsets[i] + sum.rows * partial_row_stride(sum.cols);
    }
    CLAIM_SCRATCH(memory, sizeof(float) * offsets[SUMS]);

    for (int i = 0; i < SUMS; i++) {
        if (!sums.sums[i].result.data) continue;
        float *rows = offsets[i + 1] > offsets[i] ? (float *)memory.given.data + offsets[i] : NULL;
        sums.sums[i].partials = rows;
        partials[i / ROW_JOBS][i % ROW_JOBS] = (tfan_vector){rows, TFAN_F32};
    }
    TRY(run_planned(request, &planned, args, plans, device));
    return add_up_partials(sums, device);
}
