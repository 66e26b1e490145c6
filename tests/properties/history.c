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

static tfan_amax_history draw_history(role use) {
    const int64_t length = 1 + draw_size(one_in(4) ? 600 : 4);
    return (tfan_amax_history){dense(use, FLOATS, 3 * (1 + length)), length};
}

static void refuse_history(api_call call, tfan_amax_history *history) {
    REFUSES(call, history->length, OUTSIDE(1, INT32_MAX));
    REFUSES(call, history->state, NULL);
}

static void predict_trial(void) {
    tfan_amax_predict_params p = {.history = draw_history(INPUT),
                                  .most_recent = one_in(2),
                                  .margin = ONE_OF(int64_t, 0, 1, -126, 127),
                                  .dtype = draw_dtype(),
                                  .count = draw_size(600),
                                  .in_force = one_in(4) ? NULL : dense(OUTPUT, FLOATS, 3),
                                  .gradient_amax = one_in(2) ? NULL : dense(OUTPUT, FLOATS, 1)};
    p.diagonal = strided(INPUT, p.dtype, (extents){1, {p.count}, 1, false}, &p.stride);
    const api_call call = {&p, predict, NULL};
    expect_results(call);

    refuse_history(call, &p.history);
    REFUSES(call, p.margin, OUTSIDE(-126, 127));
    REFUSES(call, p.dtype, NOT_AN_ENUM);
    REFUSES(call, p.count, OUTSIDE(0, INT32_MAX));
    if (p.count > 0) REFUSES(call, p.diagonal, NULL);
}

/* The state is read as well as written, so two calls need not give the same bits. */
static void record_trial(void) {
    tfan_amax_record_params p = {draw_history(OUTPUT), dense(INPUT, FLOATS, 3), {0}};
    for (int i = 0; i < COUNT_OF(p.seen); i++) p.seen[i] = dense(INPUT, FLOATS, 1);
    const api_call call = {&p, record, NULL};
    expect_success(call);

    prepare_buffers(0x5A);
    refuse_history(call, &p.history);
    REFUSES(call, p.in_force, NULL);
    for (int i = 0; i < COUNT_OF(p.seen); i++) REFUSES(call, p.seen[i], NULL);
}

void history_trial(void) { (one_in(2) ? predict_trial : record_trial)(); }
