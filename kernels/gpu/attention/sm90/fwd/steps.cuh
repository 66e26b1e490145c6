/* A consumer's step in the forward, in 16 bits and in FP8. See block.cuh. */
#pragma once

#include "consumer.cuh"
#include "fp8_softmax.cuh"
#include "gpu/attention/sm90/dropout.cuh"
#include "gpu/attention/sm90/mask.cuh"

/* Turns scores into the weights from pair FIRST on, once the product of the earlier ones has ended.
 * The other weights become 0. Returns as softmax_step does. */
template <tfan_dtype T, int PRODUCT, int FIRST = 0, FWD_TEMPLATE, int COUNT>
DEVICE_FN bool weigh(FWD_SHARED *s, FWD_CONSUMER *c, float (&scores)[COUNT], float factor,
                     float (&decay)[2]) {
    const bool decays = softmax_step<PRODUCT != SAME_TILE>(&c->softmax, scores, factor, decay);
    fence_registers(scores);
    /* ptxas moves this wait up among the exponentials, to interleave them with the packing. That is
     * about 6% faster than holding it here. */
    if (PRODUCT != NO_PRODUCT) await_output(s, c);
    /* The zeros are weights' sign bits: ptxas would set a constant while the next products run, and
     * then serialise those. */
#pragma unroll
    for (int i = -FIRST; i < FWD_SHARED::KEY_TILE / 4 - FIRST; i++) {
        const float *pair = &scores[(2 * i + COUNT) % COUNT];
        c->weights[FIRST + i] = i >= 0 && 2 * i < COUNT ? pack_pair<T>(pair[0], pair[1])
                                                        : __float_as_uint(pair[0]) >> 31;
    }
    return decays;
}

/* The same for a later step of a tile, by trial weights. The first EARLY wait in registers of their
 * own for the product to end. Above head dim 128 the products hide the maximum anyway. */
template <tfan_dtype T, FWD_TEMPLATE, int COUNT>
DEVICE_FN bool weigh_by_trial(FWD_SHARED *s, FWD_CONSUMER *c, float (&scores)[COUNT], float factor,
                              float (&decay)[2]) {
    constexpr int EARLY = CONSUMERS == 3 ? 16 : 40;
    float early[EARLY], added[2];
    const auto weight = [&](int i) {
        return trial_weight(&c->softmax, i, scores[i], factor, added);
    };
#pragma unroll
    for (int i = 0; i < EARLY; i++) early[i] = weight(i);
    await_output(s, c);
#pragma unroll
    for (int i = 0; i < COUNT; i += 2) {
        const float low = i < EARLY ? early[i] : weight(i);
        c->weights[i / 2] = pack_pair<T>(low, i < EARLY ? early[i + 1] : weight(i + 1));
    }
    fence_registers(c->weights);
    if (keep_trial(&c->softmax, added)) return false;
    return weigh<T, NO_PRODUCT>(s, c, scores, factor, decay);
}

/* The same for a step that may meet an edge of the band. A tile's first step often sees only its
 * first part, and its last step only the second. */
template <tfan_dtype T, int PRODUCT, FWD_TEMPLATE, int COUNT>
DEVICE_FN bool weigh_at_edge(const attn_fwd_args *a, FWD_SHARED *s, FWD_CONSUMER *c,
                             float (&scores)[COUNT], float factor, float (&decay)[2]) {
    constexpr int SEEN = PRODUCT == SAME_TILE;
    const int middle = first_key_of(c, 1);
    if ((KIND == KIND_PLAIN && PRODUCT == SAME_TILE) || is_at_edge(c)) {
        hide_outside_band(scores, a, c, SEEN);
        if (KIND == KIND_PLAIN &&
            (SEEN ? c->begin >= middle : min(c->end + FRAGMENT_ROWS - 1, c->seq_k) <= middle))
            return weigh<T, PRODUCT, SEEN * COUNT / 4>(s, c, part_of(scores, SEEN), factor, decay);
        hide_outside_band(scores, a, c, 1 - SEEN);
    }
    return weigh<T, PRODUCT>(s, c, scores, factor, decay);
}

