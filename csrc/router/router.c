/* The router: checks a call and hands it to the device's kernels. */
#include "shared/router.h"

#include <math.h>

#include "router/gpu/launch.h"
#include "rows/checks.h"

static tfan_status check_count(const char *name, long long count, long long most,
                               const char *meaning) {
    REQUIRE(count >= 1 && count <= most, TFAN_INVALID, "%s is %lld; it must be from 1 to %lld%s",
            name, count, most, meaning);
    return success();
}

static tfan_status check_choice(int64_t experts, int64_t top_k) {
    TRY(check_count("the number of experts in logits", experts, TFAN_ROUTE_MAX_EXPERTS, ""));
    return check_count("top_k", top_k, experts, ", the number of experts in logits");
}

static tfan_status check_groups(const tfan_expert_groups *groups, long long experts,
                                int64_t top_k) {
    REQUIRE(groups->count >= 1 && experts % groups->count == 0, TFAN_INVALID,
            "groups is %lld; it must be positive, and divide the %lld experts in logits",
            (long long)groups->count, experts);
    const int64_t size = experts / groups->count;
    TRY(check_count("top_groups", groups->kept, groups->count, ", the number of groups"));
    TRY(check_count("top_k", top_k, groups->kept * size, ", the experts in top_groups groups"));
    return check_count("group_top_k", groups->top_k, size, ", the experts in a group");
}

tfan_status tfan_check_route(int64_t experts, const tfan_route_options *options,
                             const tfan_expert_groups *groups) {
    REQUIRE(options, TFAN_INVALID, "options must not be NULL");
    TRY(check_choice(experts, options->top_k));
    REQUIRE((unsigned)options->score <= TFAN_SCORE_SQRT_SOFTPLUS, TFAN_INVALID,
            "score is %d; it must be a tfan_score", (int)options->score);
    REQUIRE(isfinite(options->scale), TFAN_INVALID, "scale is %g; it must be finite",
            (double)options->scale);
    if (!groups || (groups->count == 0 && groups->kept == 0 && groups->top_k == 0))
        return success();
    return check_groups(groups, experts, options->top_k);
}

/* All their sums can be numbered by an int. */
static tfan_status check_sequences(int64_t sequences, int64_t experts) {
    return check_count("sequences", sequences, (1 << 30) / TFAN_SUMS_WIDTH((int)experts), "");
}

static tfan_status check_tokens(const tfan_row_shape *shape, const tfan_rows *logits,
                                const tfan_route_batch *batch, const int32_t *experts) {
    TRY(check_row_shape(shape));
    TRY(check_rows("logits", logits, shape, "logits", logits->dtype));
    REQUIRE(experts || shape->rows == 0, TFAN_INVALID, "experts must not be NULL");
    if (batch->sequences == 0) return success();
    REQUIRE(shape->rows <= TFAN_ROUTE_MAX_SUMMED_TOKENS, TFAN_INVALID,
            "there are %lld tokens; a router's losses and loads count at most 2^24 in a call",
            (long long)shape->rows);
    return check_sequences(batch->sequences, shape->cols);
}

static tfan_status route_fwd(const tfan_route_fwd_params *p, const tfan_device *device,
                             scratch memory) {
    TRY(check_call(p, device));
    TRY(tfan_check_route(p->shape.cols, &p->options, &p->groups));
    TRY(check_tokens(&p->shape, &p->logits, &p->batch, p->experts));
    if (p->bias.data) TRY(check_dtype("bias", p->bias.dtype));
    REQUIRE(p->shape.rows == 0 || (p->weights ? !p->probs && !p->map : p->probs && p->map),
            TFAN_INVALID, "either weights must be set, or both probs and map");
    REQUIRE(p->sums || p->batch.sequences == 0, TFAN_INVALID, "sums must not be NULL");
    if (runs_on_gpu(device) && (p->shape.rows > 0 || p->batch.sequences > 0))
        return route_fwd_gpu(p, device, memory);
    CLAIM_SCRATCH(memory, route_fwd_cpu_workspace(p));
    route_fwd_cpu(p, device, memory.given.data);
    return success();
}

