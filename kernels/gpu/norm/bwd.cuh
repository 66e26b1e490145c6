/* What the kernels of the norms' backward share. shared/norm.h has the formulas, and their g and h.
 * T is the dtype of dy and dx, and R that of s. */
#pragma once

#include "norm.cuh"

/* Over a row of c (see norm.cuh). */
typedef struct {
    float squares, gc, c, g;
} row_sums;

typedef struct {
    row_stats stats;
    float mean_g, mean_gh;
    float shift; /* c = s - shift */
} row_terms;

DEVICE_FN void add_to_sums(row_sums *sums, float c, float g) {
    sums->squares += c * c;
    sums->gc += g * c;
    sums->c += c;
    sums->g += g;
}

/* Left alone, the compiler works these out after the reduction, where nothing hides the wait. */
DEVICE_FN norm_constants early_constants(const tfan_norm *norm) {
    const norm_constants constants = constants_of(norm);
    float values[] = {constants.per_column, constants.eps};
    compute_now(values);
    return {values[0], values[1]};
}

template <bool CENTRE>
DEVICE_FN row_terms reduce_terms(row_team *team, norm_constants constants, row_sums sums) {
    if (CENTRE) {
        float values[] = {sums.squares, sums.gc, sums.c, sums.g};
        team_sum(team, values);
        sums = {values[0], values[1], values[2], values[3]};
    } else {
        float values[] = {sums.squares, sums.gc};
        team_sum(team, values);
        sums = {values[0], values[1], 0, 0};
    }
    const row_stats stats = stats_of<CENTRE>(constants, sums.c, sums.squares);
    const float share = constants.per_column;
    return {stats, sums.g * share,
            (CENTRE ? sums.gc - stats.mean * sums.g : sums.gc) * share * stats.rstd, 0};
}

template <bool CENTRE> DEVICE_FN float input_gradient(float g, float h, row_terms terms) {
    return norm_gradient(g, h, terms.stats.rstd, CENTRE ? terms.mean_g : 0, terms.mean_gh);
}

/* The same without g, which then needs no register while the team reduces. */
template <bool CENTRE>
DEVICE_FN float input_gradient_from(float dy, float gain, float h, row_terms terms) {
    const float rest = CENTRE ? fmaf(h, -terms.mean_gh, -terms.mean_g) : h * -terms.mean_gh;
    return terms.stats.rstd * fmaf(dy, gain, rest);
}

template <bool CENTRE, int ITEMS, int N>
DEVICE_FN row_terms resident_terms(row_team *team, norm_constants constants,
                                   const float (&c)[ITEMS][N], const float (&dy)[ITEMS][N],
                                   const float (&gain)[ITEMS][N]) {
    row_sums sums = {};
    UNROLL for (int i = 0; i < ITEMS * N; i++)
        add_to_sums(&sums, c[i / N][i % N], dy[i / N][i % N] * gain[i / N][i % N]);
    return reduce_terms<CENTRE>(team, constants, sums);
}

template <tfan_dtype W, int ITEMS, int N>
DEVICE_FN void load_weight_as(float (&weight)[ITEMS][N], const void *start, row_share share) {
    UNROLL for (int item = 0; item < ITEMS; item++)
        unpack(weight[item], load_item<W, N>(start, share, item));
}

template <int ITEMS, int N>
DEVICE_FN void load_gain_share(float (&gain)[ITEMS][N], const tfan_norm *norm, const void *start,
                               row_share share) {
    float offset[] = {gain_offset(norm)};
    compute_now(offset); /* ahead of the branches, which wait for their loads */
    if (!norm->weight.data) share.left = 0;
    if (norm->weight.dtype == TFAN_BF16) {
        load_weight_as<TFAN_BF16>(gain, start, share);
    } else if (norm->weight.dtype == TFAN_F16) {
        load_weight_as<TFAN_F16>(gain, start, share);
    } else {
        load_weight_as<TFAN_F32>(gain, start, share);
    }
    UNROLL for (int i = 0; i < ITEMS * N; i++)
        gain[i / N][i % N] += offset[0];
}

/* Takes s in `c`, and leaves there s - shift. */
template <bool CENTRE, int ITEMS, int N>
DEVICE_FN row_terms centred_terms(row_team *team, norm_constants constants, row_share share,
                                  float (&c)[ITEMS][N], const float (&dy)[ITEMS][N],
                                  const float (&gain)[ITEMS][N]) {
    row_terms terms = resident_terms<CENTRE>(team, constants, c, dy, gain);
    if (CENTRE && any_neighbour(team, terms.stats.off_centre)) {
        const float shift = terms.stats.off_centre ? terms.stats.mean : 0;
        UNROLL for (int i = 0; i < ITEMS * N; i++)
            c[i / N][i % N] -= has_packet(share, i / N) ? shift : 0;
        terms = resident_terms<CENTRE>(team, constants, c, dy, gain);
        terms.shift = shift;
    }
    return terms;
}

/* A long share of a LayerNorm's row leaves registers for dsum only once c and dy are spent. */
template <bool CENTRE, int ELEMENTS> constexpr bool LOADS_DSUM_LATE = CENTRE && ELEMENTS > 8;

/* If `p` has a dsum, `fetch_dsum` puts it in its registers, unless it is there already. Keeping g
 * saves RMSNorm an instruction for each element. */
template <tfan_dtype T, bool CENTRE, bool KEEPS_G, tfan_dtype R, int ITEMS, int N, typename Fetch>
DEVICE_FN void store_input_gradients(const tfan_norm_bwd_params *p, void *dx_start, row_share share,
                                     const float (&c)[ITEMS][N], const float (&dy)[ITEMS][N],
                                     const float (&gain)[ITEMS][N], packet<R, N> (&dsum)[ITEMS],
                                     Fetch fetch_dsum, row_terms terms) {
    float ds[ITEMS][N];
    UNROLL for (int item = 0; item < ITEMS; item++) {
        UNROLL for (int i = 0; i < N; i++) {
            const float h = normalised<CENTRE>(c[item][i], terms.stats);
            ds[item][i] = KEEPS_G
                              ? input_gradient<CENTRE>(dy[item][i] * gain[item][i], h, terms)
                              : input_gradient_from<CENTRE>(dy[item][i], gain[item][i], h, terms);
        }
    }
    if (p->dsum.data) {
        fetch_dsum();
        UNROLL for (int item = 0; item < ITEMS; item++)
            add_packet(ds[item], dsum[item]);
    }
    if (p->dx.data) store_share<T>(dx_start, share, ds);
    if (p->dresidual.data) store_share<R>(share_start<R>(&p->dresidual, share), share, ds);
}
