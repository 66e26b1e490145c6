/* Routes one token, and takes its gradient, on every device.
 *
 * The token's experts are dealt out to TOKEN_LANES lanes, which all make each call: a GPU's warp,
 * or a CPU's one thread. A lane's `items` are a constant on a GPU, where arrays become registers.
 * The includer first defines
 *
 *     TOKEN_LANES, MOST_ITEMS
 *     TOKEN_FN, RARE_FN                 declare a function that is inlined, and one that is not
 *     token_lane                        with `index`, `items` and `experts`
 *     EACH(i), ROLLED                   loops over the items of the lane `at`; keeps a loop a loop
 *     largest_of_lanes, sum_of_lanes    reductions of keys and of floats
 *     exp_of, reciprocal_of
 *     load_items, store_items           a lane's part of a row; items past its end load as -inf
 */
#pragma once

#include "formats.h"
#include "router.h"
#include "rows.h"

/* The analyser does not see that all loops over items have one length, which fits the arrays. */
// NOLINTBEGIN(clang-analyzer-core.*,clang-analyzer-security.ArrayBound)

TOKEN_FN int expert_of(token_lane at, int item) { return at.index + item * TOKEN_LANES; }
TOKEN_FN bool has_expert(token_lane at, int item) { return expert_of(at, item) < at.experts; }

/* ---- Choosing ----
 *
 * Keys order floats as integers. Those below that of -inf stand for no number: a chosen expert's
 * key becomes its place among the chosen, and one that cannot be chosen has NO_PLACE. */

enum { NO_PLACE = TFAN_ROUTE_MAX_EXPERTS };

TOKEN_FN uint32_t key_of(float value) {
    const uint32_t bits = f32_bits(value + 0.0f); /* -0 ties with 0 */
    return isnan(value) ? UINT32_MAX : bits ^ (-(bits >> 31) | F32_SIGN);
}

TOKEN_FN float value_of(uint32_t key) {
    return f32_from_bits(key & F32_SIGN ? key ^ F32_SIGN : ~key);
}

TOKEN_FN uint32_t largest_key(token_lane at, const uint32_t *keys) {
    uint32_t largest = 0;
    EACH(i) largest = keys[i] > largest ? keys[i] : largest;
    return largest_of_lanes(largest);
}

/* The lowest expert that has the key, which is the largest of their complements. */
TOKEN_FN int first_with(token_lane at, const uint32_t *keys, uint32_t key) {
    uint32_t complement = 0;
    EACH(i) {
        const int item = at.items - 1 - i;
        complement = keys[item] == key ? ~(uint32_t)expert_of(at, item) : complement;
    }
    return (int)~largest_of_lanes(complement);
}

/* Gives the best `count` their places, and returns the sum of their values. */
TOKEN_FN float choose(token_lane at, uint32_t *keys, int count) {
    float sum = 0;
    ROLLED for (int place = 0; place < count; place++) {
        const uint32_t best = largest_key(at, keys);
        const int expert = first_with(at, keys, best);
        EACH(i) keys[i] = expert_of(at, i) == expert ? (uint32_t)place : keys[i];
        sum += value_of(best);
    }
    return sum;
}

TOKEN_FN bool is_in_run(token_lane at, int item, int first, int size) {
    return (uint32_t)(expert_of(at, item) - first) < (uint32_t)size;
}

TOKEN_FN void keep_best_groups(token_lane at, uint32_t *keys, const tfan_expert_groups *groups) {
    const int size = at.experts / (int)groups->count;
    uint32_t ranks[MOST_ITEMS], members[MOST_ITEMS]; /* each expert has its group's rank */
    EACH(i) ranks[i] = NO_PLACE;
    ROLLED for (int first = 0; first < at.experts; first += size) {
        EACH(i) members[i] = is_in_run(at, i, first, size) ? keys[i] : (uint32_t)NO_PLACE;
        const uint32_t rank = key_of(choose(at, members, (int)groups->top_k));
        EACH(i) ranks[i] = is_in_run(at, i, first, size) ? rank : ranks[i];
    }
    ROLLED for (int kept = 0; kept < (int)groups->kept; kept++) {
        const int first = first_with(at, ranks, largest_key(at, ranks));
        EACH(i) ranks[i] = is_in_run(at, i, first, size) ? 0 : ranks[i];
    }
    EACH(i) keys[i] = ranks[i] == 0 ? keys[i] : (uint32_t)NO_PLACE;
}

