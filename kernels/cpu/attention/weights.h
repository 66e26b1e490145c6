/* From a tile of scores to softmax weights, and to the scores' gradients. Each path compiles this
 * for its own instruction set. */
#pragma once

#include <math.h>

#include "cpu/isa/vector/arithmetic.h"
#include "score_tile.h"

static inline floats after_dropout(floats values, const uint32_t *kept, int at) {
    return kept ? only_where((lane_bits)load(kept + at), values) : values;
}

/* It skips NaN, which shows in the weights instead. */
static inline floats largest_score(const float *scores, int keys) {
    floats tops[KEY_STEP];
    UNROLLED for (int j = 0; j < KEY_STEP; j++) tops[j] = broadcast(-INFINITY);
    for (int key = 0; key < keys; key += KEY_STEP) {
        UNROLLED for (int j = 0; j < KEY_STEP; j++) {
            tops[j] = larger(load(scores + (key + j) * PITCH), tops[j]);
        }
    }
    return larger(larger(tops[0], tops[1]), larger(tops[2], tops[3]));
}

/* Returns the sum of the weights before dropout. A logit is rounded before the shift comes off it,
 * so that the largest gives exactly 1, however large it is. */
SPECIALISED floats weigh_keys(const score_tile *tile, int query, floats shift, bool coarse,
                              const uint32_t *kept) {
    float *scores = tile->scores;
    const floats factor = broadcast(tile->factor);
    const int end = tile->keys * PITCH;
    floats sum = broadcast(0);
    for (int first = query; first < end; first += KEY_STEP * PITCH) {
        floats weights[KEY_STEP];
        UNROLLED for (int j = 0; j < KEY_STEP; j++) {
            const int at = first + j * PITCH;
            weights[j] = exponential(load(scores + at) * factor - shift, coarse);
            store(scores + at, after_dropout(weights[j], kept, at));
        }
        sum += (weights[0] + weights[1]) + (weights[2] + weights[3]);
    }
    return sum;
}

/* Turns scores into weights relative to each query's new top, and rescales what the queries have
 * summed so far in out[dim][query]. Dropout's gain is left to the caller. */
static void advance_softmax(const score_tile *tile, running_softmax *softmax, float *out, int dim) {
    for (int query = 0; query < tile->queries; query += LANES) {
        const floats old_top = load(softmax->top + query);
        const floats top =
            larger(largest_score(tile->scores + query, tile->keys) * tile->factor, old_top);
        const floats shift = only_where((lane_bits)(top != -INFINITY), top);
        const floats decay = exponential(old_top - shift, false);
        const floats sum = tile->kept     ? weigh_keys(tile, query, shift, false, tile->kept)
                           : tile->coarse ? weigh_keys(tile, query, shift, true, NULL)
                                          : weigh_keys(tile, query, shift, false, NULL);
        store(softmax->top + query, top);
        double *sums = softmax->sum + query;
        for (int i = 0; i < LANES; i++) sums[i] = sums[i] * decay[i] + sum[i];
        if (!any_differ(top, old_top)) continue;
        for (int at = query; at < dim * PITCH; at += PITCH) store(out + at, load(out + at) * decay);
    }
}

SPECIALISED void recompute_keys(score_tile tile, const float *lse, score_gradient gradient) {
    for (int query = 0; query < tile.queries; query += LANES) {
        const floats shift = load(lse + query);
        const floats row_sum = gradient.dscores ? load(gradient.row_sums + query) : broadcast(0);
        for (int at = query; at < tile.keys * PITCH; at += PITCH) {
            const floats logits = load(tile.scores + at) * tile.factor;
            /* Exactly 0 for a hidden key: a query that sees none has an lse of -inf, and its dlse
             * may be NaN. */
            const floats weights =
                only_where((lane_bits)(logits != -INFINITY),
                           exponential(smaller(broadcast(89), logits - shift), tile.coarse));
            store(tile.scores + at, after_dropout(weights, tile.kept, at));
            if (!gradient.dscores) continue;
            floats dweights = load(gradient.dscores + at);
            if (tile.kept) dweights = after_dropout(dweights * tile.gain, tile.kept, at);
            floats dscores = weights * (dweights - row_sum);
            if (gradient.cap_slopes) dscores *= load(gradient.cap_slopes + at);
            store(gradient.dscores + at, only_where((lane_bits)(weights != 0), dscores));
        }
    }
}

/* Turns scores into exp(logit - lse), or 0 where dropped, without dropout's gain. `gradient` is
 * optional. The usual cases get loops without branches. */
static void recompute_weights(const score_tile *tile, const float *lse,
                              const score_gradient *gradient) {
    const score_tile t = *tile;
    const score_gradient g = gradient ? *gradient : (score_gradient){0};
    const bool plain = !t.kept && g.dscores && !g.cap_slopes;
    /* NOLINTBEGIN(bugprone-branch-clone): each copy is compiled with what its condition says. */
    if (plain && t.coarse)
        recompute_keys(t, lse, g);
    else if (plain)
        recompute_keys(t, lse, g);
    else
        recompute_keys(t, lse, g);
    /* NOLINTEND(bugprone-branch-clone) */
}
