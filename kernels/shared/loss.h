/* Cross-entropy's arithmetic on whole tokens, and the CPU kernels. */
#pragma once

#include <float.h>
#include <math.h>

#include "common.h"
#include "turbofan/loss.h"

/* z = outer_scale * u, where u is a logit or, under a softcap, tanh(inner_scale * logit). Only
 * differences of u are scaled, so that large logits lose nothing. */
SHARED_FN float outer_scale(const tfan_loss_options *options) {
    return options->softcap != 0 ? options->softcap : options->logit_scale;
}

SHARED_FN float inner_scale(const tfan_loss_options *options) {
    return options->softcap != 0 ? options->logit_scale / options->softcap : 0;
}

/* Of no logits. A finite maximum keeps the weight of -inf at 0. */
SHARED_FN tfan_loss_stats no_stats(void) {
    const tfan_loss_stats stats = {-FLT_MAX, 0, 0, 0, 0, 0};
    return stats;
}

/* Goes before a change of the maximum. */
SHARED_FN void offer_argmax(tfan_loss_stats *stats, float u, uint32_t column) {
    if (u > stats->maximum || (u == stats->maximum && column < stats->argmax))
        stats->argmax = column;
}

/* The same terms' gap under a maximum that is no lower. */
SHARED_FN float gap_under(const tfan_loss_stats *stats, float maximum) {
    return stats->count > 0 ? stats->gap + stats->count * (maximum - stats->maximum) : 0;
}

SHARED_FN tfan_loss_stats merged_stats(tfan_loss_stats a, tfan_loss_stats b, float outer) {
    const float maximum = fmaxf(a.maximum, b.maximum);
    offer_argmax(&a, b.maximum, b.argmax);
    a.sum =
        a.sum * expf(outer * (a.maximum - maximum)) + b.sum * expf(outer * (b.maximum - maximum));
    a.gap = gap_under(&a, maximum) + gap_under(&b, maximum);
    a.maximum = maximum;
    a.count += b.count;
    a.at_target += b.at_target;
    return a;
}

typedef struct {
    int64_t classes; /* in all parts */
    int column;      /* as in tfan_loss_token */
    bool is_valid;
} target_place;

/* `cols` is the width of the call's own part. */
SHARED_FN target_place place_target(const tfan_loss_targets *targets, int64_t row, int64_t cols) {
    const int64_t target = targets->target[row], *offsets = targets->offsets;
    const uint64_t column = (uint64_t)target - (offsets ? (uint64_t)offsets[targets->part] : 0);
    target_place place = {offsets ? offsets[targets->parts] : cols, TFAN_TARGET_IGNORED, true};
    if (target == targets->ignore_index) return place;
    place.column = column < (uint64_t)cols ? (int)column : TFAN_TARGET_ELSEWHERE;
    place.is_valid = target >= 0 && target < place.classes;
    return place;
}

/* Writes a row's results from the stats of all its classes, and returns its token. */
SHARED_FN tfan_loss_token finish_token(const tfan_loss_results *results, int64_t row,
                                       const tfan_loss_options *options, target_place place,
                                       tfan_loss_stats stats) {
    tfan_loss_token token = {0, 0, 0, place.column};
    float loss = 0;
    if (place.column != TFAN_TARGET_IGNORED) {
        const float smoothing = options->label_smoothing, sum = place.is_valid ? stats.sum : NAN;
        const float outer = outer_scale(options), log_sum = logf(sum);
        const float lse = outer * stats.maximum + log_sum, penalty = options->z_loss * lse;
        token.maximum = stats.maximum;
        token.factor = (1 + 2 * penalty) / sum;
        token.spread = smoothing / (float)place.classes;
        float below_maximum = (1 - smoothing) * (stats.maximum - stats.at_target);
        if (smoothing > 0) below_maximum += token.spread * stats.gap;
        loss = log_sum + outer * below_maximum + penalty * lse;
    }
    results->losses[row] = loss;
    results->tokens[row] = token;
    if (results->argmax) results->argmax[row] = stats.argmax;
    return token;
}

SHARED_FN void merge_token(const tfan_loss_merge_params *p, int64_t row) {
    const int64_t *offsets = p->targets.offsets, *own = offsets + p->targets.part;
    tfan_loss_stats all = no_stats();
    for (int part = 0; part < p->targets.parts; part++) {
        tfan_loss_stats stats = p->stats[part * p->rows + row];
        stats.argmax += (uint32_t)offsets[part];
        all = merged_stats(all, stats, outer_scale(&p->options));
    }
    const target_place place = place_target(&p->targets, row, own[1] - own[0]);
    finish_token(&p->results, row, &p->options, place, all);
}

SHARED_FN void finish_reduction(const tfan_loss_reduce_params *p, float sum, float count) {
    const float divisor = p->divisor ? fmaxf(count, 1) : 1;
    *p->loss = sum / divisor;
    if (p->divisor) *p->divisor = divisor;
}

/* dlogits = factor * exp(outer_scale * (u - maximum)) - spread, less `peak` in the target's column,
 * and then times 1 - u^2 under a softcap. */
typedef struct {
    float maximum, factor, spread, peak;
    int column;
} gradient_terms;

SHARED_FN gradient_terms terms_of(const tfan_loss_options *options, tfan_loss_token token,
                                  float dloss) {
    const float weight = token.column == TFAN_TARGET_IGNORED ? 0 : dloss * options->logit_scale;
    const gradient_terms terms = {token.maximum, weight * token.factor, weight * token.spread,
                                  weight * (1 - options->label_smoothing), token.column};
    return terms;
}

SHARED_FN gradient_terms terms_of_row(const tfan_loss_bwd_params *p, int64_t row) {
    return terms_of(&p->options, p->tokens[row],
                    p->dlosses ? p->dlosses[row * p->dlosses_stride] : 1);
}

/* The params have been checked. */
void loss_fwd_cpu(const tfan_loss_fwd_params *p, const tfan_device *device);
void loss_merge_cpu(const tfan_loss_merge_params *p);
void loss_reduce_cpu(const tfan_loss_reduce_params *p);
void loss_bwd_cpu(const tfan_loss_bwd_params *p, const tfan_device *device);
