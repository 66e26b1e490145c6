/* Cross-entropy. */
#include "harness.h"

#define CALL_OF(name)                                                                              \
    static tfan_status loss_##name(const void *p, const tfan_device *device,                       \
                                   tfan_workspace none) {                                          \
        (void)none;                                                                                \
        return tfan_loss_##name(p, device);                                                        \
    }

CALL_OF(fwd)
CALL_OF(merge)
CALL_OF(reduce)
CALL_OF(bwd)

#define ARRAY_OF(use, type, count) ((type *)dense(use, INTS, (count) * (int64_t)sizeof(type) / 4))

static tfan_rows draw_logits(role use, tfan_dtype dtype, const tfan_row_shape *shape) {
    tfan_rows rows = {.dtype = dtype};
    rows.data =
        strided(use, dtype, (extents){1, {shape->rows}, shape->cols, one_in(3)}, rows.stride);
    return rows;
}

static tfan_loss_options draw_options(void) {
    return (tfan_loss_options){ONE_OF(float, 1, 0, 0.3f, 1e30f), ONE_OF(float, 0, 0.1f, 1),
                               ONE_OF(float, 0, 30), ONE_OF(float, 0, 1e-4f)};
}

static void refuse_options(api_call call, tfan_loss_options *options) {
    REFUSES(call, options->logit_scale, NOT_A_FACTOR);
    REFUSES(call, options->label_smoothing, one_in(2) ? NOT_A_FACTOR : 1.5f);
    REFUSES(call, options->softcap, NOT_A_FACTOR);
    REFUSES(call, options->z_loss, NOT_A_FACTOR);
}

/* A GPU gets targets that are out of range too. */
static tfan_loss_targets draw_targets(const tfan_row_shape *shape, bool is_part) {
    tfan_loss_targets targets = {.ignore_index = ONE_OF(int64_t, -100, 0, INT64_MIN)};
    int64_t classes = shape->cols;
    if (is_part) {
        targets.parts = (int)between(1, 4);
        targets.part = (int)between(0, targets.parts - 1);
        int64_t *offsets = dense(INPUT, LONGS, targets.parts + 1);
        offsets[0] = 0;
        for (int i = 0; i < targets.parts; i++)
            offsets[i + 1] = offsets[i] + (i == targets.part ? shape->cols : draw_size(50));
        targets.offsets = offsets;
        classes = offsets[targets.parts];
    }
    int64_t *target = dense(INPUT, LONGS, shape->rows);
    for (int64_t row = 0; row < shape->rows; row++)
        target[row] = on_gpu && one_in(4)         ? wild()
                      : classes == 0 || one_in(5) ? targets.ignore_index
                                                  : between(0, classes - 1);
    targets.target = target;
    return targets;
}

static tfan_loss_results draw_results(int64_t rows) {
    return (tfan_loss_results){dense(OUTPUT, FLOATS, rows), ARRAY_OF(OUTPUT, tfan_loss_token, rows),
                               one_in(2) ? dense(OUTPUT, LONGS, rows) : NULL};
}

static void fwd_trial(tfan_row_shape shape, tfan_dtype dtype) {
    const bool is_part = one_in(3);
    tfan_loss_fwd_params p = {.shape = shape,
                              .logits = draw_logits(INPUT, dtype, &shape),
                              .targets = draw_targets(&shape, is_part),
                              .options = draw_options()};
    if (is_part) p.stats = ARRAY_OF(OUTPUT, tfan_loss_stats, shape.rows);
    if (!is_part) p.results = draw_results(shape.rows);
    if (!is_part && one_in(2)) p.dlogits = draw_logits(OUTPUT, dtype, &shape);
    const api_call call = {&p, loss_fwd, NULL};
    expect_results(call);

    refuse_options(call, &p.options);
    REFUSES(call, p.logits.dtype, NOT_AN_ENUM);
    if (p.dlogits.data) REFUSES(call, p.dlogits.dtype, (dtype + 1) % 3);
    if (shape.rows == 0) return;
    REFUSES(call, p.shape.rows, BELOW(0));
    REFUSES(call, p.shape.cols, OUTSIDE(0, 1 << 30));
    REFUSES(call, p.targets.target, NULL);
    if (shape.cols > 0) REFUSES(call, p.logits.data, NULL);
    if (is_part) {
        REFUSES(call, p.stats, NULL);
        REFUSES(call, p.targets.offsets, NULL);
        REFUSES(call, p.targets.part, one_in(2) ? -1 : p.targets.parts);
    } else {
        REFUSES(call, p.results.losses, NULL);
        REFUSES(call, p.results.tokens, NULL);
    }
    int64_t *last = (int64_t *)p.targets.target + shape.rows - 1;
    if (!on_gpu) REFUSES(call, *last, ONE_OF(int64_t, -1, 1 << 20, INT64_MAX));
}

