/* Grouped products: checks a call and chooses its kernel. */
#include "cpu/gemm/gemm.h"

#include "core/groups.h"
#include "gpu/launch.h"
#include "job.h"
#include "shared/gemm_tiles.h"

static bool has_results(const tfan_gemm_params *p) { return p->m > 0 && p->n > 0; }
static bool reads_factors(const tfan_gemm_params *p) { return has_results(p) && p->k > 0; }

static tfan_status check_fp8_factor(const tfan_gemm_params *p, factor_side side, const char *name) {
    const tfan_factor *f = factor_of(p, side);
    const bool is_stack = p->ragged == TFAN_RAGGED_M && side == FACTOR_B;
    REQUIRE((unsigned)f->format < TFAN_E2M1, TFAN_INVALID_DTYPE, "%s has format %d; it must be FP8",
            name, (int)f->format);
    REQUIRE(side == FACTOR_A || fp8_mantissa_bits(f->format) == 3, TFAN_INVALID_DTYPE,
            "b has format %d; it must be TFAN_E4M3 or TFAN_E4M3_FNUZ", (int)f->format);
    REQUIRE(f->scaling == TFAN_PER_TENSOR || f->scaling == TFAN_PER_ROW ||
                f->scaling == (is_stack ? TFAN_PER_TILE : TFAN_PER_BLOCK),
            TFAN_INVALID, "%s has scaling %d; it must be TFAN_PER_TENSOR, TFAN_PER_ROW or %s", name,
            (int)f->scaling, is_stack ? "TFAN_PER_TILE" : "TFAN_PER_BLOCK");
    REQUIRE(aligned_16(f->data), TFAN_INVALID, "%s is at %p; FP8 must be aligned to 16 bytes", name,
            f->data);
    REQUIRE(!f->gather || (p->ragged == TFAN_RAGGED_M && f->scaling != TFAN_PER_TENSOR),
            TFAN_INVALID, "%s is gathered; in FP8 it must then be a plain copy, by rows or blocks",
            name);
    return success();
}

static tfan_status check_factor(const tfan_gemm_params *p, factor_side side, const char *name) {
    const tfan_factor *f = factor_of(p, side);
    if (f->gather) TRY(check_extent("source_rows", f->source_rows));
    REQUIRE(f->data || !reads_factors(p) || (f->gather && f->source_rows == 0), TFAN_INVALID,
            "%s must not be NULL", name);
    return f->scales ? check_fp8_factor(p, side, name) : check_dtype(name, f->dtype);
}

static tfan_status check_factors_match(const tfan_gemm_params *p) {
    const tfan_factor *a = &p->a, *b = &p->b;
    REQUIRE(!a->scales == !b->scales, TFAN_INVALID_DTYPE,
            "only %s has scales; both factors must be FP8, or neither", a->scales ? "a" : "b");
    if (a->scales) {
        REQUIRE(a->scaling == (b->scaling == TFAN_PER_TILE ? TFAN_PER_BLOCK : b->scaling),
                TFAN_INVALID,
                "a has scaling %d and b has %d; they must have one, but for a stack's tiles",
                (int)a->scaling, (int)b->scaling);
        return success();
    }
    REQUIRE(b->dtype == a->dtype, TFAN_INVALID_DTYPE, "b is %s; it must be %s, like a",
            dtype_name(b->dtype), dtype_name(a->dtype));
    REQUIRE(p->c.dtype == a->dtype || p->c.dtype == TFAN_F32, TFAN_INVALID_DTYPE,
            "c is %s; it must be float32 or %s, like a", dtype_name(p->c.dtype),
            dtype_name(a->dtype));
    return success();
}

tfan_status check_gemm(const tfan_gemm_params *p, const tfan_device *device) {
    TRY(check_call(p, device));
    REQUIRE((unsigned)p->ragged <= TFAN_RAGGED_K, TFAN_INVALID,
            "ragged is %d; it must be TFAN_RAGGED_M or TFAN_RAGGED_K", (int)p->ragged);
    TRY(check_groups(&p->groups));
    TRY(check_extent("m", p->m));
    TRY(check_extent("n", p->n));
    TRY(check_extent("k", p->k));
    REQUIRE(p->ragged == TFAN_RAGGED_M || (!p->bias && !p->zeros_rest), TFAN_INVALID,
            "bias or zeros_rest is set; they need TFAN_RAGGED_M");
    REQUIRE(!p->b.gather || (p->ragged == TFAN_RAGGED_K && !p->a.gather), TFAN_INVALID,
            "b is gathered; that needs TFAN_RAGGED_K, and an a that is not");
    TRY(check_factor(p, FACTOR_A, "a"));
    TRY(check_factor(p, FACTOR_B, "b"));
    TRY(check_dtype("c", p->c.dtype));
    /* An empty FP8 factor may have no scales to show that it is one. */
    return reads_factors(p) ? check_factors_match(p) : success();
}

static tfan_status check_apart(const char *name, int64_t stride, int64_t count, int64_t n) {
    REQUIRE(count == 1 || stride >= n || stride <= -n, TFAN_INVALID,
            "%s is %lld; c's rows must be at least n = %lld apart", name, (long long)stride,
            (long long)n);
    return success();
}

tfan_status check_gemm_result(const tfan_gemm_params *p) {
    if (!has_results(p)) return success();
    REQUIRE(p->c.data, TFAN_INVALID, "c must not be NULL");
    if (p->ragged == TFAN_RAGGED_K)
        TRY(check_apart("c.group_stride", p->c.group_stride, p->groups.count, p->n));
    return check_apart("c.stride", p->c.stride, p->m, p->n);
}

tfan_status plan_gemm(gemm_plan *plan, const gemm_job *job, const tfan_device *device) {
    *plan = (gemm_plan){0};
    if (!has_results(job->gemm)) return success();
    if (runs_on_gpu(device)) {
        TRY(gpu_select(device, &plan->facts));
        if (runs_on_sm90(&plan->facts) && reads_factors(job->gemm) &&
            sm90_takes_gemm(job, &plan->facts)) {
            plan->on_sm90 = true;
            plan->scratch_bytes = sm90_gemm_scratch_bytes(job);
        }
    } else {
        plan->scratch_bytes = gemm_cpu_scratch_bytes(job->gemm, device);
    }
    return success();
}

tfan_status run_gemm(const gemm_plan *plan, const gemm_job *job, void *memory,
                     const tfan_device *device) {
    if (!has_results(job->gemm)) return success();
    if (runs_on_sm90(&plan->facts) && plan->on_sm90) return run_gemm_sm90(job, memory, device);
    if (runs_on_gpu(device)) return gemm_gpu(job->gemm, device);
    gemm_cpu(job->gemm, memory, device);
    return success();
}

static tfan_status multiply(const tfan_gemm_params *p, const tfan_device *device, scratch memory) {
    TRY(check_gemm(p, device));
    TRY(check_gemm_result(p));
    const gemm_job job = {.gemm = p};
    gemm_plan plan;
    TRY(plan_gemm(&plan, &job, device));
    CLAIM_SCRATCH(memory, (size_t)plan.scratch_bytes);
    return run_gemm(&plan, &job, memory.given.data, device);
}

tfan_status tfan_gemm_workspace(const tfan_gemm_params *p, const tfan_device *device,
                                size_t *bytes) {
    REQUIRE(bytes, TFAN_INVALID, "bytes must not be NULL");
    return multiply(p, device, (scratch){.size_query = bytes});
}

tfan_status tfan_gemm(const tfan_gemm_params *p, const tfan_device *device,
                      tfan_workspace workspace) {
    return multiply(p, device, (scratch){.given = workspace});
}