/* ---- Scores. A softmax's are exp(logit - shift), before their division. ---- */

typedef struct {
    float shift, sum;
    float normalizer; /* 1 / sum, or 1 for scores that are not to be divided */
} score_totals;

RARE_FN float sqrt_softplus(float x) { return sqrtf(x > 20 ? x : log1pf(expf(x))); }

RARE_FN float sqrt_softplus_slope(float score) {
    return score == 0 ? 0 : -expm1f(-score * score) / (2 * score);
}

/* May work in place. */
TOKEN_FN score_totals make_scores(token_lane at, float *scores, const float *logits,
                                  tfan_score kind) {
    float shift = 0, sum = 0;
    if (kind == TFAN_SCORE_SOFTMAX) {
        float largest = -INFINITY;
        EACH(i) largest = fmaxf(largest, logits[i]);
        largest = value_of(largest_of_lanes(key_of(largest)));
        shift = largest == -INFINITY ? 0 : largest;
        EACH(i) scores[i] = exp_of(logits[i] - shift);
    } else if (kind == TFAN_SCORE_SIGMOID) {
        EACH(i) scores[i] = reciprocal_of(1 + exp_of(-logits[i]));
    } else {
        EACH(i) scores[i] = sqrt_softplus(logits[i]);
    }
    EACH(i) sum += scores[i];
    sum = sum_of_lanes(sum);
    const score_totals totals = {shift, sum, reciprocal_of(sum + 1e-20f)};
    return totals;
}

TOKEN_FN float log_sum_exp(score_totals softmax) { return softmax.shift + logf(softmax.sum); }

/* The scores that the weights depend on, and 0 for the others. Returns their normalizer. */
TOKEN_FN float score_chosen(token_lane at, float *scores, const float *logits,
                            const uint32_t *places, const tfan_route_options *options) {
    const bool is_softmax = options->score == TFAN_SCORE_SOFTMAX;
    const uint32_t last =
        is_softmax && !options->normalize ? UINT32_MAX : (uint32_t)options->top_k - 1;
    EACH(i) scores[i] = places[i] <= last ? logits[i] : -INFINITY;
    const score_totals totals = make_scores(at, scores, scores, options->score);
    return is_softmax || options->normalize ? totals.normalizer : 1;
}

/* ---- Forward ---- */

TOKEN_FN bool is_counted(const tfan_route_batch *batch, int64_t token) {
    return batch->sequences > 0 && !(batch->padding && batch->padding[token]);
}

TOKEN_FN void count_chosen(token_lane at, float *counts, const uint32_t *places, int top_k) {
    EACH(i) {
        if (places[i] < (uint32_t)top_k) counts[expert_of(at, i)] += 1;
    }
}

TOKEN_FN void add_probabilities(token_lane at, float *sums, const float *logits,
                                const float *scores, score_totals totals, tfan_score kind) {
    EACH(i) {
        if (has_expert(at, i)) sums[expert_of(at, i)] += scores[i] * totals.normalizer;
    }
    float unused[MOST_ITEMS];
    if (kind != TFAN_SCORE_SOFTMAX) totals = make_scores(at, unused, logits, TFAN_SCORE_SOFTMAX);
    const float lse = log_sum_exp(totals);
    if (at.index == 0) sums[TFAN_SQUARES_AT(at.experts)] += lse * lse;
}

