/* Routing, its losses, and the gating product's factors. */
#include "harness.h"

static tfan_status route_fwd(const void *p, const tfan_device *device, tfan_workspace workspace) {
    return tfan_route_fwd(p, device, workspace);
}

static tfan_status route_fwd_workspace(const void *p, const tfan_device *device, size_t *bytes) {
    return tfan_route_fwd_workspace(p, device, bytes);
}

#define CALL_OF(name)                                                                              \
    static tfan_status name(const void *p, const tfan_device *device, tfan_workspace none) {       \
        (void)none;                                                                                \
        return tfan_##name(p, device);                                                             \
    }

CALL_OF(route_bwd)
CALL_OF(balance_loss)
CALL_OF(gating_factors)

static tfan_rows draw_logits(tfan_row_shape shape) {
    tfan_rows rows = {.dtype = draw_dtype()};
    rows.data =
        strided(INPUT, rows.dtype, (extents){1, {shape.rows}, shape.cols, false}, rows.stride);
    return rows;
}

static tfan_route_options draw_options(int64_t most) {
    return (tfan_route_options){between(1, min_i64(most, one_in(8) ? 70 : 8)),
                                (tfan_score)between(0, 2), one_in(2), ONE_OF(float, 1, -2.5f, 0)};
}

static tfan_route_batch draw_batch(int64_t tokens) {
    return (tfan_route_batch){one_in(2) ? 0 : between(1, 5),
                              one_in(2) ? dense(INPUT, BYTES, tokens) : NULL};
}

static void refuse_shared(api_call call, tfan_row_shape *shape, tfan_rows *logits,
                          tfan_route_options *options, tfan_route_batch *batch) {
    REFUSES(call, shape->rows, BELOW(0));
    REFUSES(call, shape->cols, OUTSIDE(1, TFAN_ROUTE_MAX_EXPERTS));
    REFUSES(call, logits->dtype, NOT_AN_ENUM);
    REFUSES(call, options->top_k, OUTSIDE(1, shape->cols));
    REFUSES(call, options->score, NOT_AN_ENUM);
    REFUSES(call, options->scale, one_in(2) ? NAN : INFINITY);
    REFUSES(call, batch->sequences, OUTSIDE(0, 1 << 30));
    if (batch->sequences) REFUSES(call, shape->rows, ABOVE(TFAN_ROUTE_MAX_SUMMED_TOKENS));
    if (shape->rows) REFUSES(call, logits->data, NULL);
}

static void fwd_trial(tfan_row_shape shape) {
    tfan_route_fwd_params p = {
        .shape = shape, .logits = draw_logits(shape), .batch = draw_batch(shape.rows)};
    int64_t count = between(1, 8), candidates = shape.cols;
    while (shape.cols % count != 0) count--;
    if (one_in(2)) {
        const int64_t size = shape.cols / count;
        p.groups =
            (tfan_expert_groups){count, between(1, count), between(1, min_i64(size, 3)), one_in(2)};
        candidates = p.groups.kept * size;
    }
    p.options = draw_options(candidates);
    p.bias.dtype = draw_dtype();
    if (one_in(2)) p.bias.data = dense(INPUT, p.bias.dtype, shape.cols);
    p.experts = dense(OUTPUT, INTS, shape.rows * p.options.top_k);
    if (one_in(2)) {
        p.weights = dense(OUTPUT, FLOATS, shape.rows * p.options.top_k);
    } else {
        p.probs = dense(OUTPUT, p.logits.dtype, shape.rows * shape.cols);
        p.map = dense(OUTPUT, BYTES, shape.rows * shape.cols);
    }
    p.sums = dense(OUTPUT, FLOATS, p.batch.sequences * TFAN_SUMS_WIDTH(shape.cols));
    const api_call call = {&p, route_fwd, route_fwd_workspace};
    expect_results(call);

    refuse_shared(call, &p.shape, &p.logits, &p.options, &p.batch);
    REFUSES(call, p.groups.count, OUTSIDE(0, shape.cols));
    REFUSES(call, p.groups.kept, OUTSIDE(0, count));
    REFUSES(call, p.groups.top_k, OUTSIDE(0, shape.cols));
    if (p.bias.data) REFUSES(call, p.bias.dtype, NOT_AN_ENUM);
    if (p.batch.sequences) REFUSES(call, p.sums, NULL);
    if (shape.rows == 0) return;
    REFUSES(call, p.experts, NULL);
    REFUSES(call, p.map, p.weights ? (uint8_t *)p.weights : NULL);
}