tfan_status tfan_route_fwd_workspace(const tfan_route_fwd_params *p, const tfan_device *device,
                                     size_t *bytes) {
    REQUIRE(bytes, TFAN_INVALID, "bytes must not be NULL");
    return route_fwd(p, device, (scratch){.size_query = bytes});
}

tfan_status tfan_route_fwd(const tfan_route_fwd_params *p, const tfan_device *device,
                           tfan_workspace workspace) {
    return route_fwd(p, device, (scratch){.given = workspace});
}

tfan_status tfan_route_bwd(const tfan_route_bwd_params *p, const tfan_device *device) {
    TRY(check_call(p, device));
    TRY(tfan_check_route(p->shape.cols, &p->options, NULL));
    TRY(check_tokens(&p->shape, &p->logits, &p->batch, p->experts));
    if (p->shape.rows == 0) return success();
    REQUIRE(p->dlogits, TFAN_INVALID, "dlogits must not be NULL");
    REQUIRE(!p->dweights || !p->dprobs, TFAN_INVALID, "dweights is set; dprobs must be NULL");
    REQUIRE((p->slopes && p->dloss) || p->batch.sequences == 0, TFAN_INVALID,
            "sequences is set; it needs slopes and dloss");
    if (runs_on_gpu(device)) return route_bwd_gpu(p, device);
    route_bwd_cpu(p, device);
    return success();
}

tfan_status tfan_balance_loss(const tfan_balance_params *p, const tfan_device *device) {
    TRY(check_call(p, device));
    TRY(check_choice(p->experts, p->top_k));
    TRY(check_sequences(p->sequences, p->experts));
    TRY(check_count("ranks", p->ranks, INT32_MAX, ""));
    TRY(check_count("repeats", p->repeats, INT32_MAX, ""));
    for (int kind = 0; kind < TFAN_ROUTER_LOSSES; kind++)
        REQUIRE(isfinite(p->coefficients[kind]), TFAN_INVALID,
                "a loss's coefficient is %g; it must be finite", (double)p->coefficients[kind]);
    REQUIRE(p->sums && p->shared_sums && p->loss && p->metrics && p->slopes, TFAN_INVALID,
            "sums, shared_sums, loss, metrics and slopes must not be NULL");
    REQUIRE((p->global_picks && p->earlier_picks && p->earlier_calls) ||
                p->coefficients[TFAN_GLOBAL_BALANCE] == 0,
            TFAN_INVALID, "the global balance needs global_picks, earlier_picks and earlier_calls");
    if (runs_on_gpu(device)) return balance_loss_gpu(p, device);
    balance_loss_cpu(p);
    return success();
}

tfan_status tfan_gating_factors(const tfan_gating_factors_params *p, const tfan_device *device) {
    TRY(check_call(p, device));
    REQUIRE(p->dtype == TFAN_BF16 || p->dtype == TFAN_F16, TFAN_INVALID_DTYPE,
            "dtype is %d; it must be bfloat16 or float16", (int)p->dtype);
    TRY(check_row_shape(&(tfan_row_shape){.rows = p->tokens, .cols = p->experts}));
    TRY(check_row_shape(&(tfan_row_shape){.rows = p->experts, .cols = p->features}));
    const bool splits = p->tokens > 0, doubles = p->doubled && p->features > 0;
    if (p->experts == 0 || (!splits && !doubles)) return success();
    REQUIRE(!splits || (p->dlogits && p->parts), TFAN_INVALID,
            "dlogits and parts must not be NULL");
    REQUIRE((uintptr_t)p->parts % 4 == 0, TFAN_INVALID, "parts must be aligned to 4 bytes");
    REQUIRE(!doubles || p->weight, TFAN_INVALID, "doubled is set; it needs weight");
    if (runs_on_gpu(device)) return gating_factors_gpu(p, device);
    gating_factors_cpu(p, device);
    return success();
}