static void merge_trial(tfan_row_shape shape) {
    tfan_loss_merge_params p = {.rows = shape.rows,
                                .targets = draw_targets(&shape, true),
                                .options = draw_options(),
                                .results = draw_results(shape.rows)};
    p.stats = ARRAY_OF(INPUT, tfan_loss_stats, p.targets.parts * p.rows);
    const api_call call = {&p, loss_merge, NULL};
    expect_results(call);

    refuse_options(call, &p.options);
    if (p.rows == 0) return;
    REFUSES(call, p.rows, BELOW(0));
    REFUSES(call, p.stats, NULL);
    REFUSES(call, p.targets.parts, 0);
    REFUSES(call, p.results.tokens, NULL);
}

static void reduce_trial(int64_t rows) {
    tfan_loss_reduce_params p = {rows, dense(INPUT, FLOATS, rows),
                                 ARRAY_OF(INPUT, tfan_loss_token, rows), dense(OUTPUT, FLOATS, 1),
                                 one_in(2) ? dense(OUTPUT, FLOATS, 1) : NULL};
    const api_call call = {&p, loss_reduce, NULL};
    expect_results(call);

    REFUSES(call, p.rows, BELOW(0));
    REFUSES(call, p.loss, NULL);
    if (rows > 0) REFUSES(call, p.losses, NULL);
}

/* Whatever the tokens hold, it stays in bounds. */
static void bwd_trial(tfan_row_shape shape, tfan_dtype dtype) {
    tfan_loss_token *tokens = ARRAY_OF(INPUT, tfan_loss_token, shape.rows);
    for (int64_t row = 0; row < shape.rows; row++)
        tokens[row].column = (int32_t)(one_in(4) ? wild() : between(-2, shape.cols));
    tfan_loss_bwd_params p = {.shape = shape,
                              .logits = draw_logits(INPUT, dtype, &shape),
                              .tokens = tokens,
                              .options = draw_options(),
                              .dlogits = draw_logits(OUTPUT, dtype, &shape)};
    if (!one_in(4))
        p.dlosses = strided(INPUT, FLOATS, (extents){1, {shape.rows}, 1, false}, &p.dlosses_stride);
    const api_call call = {&p, loss_bwd, NULL};
    expect_results(call);

    refuse_options(call, &p.options);
    REFUSES(call, p.dlogits.dtype, (dtype + 1) % 3);
    if (shape.rows == 0 || shape.cols == 0) return;
    REFUSES(call, p.shape.cols, OUTSIDE(0, 1 << 30));
    REFUSES(call, p.tokens, NULL);
    REFUSES(call, p.dlogits.data, NULL);
}

TRIAL(loss) {
    const int64_t cols = draw_size(one_in(4) ? 9000 : 130);
    const tfan_row_shape shape = {draw_size(cols > 130 ? 3 : 20), cols, {0, 0}};
    switch (between(0, 5)) {
    case 0:
        merge_trial(shape);
        break;
    case 1:
        reduce_trial(draw_size(3000));
        break;
    case 2:
        bwd_trial(shape, draw_dtype());
        break;
    default:
        fwd_trial(shape, draw_dtype());
    }
}
