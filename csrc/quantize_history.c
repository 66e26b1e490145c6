/* Delayed scaling's history: checks a call, and does its little work here or on the GPU. */
#include "quantize_history.h"

#include "cpu/elements.h"
#include "gpu/quantize_gpu.h"

static tfan_status check_history(const tfan_amax_history *history) {
    REQUIRE(history->length >= 1 && history->length <= INT32_MAX, TFAN_INVALID,
            "the history's length is %lld; it must be from 1 to 2^31 - 1",
            (long long)history->length);
    REQUIRE(history->state, TFAN_INVALID, "the history's state must not be NULL");
    return success();
}

tfan_status tfan_amax_predict(const tfan_amax_predict_params *p, const tfan_device *device) {
    TRY(check_call(p, device));
    TRY(check_history(&p->history));
    REQUIRE(p->margin >= -126 && p->margin <= 127, TFAN_INVALID,
            "margin is %lld; it must be from -126 to 127", (long long)p->margin);
    TRY(check_dtype("diagonal", p->dtype));
    REQUIRE(p->count >= 0 && p->count <= INT32_MAX, TFAN_INVALID,
            "the diagonal has %lld elements; it must have fewer than 2^31", (long long)p->count);
    REQUIRE(p->diagonal || p->count == 0, TFAN_INVALID, "diagonal must not be NULL");
#ifdef TFAN_CUDA
    if (device->kind == TFAN_GPU) return amax_predict_gpu(p, device);
#endif
    history_summary whole = summary_of_amaxes(p, 0, 1);
    for (int64_t i = 0; i < p->count; i++) {
        float element = 0;
        widen(&element, element_at(p->diagonal, p->dtype, i * p->stride), p->dtype, 1);
        whole.diagonal_bits += (int32_t)f32_bits(element);
    }
    write_prediction(p, &whole);
    return success();
}

tfan_status tfan_amax_record(const tfan_amax_record_params *p, const tfan_device *device) {
    TRY(check_call(p, device));
    TRY(check_history(&p->history));
    REQUIRE(p->in_force && p->seen[0] && p->seen[1] && p->seen[2], TFAN_INVALID,
            "in_force and each of seen must not be NULL");
#ifdef TFAN_CUDA
    if (device->kind == TFAN_GPU) return amax_record_gpu(p, device);
#endif
    const bool same_step = is_same_step(&p->history, p->in_force[GRADIENT_ROW]);
    for (int64_t index = HISTORY_ROWS * (1 + p->history.length) - 1; index >= 0; index--)
        p->history.state[index] = recorded_entry(p, same_step, index);
    return success();
}
