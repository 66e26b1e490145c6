/* Cross-entropy: checks a call and hands it to the device's kernels. */
#include "shared/loss.h"

#include "loss/gpu/launch.h"
#include "rows/checks.h"

/* Kernels multiply it by log2(e). */
static tfan_status check_factor(const char *name, float value) {
    REQUIRE(value >= 0 && isfinite(value * LOG2_E), TFAN_INVALID,
            "%s is %g; it must be from 0 to about 2.35e38", name, (double)value);
    return success();
}

tfan_status tfan_check_loss_options(const tfan_loss_options *options) {
    REQUIRE(options, TFAN_INVALID, "options must not be NULL");
    const float smoothing = options->label_smoothing, cap = options->softcap;
    REQUIRE(smoothing >= 0 && smoothing <= 1, TFAN_INVALID,
            "label_smoothing is %g; it must be from 0 to 1", (double)smoothing);
    TRY(check_factor("logit_scale", options->logit_scale));
    TRY(check_factor("softcap", cap));
    TRY(check_factor("z_loss", options->z_loss));
    REQUIRE(isfinite(inner_scale(options)), TFAN_INVALID,
            "softcap is %g; logit_scale / softcap must fit fp32", (double)cap);
    return success();
}

static tfan_status check_row_count(int64_t rows) {
    return check_row_shape(&(tfan_row_shape){.rows = rows, .cols = 1});
}

static tfan_status check_parts(const tfan_loss_targets *targets, const tfan_loss_stats *stats) {
    REQUIRE(targets->offsets && stats, TFAN_INVALID, "parts need both offsets and stats");
    REQUIRE(targets->part >= 0 && targets->part < targets->parts, TFAN_INVALID,
            "part is %d of %d; it must be from 0 to parts - 1", targets->part, targets->parts);
    return success();
}

static tfan_status check_results(const tfan_loss_results *results) {
    REQUIRE(results->losses && results->tokens, TFAN_INVALID, "losses and tokens must not be NULL");
    return success();
}

/* Only the CPU can look at them. */
static tfan_status check_target_values(const tfan_loss_fwd_params *p) {
    for (int64_t row = 0; row < p->shape.rows; row++) {
        const target_place place = place_target(&p->targets, row, p->shape.cols);
        REQUIRE(place.is_valid, TFAN_INVALID,
                "target has the value %lld; it must be from 0 to %lld, or ignore_index, %lld",
                (long long)p->targets.target[row], (long long)place.classes - 1,
                (long long)p->targets.ignore_index);
    }
    return success();
}

tfan_status tfan_loss_fwd(const tfan_loss_fwd_params *p, const tfan_device *device) {
    TRY(check_call(p, device));
    const tfan_dtype dtype = p->logits.dtype;
    TRY(check_rows("logits", &p->logits, &p->shape, "logits", dtype));
    if (p->dlogits.data) TRY(check_rows("dlogits", &p->dlogits, &p->shape, "logits", dtype));
    TRY(tfan_check_loss_options(&p->options));
    if (p->shape.rows == 0) return success();
    TRY(check_row_shape(&p->shape));
    REQUIRE(p->targets.target, TFAN_INVALID, "target must not be NULL");
    if (p->targets.offsets || p->stats) {
        TRY(check_parts(&p->targets, p->stats));
        REQUIRE(!p->dlogits.data, TFAN_INVALID, "dlogits is set; it needs all classes");
    } else {
        TRY(check_results(&p->results));
    }
    if (runs_on_gpu(device)) return loss_fwd_gpu(p, device);
    TRY(check_target_values(p));
    loss_fwd_cpu(p, device);
    return success();
}

tfan_status tfan_loss_merge(const tfan_loss_merge_params *p, const tfan_device *device) {
    TRY(check_call(p, device));
    TRY(tfan_check_loss_options(&p->options));
    if (p->rows == 0) return success();
    TRY(check_row_count(p->rows));
    REQUIRE(p->targets.target, TFAN_INVALID, "target must not be NULL");
    TRY(check_parts(&p->targets, p->stats));
    TRY(check_results(&p->results));
    if (runs_on_gpu(device)) return loss_merge_gpu(p, device);
    loss_merge_cpu(p);
    return success();
}

tfan_status tfan_loss_reduce(const tfan_loss_reduce_params *p, const tfan_device *device) {
    TRY(check_call(p, device));
    TRY(check_row_count(p->rows));
    REQUIRE(p->loss && (p->rows == 0 || (p->losses && p->tokens)), TFAN_INVALID,
            "loss, losses and tokens must not be NULL");
    if (runs_on_gpu(device)) return loss_reduce_gpu(p, device);
    loss_reduce_cpu(p);
    return success();
}

tfan_status tfan_loss_bwd(const tfan_loss_bwd_params *p, const tfan_device *device) {
    TRY(check_call(p, device));
    const tfan_dtype dtype = p->logits.dtype;
    TRY(check_rows("logits", &p->logits, &p->shape, "logits", dtype));
    TRY(check_rows("dlogits", &p->dlogits, &p->shape, "logits", dtype));
    TRY(tfan_check_loss_options(&p->options));
    if (min_i64(p->shape.rows, p->shape.cols) == 0) return success();
    TRY(check_row_shape(&p->shape));
    REQUIRE(p->tokens, TFAN_INVALID, "tokens must not be NULL");
    if (runs_on_gpu(device)) return loss_bwd_gpu(p, device);
    loss_bwd_cpu(p, device);
    return success();
}
