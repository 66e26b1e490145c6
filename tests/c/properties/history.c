/* Delayed scaling's history. */
#include "harness.h"

static tfan_status predict(const void *p, const tfan_device *device, tfan_workspace unused) {
    (void)unused;
    return tfan_amax_predict(p, device);
}

static tfan_status record(const void *p, const tfan_device *device, tfan_workspace unused) {
    (void)unused;
    return tfan_amax_record(p, device);
}

static tfan_amax_history draw_history(role use, bool has_log) {
    const int64_t length = 1 + draw_size(one_in(4) ? 600 : 4);
    return (tfan_amax_history){dense(use, FLOATS, 3 * (1 + length)), length,
                               has_log ? dense(use, LONGS, TFAN_AMAX_LOG_BYTES / 8) : NULL};
}

static void refuse_history(api_call call, tfan_amax_history *history, int64_t *margin) {
    prepare_buffers(0x5A);
    REFUSES(call, history->length, OUTSIDE(1, INT32_MAX));
    REFUSES(call, history->state, NULL);
    REFUSES(call, history->log, (char *)history + between(1, 7));
    REFUSES(call, *margin, OUTSIDE(-126, 127));
}

/* What is logged is read as well as written, so two such calls need not give the same bits. */
static void predict_trial(void) {
    const bool has_log = !one_in(4), is_recompute = one_in(3), is_forward = !one_in(4);
    const bool logs = has_log && is_forward;
    tfan_amax_predict_params p = {.history = draw_history(logs ? OUTPUT : INPUT, has_log),
                                  .most_recent = one_in(2),
                                  .margin = ONE_OF(int64_t, 0, 1, -126, 127),
                                  .is_checkpointed = one_in(2),
                                  .is_recompute = is_recompute,
                                  .keeps_graph = one_in(2),
                                  .in_force = is_forward ? dense(OUTPUT, FLOATS, 3) : NULL,
                                  .gradient_amax = one_in(2) ? NULL : dense(OUTPUT, FLOATS, 1),
                                  .number = ONE_OF(uint64_t, 0, 1, 1000, UINT64_MAX),
                                  .stops_predicting = one_in(4)};
    for (tfan_amax_operand *t = p.operands; t < p.operands + 2; t++) {
        int64_t strides[2];
        t->rows = draw_size(40), t->cols = draw_size(40), t->dtype = draw_dtype();
        t->data = strided(INPUT, t->dtype, (extents){2, {t->rows, t->cols}, 1, false}, strides);
        t->row_stride = strides[0], t->col_stride = strides[1];
    }
    const api_call call = {&p, predict, NULL};
    (logs ? expect_success : expect_results)(call);

    refuse_history(call, &p.history, &p.margin);
    for (tfan_amax_operand *t = p.operands; t < p.operands + 2; t++) {
        REFUSES(call, t->dtype, NOT_AN_ENUM);
        REFUSES(call, t->rows, BELOW(0));
        REFUSES(call, t->cols, BELOW(0));
        if (has_log && is_forward && t->rows > 0 && t->cols > 0) REFUSES(call, t->data, NULL);
    }
}

/* So is the state here. */
static void record_trial(void) {
    tfan_amax_record_params p = {.history = draw_history(OUTPUT, !one_in(4)),
                                 .in_force = dense(INPUT, FLOATS, 3),
                                 .most_recent = one_in(2),
                                 .margin = ONE_OF(int64_t, 0, 1, -126, 127)};
    for (int i = 0; i < COUNT_OF(p.seen); i++) p.seen[i] = dense(INPUT, FLOATS, 1);
    const api_call call = {&p, record, NULL};
    expect_success(call);

    refuse_history(call, &p.history, &p.margin);
    REFUSES(call, p.in_force, NULL);
    for (int i = 0; i < COUNT_OF(p.seen); i++) REFUSES(call, p.seen[i], NULL);
}

TRIAL(history) { (one_in(2) ? predict_trial : record_trial)(); }
