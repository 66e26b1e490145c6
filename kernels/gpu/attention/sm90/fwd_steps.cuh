/* A consumer's step in the forward, in 16 bits and in FP8. See fwd_block.cuh. */
#pragma once

#include "dropout.cuh"
#include "fp8_softmax.cuh"
#include "fwd_consumer.cuh"
#include "mask.cuh"

template <tfan_dtype T, int PRODUCT, FWD_TEMPLATE>
DEVICE_FN void step_in_16_bits(const attn_fwd_args *a, FWD_SHARED *s, FWD_CONSUMER *c,
                               ring_position earlier_tile) {
    constexpr int KEY_TILE = FWD_SHARED::KEY_TILE;
    constexpr bool GENERAL = KIND == KIND_GENERAL;
    const attn_options *options = &a->options;
    const fwd_work *work = &s->work[c->q_at.slot];
    float scores[KEY_TILE / 2];
    start_products<T, PRODUCT>(s, c, scores);

    const int next_tile = GENERAL ? uniform(s->step[c->k_at.slot].next_key_tile) : c->key_tile - 1;
    const bool reads_mask = GENERAL && uniform(s->step[c->k_at.slot].reads_mask);
    uint32_t shown[KEY_TILE / 64];
    if (reads_mask) read_mask<false>(shown, options, block_of(work, c, c->key_tile));

    await_scores<PRODUCT>(s, c, scores, next_tile);

    const bool changed = GENERAL && options->changes_scores;
    if (changed)
        change_scores<T, false>(scores, options, a->scale_log2, block_of(work, c, c->key_tile),
                                block_of(work, c, next_tile),
                                bias_staging(s, c->warp_row / FRAGMENT_ROWS), NULL);
    if (reads_mask) hide_masked(scores, shown);
    hide_outside_band(scores, a, work, c);

    const running_softmax earlier = c->softmax;
    if (PRODUCT != SAME_TILE) c->softmax = softmax_begin();
    float decay[2];
    const bool decays =
        softmax_step<PRODUCT != SAME_TILE>(&c->softmax, scores, changed ? 1 : a->scale_log2, decay);
    pin(scores);

    /* ptxas moves this wait up among the exponentials, to interleave them with the packing. That is
     * about 6% faster than holding it here. */
    if (PRODUCT != NO_PRODUCT) await_output(s, c);
    pack<T>(c->weights, scores);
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
                           ring_position earlier_tile) {
    uint8_t *bank_memory = out_staging(s, c->warp_row / FRAGMENT_ROWS);
    float scores[FP8_SCORES];
    start_products<T, PRODUCT>(s, c, scores);

    fp8_scales keys = s->k_scales[c->k_at.lap][c->k_at.slot];
    const float query_factor =
        a->scale_log2 * s->q_scales[c->q_at.slot][c->query_block / 2].scale[c->query_block % 2];
#pragma unroll
    for (int block = 0; block < 2; block++)
        keys.scale[block] = fp8_score_factor(query_factor, keys.scale[block]);

    await_scores<PRODUCT>(s, c, scores, c->key_tile - 1);
    hide_outside_band(scores, a, &s->work[c->q_at.slot], c);
    const running_softmax earlier = c->softmax;
    if (PRODUCT != SAME_TILE) c->softmax = softmax_begin();
    float decay[2];
    const bool decays = fp8_softmax_step<PRODUCT != SAME_TILE, FWD_SHARED::TURNS_AT_EXP>(
        &c->softmax, scores, keys, decay, turn_of<CONSUMERS>(c->warpgroup));
    pin(scores);

    if (PRODUCT != NO_PRODUCT) await_output(s, c);
    pack_fp8_weights(c->weights, scores);
    c->key_tile--;
    if (PRODUCT == SAME_TILE) {
        c->bank.has_all = false;
        if (decays) {
            scale_rows(c->out, decay[0], decay[1]);
            c->bank.decay[0] *= decay[0];
            c->bank.decay[1] *= decay[1];
        }
        if ((unsigned)(c->key_tile + 2) % KEY_TILES_PER_DEPOSIT == 0)
            deposit(&c->bank, bank_memory, c->out);
    } else {
        if (PRODUCT == EARLIER_TILE) end_tile<T>(a, s, c, earlier_tile, earlier);
        open_bank(&c->bank, bank_memory);
    }
}

template <tfan_dtype T, int PRODUCT, FWD_TEMPLATE>
DEVICE_FN void step(const attn_fwd_args *a, FWD_SHARED *s, FWD_CONSUMER *c,
                    ring_position earlier_tile = {}) {
    if constexpr (KIND == KIND_FP8)
        step_in_fp8<T, PRODUCT>(a, s, c, earlier_tile);
    else
        step_in_16_bits<T, PRODUCT>(a, s, c, earlier_tile);
}
