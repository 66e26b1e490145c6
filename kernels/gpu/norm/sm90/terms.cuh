/* Measures whole rows, and passes their terms from block to block.
 *
 * Terms travel with their bits inverted, so that a word of zeros can mean one that has yet to come.
 * Each word is thus its own flag, and needs no fence. */
#pragma once

#include "gpu/norm/bwd.cuh"
#include "produce.h"

/* With g = 0 in the forward. A pair is x and the residual, or s and dy. */
template <tfan_dtype T, bool BACKWARD, bool PAIR>
DEVICE_FN row_sums sum_share(const norm_produce_args &a, row_share share, float shift) {
    constexpr int N = PACKET<T>, ITEMS = PAIR ? 4 : 8;
    const int batch = ITEMS * (int)share.step;
    row_sums sums = {};
    NO_UNROLL for (; share.left > 0; share.column += batch, share.left -= batch) {
        packet<T, N> first[ITEMS], second[ITEMS] = {};
        float gain[ITEMS][N] = {};
        load_share(first, share_start<T>(&a.operands[0], share), share);
        if (PAIR) load_share(second, share_start<T>(&a.operands[1], share), share);
        if (BACKWARD) load_gain_share(gain, &a.norm, vector_start(a.norm.weight, share), share);
        UNROLL for (int item = 0; item < ITEMS; item++) {
            const float packet_shift = has_packet(share, item) ? shift : 0;
            float s[N], dy[N];
            unpack(s, PAIR && !BACKWARD ? with_residual(first[item], second[item]) : first[item]);
            unpack(dy, second[item]);
            UNROLL for (int i = 0; i < N; i++)
                add_to_sums(&sums, s[i] - packet_shift, dy[i] * gain[item][i]);
        }
    }
    return sums;
}

/* Of c = s - shift. */
template <tfan_dtype T, bool CENTRE, bool BACKWARD>
DEVICE_FN row_terms measure_share(const norm_produce_args &a, row_team *team, row_share share,
                                  float shift) {
    if (BACKWARD)
        return reduce_terms<CENTRE>(team, constants_of(&a.norm),
                                    sum_share<T, true, true>(a, share, shift));
    const row_sums sums = a.operands[1].data ? sum_share<T, false, true>(a, share, shift)
                                             : sum_share<T, false, false>(a, share, shift);
    return {reduce_stats<CENTRE>(team, &a.norm, sums.c, sums.squares), 0, 0, 0};
}

/* The NaN that would give 0 becomes another. */
DEVICE_FN uint32_t sent(float term) { return max(~f32_bits(term), 1u); }

DEVICE_FN float received(uint32_t word) { return f32_from_bits(~word); }

/* A team for each row from `first_row` on. The whole block calls it. */
template <tfan_dtype T, bool CENTRE, bool BACKWARD>
DEVICE_FN void publish_terms(const norm_produce_args &a, uint32_t first_row) {
    const row_plan plan = {.team_log2 = a.team_log2};
    row_team team = join_team(&plan, 0);
    const uint32_t row = first_row + team.block_team;
    const tfan_row_shape unfolded = {a.norm.shape.rows, a.norm.shape.cols, {0, 0}};
    const row_share share = share_of_row<PACKET<T>>(&team, &unfolded, row);

    row_terms terms = {};
    float shift = 0;
    NO_UNROLL for (bool is_last = !CENTRE;; is_last = true) {
        terms = measure_share<T, CENTRE, BACKWARD>(a, &team, share, shift);
        if (is_last || !any_neighbour(&team, terms.stats.off_centre)) break;
        shift = terms.stats.off_centre ? terms.stats.mean : 0;
    }
    if (team.rank != 0 || row >= (uint32_t)unfolded.rows) return;

    const int words = term_words(CENTRE, BACKWARD);
    uint4 *to = (uint4 *)(a.terms + (int64_t)row * words);
    st_relaxed(to,
               {sent(terms.stats.rstd), sent(terms.mean_gh), sent(terms.stats.mean), sent(shift)});
    if (words > 4) st_relaxed(to + 1, {sent(terms.mean_g), 1, 1, 1});
}

/* For shared memory, where RMSNorm reads only the first one or two. */
struct alignas(16) received_terms {
    float rstd, mean_gh, mean, shift, mean_g;
};

template <bool CENTRE, bool BACKWARD>
DEVICE_FN received_terms receive_terms(const norm_produce_args &a, int64_t row) {
    const int words = term_words(CENTRE, BACKWARD);
    const uint4 *from = (const uint4 *)(a.terms + row * words);
    const uint4 first = wait_for_words(from);
    return {received(first.x), received(first.y), received(first.z), received(first.w),
            words > 4 ? received(wait_for_words(from + 1).x) : 0};
}

template <bool CENTRE> DEVICE_FN row_terms terms_of(const received_terms &terms) {
    return {{terms.mean, terms.rstd, false}, terms.mean_g, terms.mean_gh, CENTRE ? terms.shift : 0};
}