TOKEN_FN void steer(token_lane at, uint32_t *keys, const float *logits, const float *scores,
                    score_totals totals, const tfan_route_fwd_params *p) {
    const float factor = p->options.score == TFAN_SCORE_SOFTMAX ? totals.normalizer : 1;
    /* A NaN spoils a whole softmax. Its logit has to be chosen, or the weights would hide it. */
    const bool by_logits = p->groups.by_logits || isnan(factor);
    float values[MOST_ITEMS];
    EACH(i) values[i] = 0;
    if (p->bias.data) load_items(at, values, p->bias.data, p->bias.dtype);
    EACH(i) values[i] += by_logits ? logits[i] : scores[i] * factor;
    EACH(i) keys[i] = has_expert(at, i) ? key_of(values[i]) : (uint32_t)NO_PLACE;
    if (p->groups.kept < p->groups.count) keep_best_groups(at, keys, &p->groups);
}

TOKEN_FN void store_route(token_lane at, const tfan_route_fwd_params *p, int64_t token,
                          const float *logits, const uint32_t *places) {
    const uint32_t top_k = (uint32_t)p->options.top_k;
    float weights[MOST_ITEMS];
    const float normalizer = score_chosen(at, weights, logits, places, &p->options);
    EACH(i) weights[i] = places[i] < top_k ? weights[i] * normalizer * p->options.scale : 0;
    int32_t *experts = p->experts + token * top_k;
    EACH(i) {
        if (places[i] < top_k) experts[places[i]] = expert_of(at, i);
    }
    if (p->weights) {
        float *sparse = p->weights + token * top_k;
        EACH(i) {
            if (places[i] < top_k) sparse[places[i]] = weights[i];
        }
        return;
    }
    const int64_t row = token * at.experts;
    store_items(at, element_at(p->probs, p->logits.dtype, row), p->logits.dtype, weights);
    EACH(i) {
        if (has_expert(at, i)) p->map[row + expert_of(at, i)] = places[i] < top_k;
    }
}

/* Adds to its sequence's `sums`, in which each lane has its own experts' to itself. */
TOKEN_FN void route_token(token_lane at, const tfan_route_fwd_params *p, int64_t token,
                          float *sums) {
    const int top_k = (int)p->options.top_k;
    const bool counts = is_counted(&p->batch, token);
    const bool is_steered = p->bias.data || p->groups.kept < p->groups.count;
    float logits[MOST_ITEMS];
    uint32_t keys[MOST_ITEMS];
    load_items(at, logits, row_start(&p->logits, unfold_row(&p->shape, token)), p->logits.dtype);
    /* Scores rise with their logits, whose order no rounding has blurred. */
    if (counts || !is_steered) {
        EACH(i) keys[i] = key_of(logits[i]); /* items past the end lose every tie */
        choose(at, keys, top_k);
        if (counts) count_chosen(at, sums + TFAN_PICKS_AT(at.experts), keys, top_k);
    }
    if (counts || is_steered) {
        float scores[MOST_ITEMS];
        const score_totals totals = make_scores(at, scores, logits, p->options.score);
        if (counts) add_probabilities(at, sums, logits, scores, totals, p->options.score);
        if (is_steered) {
            steer(at, keys, logits, scores, totals, p);
            choose(at, keys, top_k);
        }
        if (counts) count_chosen(at, sums + TFAN_LOADS_AT(at.experts), keys, top_k);
    }
    store_route(at, p, token, logits, keys);
}

/* ---- Backward ---- */