template <tfan_dtype T, int PRODUCT, bool AT_EDGE, FWD_TEMPLATE>
DEVICE_FN void step_in_16_bits(const attn_fwd_args *a, FWD_SHARED *s, FWD_CONSUMER *c,
                               pipeline_state earlier_tile) {
    constexpr int KEY_TILE = FWD_SHARED::KEY_TILE;
    constexpr bool GENERAL = KIND == KIND_GENERAL;
    const attn_options *options = &a->options;
    const fwd_work *work = &s->work[c->q_at.stage];
    float scores[KEY_TILE / 2];
    start_products<T, PRODUCT>(s, c, scores);

    const int next_tile = GENERAL ? uniform(s->step[c->k_at.stage].next_key_tile) : c->key_tile - 1;
    const bool reads_mask = GENERAL && uniform(s->step[c->k_at.stage].reads_mask);
    uint32_t shown[KEY_TILE / 64];
    if (reads_mask) read_mask<false>(shown, options, block_of(work, c, c->key_tile));

    await_scores<PRODUCT>(s, c, scores, next_tile);

    const bool changed = GENERAL && options->changes_scores;
    if (changed)
        change_scores<T, false>(scores, options, a->scale_log2, block_of(work, c, c->key_tile),
                                block_of(work, c, next_tile),
                                bias_staging(s, c->warp_row / FRAGMENT_ROWS), NULL);
    if (reads_mask) hide_masked(scores, shown);

    const running_softmax earlier = c->softmax;
    if (PRODUCT != SAME_TILE) c->softmax = softmax_begin();
    float decay[2];
    const float factor = changed ? 1 : a->scale_log2;
    bool decays;
    if constexpr (AT_EDGE)
        decays = weigh_at_edge<T, PRODUCT>(a, s, c, scores, factor, decay);
    else if constexpr (DIM <= 128)
        decays = weigh_by_trial<T>(s, c, scores, factor, decay);
    else
        decays = weigh<T, PRODUCT>(s, c, scores, factor, decay);
    if (GENERAL && options->seeds && uniform(block_is_real(block_of(work, c, c->key_tile))))
        drop_weights(c->weights, options, block_of(work, c, c->key_tile));
    c->key_tile = next_tile;
    if (PRODUCT == SAME_TILE) {
        if (decays) scale_rows(c->out, decay[0], decay[1]);
    } else {
        if (PRODUCT == EARLIER_TILE) end_tile<T>(a, s, c, earlier_tile, earlier);
        clear(c->out);
    }
}

template <tfan_dtype T, int PRODUCT, FWD_TEMPLATE>
DEVICE_FN void step_in_fp8(const attn_fwd_args *a, FWD_SHARED *s, FWD_CONSUMER *c,
                           pipeline_state earlier_tile) {
    uint8_t *promoted_memory = out_staging(s, c->warp_row / FRAGMENT_ROWS);
    float scores[FP8_SCORES];
    start_products<T, PRODUCT>(s, c, scores);

    fp8_scales keys = s->k_scales[c->k_at.phase][c->k_at.stage];
    const float query_factor =
        a->scale_log2 * s->q_scales[c->q_at.stage][c->query_block / 2].scale[c->query_block % 2];
#pragma unroll
    for (int block = 0; block < 2; block++)
        keys.scale[block] = fp8_score_factor(query_factor, keys.scale[block]);

    await_scores<PRODUCT>(s, c, scores, c->key_tile - 1);
    /* is_at_edge would hold two more registers. */
    if (min(c->end, c->seq_k) < first_key_of(c, 2) ||
        c->begin + FRAGMENT_ROWS - 1 > first_key_of(c, 0)) {
        hide_outside_band(scores, a, c, 0);
        hide_outside_band(scores, a, c, 1);
    }
    const running_softmax earlier = c->softmax;
    if (PRODUCT != SAME_TILE) c->softmax = softmax_begin();
    float decay[2];
    const bool decays = fp8_softmax_step<PRODUCT != SAME_TILE, FWD_SHARED::PINGPONG_AT_EXP>(
        &c->softmax, &c->room_to_fall, scores, keys, decay, pingpong_of<CONSUMERS>(c->warpgroup));
    fence_registers(scores);

    if (PRODUCT != NO_PRODUCT) await_output(s, c);
    pack_fp8_weights(c->weights, scores);
    c->key_tile--;
    if (PRODUCT == SAME_TILE) {
        bool fell = false;
        if (decays) {
            fell = any_lane(fmaxf(decay[0], decay[1]) > 1);
            scale_rows(c->out, decay[0], decay[1]);
            c->promoted.decay[0] *= decay[0];
            c->promoted.decay[1] *= decay[1];
        }
        /* After a fall, the accumulator would cut the next terms off. */
        const bool is_due = (unsigned)(c->key_tile + 2) % KEY_TILES_PER_PROMOTION == 0;
        if (is_due || fell) promote(&c->promoted, promoted_memory, c->out);
    } else {
        if (PRODUCT == EARLIER_TILE) end_tile<T>(a, s, c, earlier_tile, earlier);
        begin_promotion(&c->promoted, promoted_memory);
        clear(c->out);
        c->room_to_fall = pack_pair<TFAN_F16>(FP8_DEEPEST_FALL, FP8_DEEPEST_FALL);
    }
}

template <tfan_dtype T, int PRODUCT, bool AT_EDGE = true, FWD_TEMPLATE>
DEVICE_FN void step(const attn_fwd_args *a, FWD_SHARED *s, FWD_CONSUMER *c,
                    pipeline_state earlier_tile = {}) {
    if constexpr (KIND == KIND_FP8)
        step_in_fp8<T, PRODUCT>(a, s, c, earlier_tile);
    else
        step_in_16_bits<T, PRODUCT, AT_EDGE>(a, s, c, earlier_tile);
}