/* Whatever the experts are, it stays in bounds. */
static void bwd_trial(tfan_row_shape shape) {
    tfan_route_bwd_params p = {.shape = shape,
                               .logits = draw_logits(shape),
                               .options = draw_options(shape.cols),
                               .batch = draw_batch(shape.rows),
                               .dloss = dense(INPUT, FLOATS, 1)};
    const int64_t routes = shape.rows * p.options.top_k, elements = shape.rows * shape.cols;
    int32_t *experts = dense(INPUT, INTS, routes);
    for (int64_t i = 0; i < routes; i++)
        experts[i] = (int32_t)(one_in(4) ? wild() : between(-1, shape.cols));
    p.experts = experts;
    if (one_in(2)) p.dweights = dense(INPUT, FLOATS, routes);
    if (!p.dweights && !one_in(3)) p.dprobs = dense(INPUT, p.logits.dtype, elements);
    p.slopes = dense(INPUT, FLOATS, p.batch.sequences * TFAN_SLOPES_WIDTH(shape.cols));
    p.dlogits = dense(OUTPUT, p.logits.dtype, elements);
    const api_call call = {&p, route_bwd, NULL};
    expect_results(call);

    refuse_shared(call, &p.shape, &p.logits, &p.options, &p.batch);
    if (shape.rows == 0) return;
    REFUSES(call, p.experts, NULL);
    REFUSES(call, p.dlogits, NULL);
    if (p.dweights) REFUSES(call, p.dprobs, p.dweights);
    if (p.batch.sequences) REFUSES(call, p.slopes, NULL);
    if (p.batch.sequences) REFUSES(call, p.dloss, NULL);
}

static void balance_trial(int64_t experts) {
    const int64_t sequences = between(1, experts < 10 ? 300 : 4);
    tfan_balance_params p = {.sequences = sequences,
                             .experts = experts,
                             .top_k = between(1, experts),
                             .sums = dense(INPUT, FLOATS, sequences * TFAN_SUMS_WIDTH(experts)),
                             .ranks = between(1, 4),
                             .per_token = one_in(2),
                             .repeats = between(1, 3),
                             .loss = dense(OUTPUT, FLOATS, 1),
                             .metrics = dense(OUTPUT, FLOATS, TFAN_ROUTER_LOSSES)};
    p.shared_sums = dense(INPUT, FLOATS, sequences * TFAN_SUMS_WIDTH(experts));
    p.slopes = dense(OUTPUT, FLOATS, sequences * TFAN_SLOPES_WIDTH(experts));
    for (int kind = 0; kind < TFAN_ROUTER_LOSSES; kind++)
        p.coefficients[kind] = ONE_OF(float, 0, 1);
    if (p.coefficients[TFAN_GLOBAL_BALANCE] != 0) {
        p.global_picks = dense(INPUT, FLOATS, experts);
        p.earlier_picks = dense(INPUT, FLOATS, experts);
        p.earlier_calls = dense(INPUT, FLOATS, 1);
    }
    const api_call call = {&p, balance_loss, NULL};
    expect_results(call);

    REFUSES(call, p.sequences, OUTSIDE(1, 1 << 30));
    REFUSES(call, p.experts, OUTSIDE(1, TFAN_ROUTE_MAX_EXPERTS));
    REFUSES(call, p.top_k, OUTSIDE(1, experts));
    REFUSES(call, p.ranks, BELOW(1));
    REFUSES(call, p.repeats, BELOW(1));
    REFUSES(call, p.coefficients[TFAN_Z_LOSS], NAN);
    REFUSES(call, p.shared_sums, NULL);
    REFUSES(call, p.slopes, NULL);
    if (p.earlier_calls) REFUSES(call, p.earlier_calls, NULL);
}

static void factors_trial(tfan_row_shape shape) {
    const int64_t features = draw_size(shape.cols > 140 ? 4 : 40);
    tfan_gating_factors_params p = {.tokens = shape.rows,
                                    .experts = shape.cols,
                                    .features = features,
                                    .dtype = one_in(2) ? TFAN_BF16 : TFAN_F16,
                                    .dlogits = dense(INPUT, FLOATS, shape.rows * shape.cols)};
    p.weight = dense(INPUT, p.dtype, shape.cols * features);
    p.parts = aligned(OUTPUT, p.dtype, 2 * shape.rows * shape.cols);
    if (one_in(2)) p.doubled = dense(OUTPUT, p.dtype, 2 * shape.cols * features);
    const api_call call = {&p, gating_factors, NULL};
    expect_results(call);

    REFUSES(call, p.dtype, one_in(2) ? TFAN_F32 : NOT_AN_ENUM);
    REFUSES(call, p.tokens, BELOW(0));
    REFUSES(call, p.experts, OUTSIDE(0, 1 << 30));
    REFUSES(call, p.features, OUTSIDE(0, 1 << 30));
    if (shape.rows) REFUSES(call, p.parts, one_in(2) ? NULL : (char *)p.parts + 2);
    if (p.doubled && features) REFUSES(call, p.weight, NULL);
}

TRIAL(router) {
    const int64_t experts = 1 + draw_size((one_in(4) ? TFAN_ROUTE_MAX_EXPERTS : 140) - 1);
    const tfan_row_shape shape = {draw_size(experts > 140 ? 4 : 70), experts, {0, 0}};
    switch (between(0, 5)) {
    case 0:
        balance_trial(experts);
        break;
    case 1:
        factors_trial(shape);
        break;
    case 2:
    case 3:
        bwd_trial(shape);
        break;
    default:
        fwd_trial(shape);
    }
}
