/* Delayed scaling's history: checks a call, and does its little work here or on the GPU. */
#include "shared/quantize_history.h"

#include "cpu/common/elements.h"
#include "quantize/gpu/launch.h"

_Static_assert(sizeof(amax_log) == TFAN_AMAX_LOG_BYTES, "turbofan.h has the log's size");

static tfan_status check_history(const tfan_amax_history *history, int64_t margin) {
    REQUIRE(history->length >= 1 && history->length <= INT32_MAX, TFAN_INVALID,
            "the history's length is %lld; it must be from 1 to 2^31 - 1",
            (long long)history->length);
    REQUIRE(history->state, TFAN_INVALID, "the history's state must not be NULL");
    REQUIRE((uintptr_t)history->log % 8 == 0, TFAN_INVALID,
            "the history's log is at %p; it must be aligned to 8 bytes", history->log);
    REQUIRE(margin >= -126 && margin <= 127, TFAN_INVALID,
            "margin is %lld; it must be from -126 to 127", (long long)margin);
    return success();
}

tfan_status tfan_amax_predict(const tfan_amax_predict_params *p, const tfan_device *device) {
    TRY(check_call(p, device));
    TRY(check_history(&p->history, p->margin));
    for (int row = 0; row < GRADIENT_ROW; row++) {
        const tfan_amax_operand *t = &p->operands[row];
        const char *name = row == X_ROW ? "x" : "the weight";
        TRY(check_dtype(name, t->dtype));
        REQUIRE(t->rows >= 0 && t->cols >= 0, TFAN_INVALID,
                "%s has %lld rows of %lld; neither may be negative", name, (long long)t->rows,
                (long long)t->cols);
        REQUIRE(t->data || !has_samples(p, row), TFAN_INVALID, "%s must not be NULL", name);
    }
    if (runs_on_gpu(device)) return amax_predict_gpu(p, device);
    history_summary whole = summary_of_amaxes(p, 0, 1);
    for (int row = 0; row < GRADIENT_ROW; row++)
        for (int sample = 0; has_samples(p, row) && sample < KEY_SAMPLES; sample++) {
            float value = 0;
            widen(&value, sample_of(p, row, sample), p->operands[row].dtype, 1);
            add_sample(&whole, row, sample, value);
        }
    const uint64_t key = key_of(p, &whole);
    uint64_t best_fit = 0;
    for (int slot = 0; slot < LOG_SLOTS; slot++) {
        const uint64_t fit = fit_of_slot(p, key, slot);
        if (fit > best_fit) best_fit = fit;
    }
    write_prediction(p, &whole, slot_of_fit(best_fit));
    return success();
}

tfan_status tfan_amax_record(const tfan_amax_record_params *p, const tfan_device *device) {
    TRY(check_call(p, device));
    TRY(check_history(&p->history, p->margin));
    REQUIRE(p->in_force && p->seen[0] && p->seen[1] && p->seen[2], TFAN_INVALID,
            "in_force and each of seen must not be NULL");
    if (runs_on_gpu(device)) return amax_record_gpu(p, device);
    const record_plan plan = plan_record(p);
    for (int64_t index = HISTORY_ROWS * (1 + p->history.length) - 1; index >= 0; index--)
        p->history.state[index] = recorded_entry(p, &plan, index);
    log_backward(p, &plan);
    return success();
}
