/* The grouped quantiser: checks a call and hands its passes to the device's kernels. */
#include "groups.h"

#include "core/groups.h"
#include "cpu/quantize/quantize.h"
#include "quantize/gpu/launch.h"

static bool is_empty(const tfan_quantize_groups_params *p) { return p->rows == 0 || p->cols == 0; }

static tfan_status check_source(const tfan_quantize_groups_params *p) {
    TRY(check_dtype("x", p->dtype));
    TRY(check_extent("rows", p->rows));
    TRY(check_extent("cols", p->cols));
    if (p->gather) TRY(check_extent("source_rows", p->source_rows));
    const long long count = p->groups.count;
    if (p->is_stack) {
        REQUIRE(!p->groups.offsets && !p->gather, TFAN_INVALID,
                "offsets or gather is set; a stack has neither");
        REQUIRE(count >= 1 && count <= TFAN_MAX_GROUPS, TFAN_INVALID,
                "the stack has %lld matrices; it must have from 1 to %d", count, TFAN_MAX_GROUPS);
    } else {
        TRY(check_groups(&p->groups));
    }
    const tile_grid grid = tiles_of_bands(p);
    REQUIRE(grid.down <= INT32_MAX / grid.across, TFAN_UNSUPPORTED,
            "the call has %lld x %lld tiles; it can have 2^31 - 1", (long long)grid.down,
            (long long)grid.across);
    return success();
}

static tfan_status check_copy(const char *name, tfan_fp8_copy copy, bool has_no_data) {
    if (has_no_data) return success();
    REQUIRE(!copy.data == !copy.scales, TFAN_INVALID,
            "%s has only one of data and scales; it must have both or neither", name);
    REQUIRE(aligned_16(copy.data), TFAN_INVALID, "%s is at %p; it must be aligned to 16 bytes",
            name, copy.data);
    return success();
}

static tfan_status check_copies(const tfan_quantize_groups_params *p) {
    const tfan_grouped_fp8 *y = &p->y;
    REQUIRE((unsigned)y->format < TFAN_E2M1, TFAN_INVALID_DTYPE,
            "format is %d; for groups it must be FP8", (int)y->format);
    REQUIRE((unsigned)y->scaling <= TFAN_PER_ROW ||
                y->scaling == (p->is_stack ? TFAN_PER_TILE : TFAN_PER_BLOCK),
            TFAN_INVALID, "scaling is %d; it must be TFAN_PER_TENSOR, TFAN_PER_ROW or %s",
            (int)y->scaling, p->is_stack ? "for a stack TFAN_PER_TILE" : "for rows TFAN_PER_BLOCK");
    TRY(check_copy("the plain copy", y->plain, is_empty(p)));
    return check_copy("the transposed copy", y->transposed, is_empty(p));
}

static int64_t count_of_maxima(const grouped_job *job, bool transposed) {
    const tfan_quantize_groups_params *p = &job->p;
    if (!copy_of(job, transposed)->scales || p->y.scaling > TFAN_PER_ROW) return 0;
    if (p->y.scaling == TFAN_PER_TENSOR) return p->groups.count;
    return (transposed ? p->cols : p->rows) * (transposed || p->is_stack ? p->groups.count : 1);
}

static tfan_workspace take_maxima(grouped_job *job, scratch_divider *memory) {
    const int64_t plain = count_of_maxima(job, false), transposed = count_of_maxima(job, true);
    const int64_t bytes = (plain + transposed) * (int64_t)sizeof(uint32_t);
    uint32_t *maxima = take_scratch(memory, bytes);
    if (maxima && plain > 0) job->maxima[0] = maxima;
    if (maxima && transposed > 0) job->maxima[1] = maxima + plain;
    return (tfan_workspace){maxima, (size_t)bytes};
}

tfan_status plan_grouped(grouped_plan *plan, const tfan_quantize_groups_params *p,
                         scratch_divider *memory) {
    TRY(check_source(p));
    TRY(check_copies(p));
    *plan = (grouped_plan){.job.p = *p};
    tfan_quantize_groups_params *kept = &plan->job.p;
    if (is_empty(p)) kept->row_stride = kept->col_stride = 0;
    if (is_empty(p) || !p->is_stack) kept->group_stride = 0;
    plan->maxima = take_maxima(&plan->job, memory);
    return success();
}

tfan_status zero_grouped_maxima(const grouped_plan *plan, const tfan_device *device) {
    if (!plan->maxima.data) return success();
    if (runs_on_gpu(device)) return zero_maxima_gpu(plan->maxima, device);
    memset(plan->maxima.data, 0, plan->maxima.bytes);
    return success();
}

static tfan_status run_pass(const grouped_job *job, bool measures, const tfan_device *device) {
    if (runs_on_gpu(device)) return quantize_groups_gpu(job, measures, device);
    quantize_groups_cpu(job, measures, device);
    return success();
}

tfan_status run_grouped(const grouped_plan *plan, const tfan_device *device) {
    if (!asks_for_copies(&plan->job.p.y)) return success();
    TRY(zero_grouped_maxima(plan, device));
    if (plan->maxima.bytes > 0) TRY(run_pass(&plan->job, true, device));
    return run_pass(&plan->job, false, device);
}

static tfan_status quantize_groups(const tfan_quantize_groups_params *p, const tfan_device *device,
                                   scratch memory) {
    TRY(check_call(p, device));
    scratch_divider divider = {.memory = memory.given.data};
    grouped_plan plan;
    TRY(plan_grouped(&plan, p, &divider));
    REQUIRE(p->x || is_empty(p) || (p->gather && p->source_rows == 0), TFAN_INVALID,
            "x must not be NULL");
    CLAIM_SCRATCH(memory, divider.used);
    return run_grouped(&plan, device);
}

tfan_status tfan_quantize_groups_workspace(const tfan_quantize_groups_params *p,
                                           const tfan_device *device, size_t *bytes) {
    REQUIRE(bytes, TFAN_INVALID, "bytes must not be NULL");
    return quantize_groups(p, device, (scratch){.size_query = bytes});
}

tfan_status tfan_quantize_groups(const tfan_quantize_groups_params *p, const tfan_device *device,
                                 tfan_workspace workspace) {
    return quantize_groups(p, device, (scratch){.given = workspace});
}