/* For results scores * normalizer, whose gradients are `incoming`. */
TOKEN_FN void add_gradient(token_lane at, float *dlogits, const float *scores, float normalizer,
                           bool is_divided, const float *incoming, tfan_score kind) {
    float mean = 0, slopes[MOST_ITEMS];
    EACH(i) mean += incoming[i] * (scores[i] * normalizer);
    mean = is_divided ? sum_of_lanes(mean) : 0;
    if (kind == TFAN_SCORE_SQRT_SOFTPLUS) {
        EACH(i) slopes[i] = sqrt_softplus_slope(scores[i]);
    } else {
        EACH(i) slopes[i] = kind == TFAN_SCORE_SIGMOID ? scores[i] * (1 - scores[i]) : scores[i];
    }
    EACH(i) dlogits[i] += slopes[i] * normalizer * (incoming[i] - mean);
}

TOKEN_FN void add_weights_gradient(token_lane at, float *dlogits, const float *logits,
                                   const tfan_route_bwd_params *p, int64_t token) {
    const tfan_route_options *options = &p->options;
    const uint32_t top_k = (uint32_t)options->top_k;
    uint32_t places[MOST_ITEMS];
    EACH(i) places[i] = NO_PLACE;
    const int32_t *experts = p->experts + token * top_k;
    for (uint32_t place = 0; place < top_k; place++) {
        const int expert = experts[place];
        EACH(i) places[i] = expert_of(at, i) == expert ? place : places[i];
    }
    float incoming[MOST_ITEMS], scores[MOST_ITEMS];
    if (p->dweights) {
        const float *dweights = p->dweights + token * top_k;
        EACH(i) incoming[i] = dweights[places[i] < top_k ? places[i] : 0];
    } else {
        const tfan_dtype dtype = p->logits.dtype;
        load_items(at, incoming, element_at(p->dprobs, dtype, token * at.experts), dtype);
    }
    EACH(i) incoming[i] = places[i] < top_k && has_expert(at, i) ? incoming[i] * options->scale : 0;
    const float normalizer = score_chosen(at, scores, logits, places, options);
    add_gradient(at, dlogits, scores, normalizer,
                 options->normalize || options->score == TFAN_SCORE_SOFTMAX, incoming,
                 options->score);
}

TOKEN_FN void add_losses_gradient(token_lane at, float *dlogits, const float *logits,
                                  const tfan_route_bwd_params *p, int64_t token) {
    const tfan_score kind = p->options.score;
    const uint32_t sequence = (uint32_t)token % (uint32_t)p->batch.sequences;
    const float *slopes = p->slopes + (int64_t)sequence * TFAN_SLOPES_WIDTH(at.experts);
    const float dloss = *p->dloss, dsquares = dloss * slopes[TFAN_SQUARES_AT(at.experts)];
    float incoming[MOST_ITEMS], scores[MOST_ITEMS];
    load_items(at, incoming, slopes, TFAN_F32);
    EACH(i) incoming[i] = has_expert(at, i) ? dloss * incoming[i] : 0;
    score_totals totals = make_scores(at, scores, logits, kind);
    add_gradient(at, dlogits, scores, totals.normalizer, true, incoming, kind);
    if (dsquares == 0) return;
    if (kind != TFAN_SCORE_SOFTMAX) totals = make_scores(at, scores, logits, TFAN_SCORE_SOFTMAX);
    const float factor = 2 * log_sum_exp(totals) * dsquares * totals.normalizer;
    EACH(i) dlogits[i] += factor * scores[i];
}

TOKEN_FN void differentiate_token(token_lane at, const tfan_route_bwd_params *p, int64_t token) {
    const tfan_dtype dtype = p->logits.dtype;
    float logits[MOST_ITEMS], dlogits[MOST_ITEMS];
    load_items(at, logits, row_start(&p->logits, unfold_row(&p->shape, token)), dtype);
    EACH(i) dlogits[i] = 0;
    if (p->dweights || p->dprobs) add_weights_gradient(at, dlogits, logits, p, token);
    if (is_counted(&p->batch, token)) add_losses_gradient(at, dlogits, logits, p, token);
    store_items(at, element_at(p->dlogits, dtype, token * at.experts), dtype, dlogits);
}

// NOLINTEND(clang-analyzer-core.*,clang-analyzer-security.ArrayBound)
