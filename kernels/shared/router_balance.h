/* tfan_balance_loss in two steps, on every device. Each thread takes every `step`-th expert, and
 * between the steps the threads add up their totals. */
#pragma once

#include <math.h>

#include "router.h"

/* The totals are each loss before its factors, and then these. */
enum { OWN_PICKS = TFAN_ROUTER_LOSSES, SHARED_PICKS, GLOBAL_PICKS, BALANCE_TOTALS };

SHARED_FN float sum_of(const tfan_balance_params *p, const float *sums, int64_t sequence, int at) {
    return sums[sequence * TFAN_SUMS_WIDTH((int)p->experts) + at];
}

SHARED_FN float batch_sum(const tfan_balance_params *p, const float *sums, int at) {
    float sum = 0;
    for (int64_t sequence = 0; sequence < p->sequences; sequence++)
        sum += sum_of(p, sums, sequence, at);
    return sum;
}

SHARED_FN bool has_global_balance(const tfan_balance_params *p) {
    return p->coefficients[TFAN_GLOBAL_BALANCE] != 0;
}

SHARED_FN float mean_global_picks(const tfan_balance_params *p, int expert) {
    if (!has_global_balance(p)) return 0;
    return (p->earlier_picks[expert] + p->global_picks[expert]) / (*p->earlier_calls + 1);
}

SHARED_FN void add_balance_totals(const tfan_balance_params *p, int first, int step,
                                  float *totals) {
    const int experts = (int)p->experts, picks = TFAN_PICKS_AT(experts);
    for (int expert = first; expert < experts; expert += step) {
        float probability = 0, shared_picks = 0;
        for (int64_t sequence = 0; sequence < p->sequences; sequence++) {
            const float own = sum_of(p, p->sums, sequence, expert);
            const float shared = sum_of(p, p->shared_sums, sequence, picks + expert);
            probability += own;
            shared_picks += shared;
            totals[TFAN_SEQUENCE_BALANCE] += own * shared;
            totals[OWN_PICKS] += sum_of(p, p->sums, sequence, picks + expert);
        }
        totals[TFAN_BATCH_BALANCE] += probability * shared_picks;
        totals[TFAN_GLOBAL_BALANCE] += probability * mean_global_picks(p, expert);
        totals[SHARED_PICKS] += shared_picks;
        if (has_global_balance(p)) totals[GLOBAL_PICKS] += p->global_picks[expert];
    }
    for (int64_t sequence = first; sequence < p->sequences; sequence += step)
        totals[TFAN_Z_LOSS] += sum_of(p, p->sums, sequence, TFAN_SQUARES_AT(experts));
}

SHARED_FN float balance_factor(const tfan_balance_params *p, float tokens) {
    const float counted = fmaxf(tokens, 1);
    return (float)p->experts / ((float)p->top_k * counted * counted * (float)p->repeats);
}

SHARED_FN void finish_balance(const tfan_balance_params *p, int first, int step,
                              const float *totals) {
    const int experts = (int)p->experts, picks = TFAN_PICKS_AT(experts);
    const float top_k = (float)p->top_k, sequences = (float)p->sequences;
    const float own_tokens = totals[OWN_PICKS] / top_k, tokens = totals[SHARED_PICKS] / top_k;
    /* From a total to its metric. Megatron rounds a padded sequence's mean length down. */
    const float to_metric[TFAN_ROUTER_LOSSES] = {
        balance_factor(p, tokens), balance_factor(p, floorf(tokens / sequences)) / sequences,
        balance_factor(p, totals[GLOBAL_PICKS] / top_k),
        1 / (fmaxf(own_tokens, 1) * (float)p->repeats)};
    const float z_weight = (float)p->repeats * (p->per_token ? own_tokens : 1 / (float)p->ranks);
    float slopes[TFAN_ROUTER_LOSSES], loss = 0;
    for (int kind = 0; kind < TFAN_ROUTER_LOSSES; kind++) {
        const float weight = kind == TFAN_Z_LOSS ? z_weight : p->per_token ? tokens : 1;
        const float total = p->coefficients[kind] == 0 ? 0 : totals[kind];
        slopes[kind] = p->coefficients[kind] * weight * to_metric[kind];
        loss += slopes[kind] * total;
        if (first == 0) p->metrics[kind] = to_metric[kind] * total;
    }
    if (first == 0) *p->loss = loss;

    for (int expert = first; expert < experts; expert += step) {
        const float of_batch =
            slopes[TFAN_BATCH_BALANCE] * batch_sum(p, p->shared_sums, picks + expert) +
            slopes[TFAN_GLOBAL_BALANCE] * mean_global_picks(p, expert);
        for (int64_t sequence = 0; sequence < p->sequences; sequence++)
            p->slopes[sequence * TFAN_SLOPES_WIDTH(experts) + expert] =
                of_batch +
                slopes[TFAN_SEQUENCE_BALANCE] * sum_of(p, p->shared_sums, sequence, picks + expert);
    }
    for (int64_t sequence = first; sequence < p->sequences; sequence += step)
        p->slopes[sequence * TFAN_SLOPES_WIDTH(experts) + TFAN_SQUARES_AT(experts)] =
            slopes[TFAN_Z_LOSS];
}
