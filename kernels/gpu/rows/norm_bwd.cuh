/* RMSNorm and LayerNorm backward. With h the normalised row and g = dy * gain:
 *
 *     ds = rstd * (g - mean(g) - h * mean(g * h)) + dsum      (RMSNorm has no mean(g))
 *     dweight = sum over rows of dy * h                       dbias = sum over rows of dy
 *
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

template <bool CENTRE>
DEVICE_FN row_terms reduce_terms(row_team *team, const tfan_norm *norm, row_sums sums) {
    if (CENTRE) {
        float values[] = {sums.squares, sums.gc, sums.c, sums.g};
        team_sum(team, values);
        sums = {values[0], values[1], values[2], values[3]};
    } else {
        float values[] = {sums.squares, sums.gc};
        team_sum(team, values);
        sums = {values[0], values[1], 0, 0};
    }
    const row_stats stats = stats_of<CENTRE>(norm, sums.c, sums.squares);
    const float share = per_column(norm);
    return {stats, sums.g * share,
            (CENTRE ? sums.gc - stats.mean * sums.g : sums.gc) * share * stats.rstd, 0};
}

template <bool CENTRE> DEVICE_FN float input_gradient(float g, float h, row_terms terms) {
    return terms.stats.rstd * ((CENTRE ? g - terms.mean_g : g) - h * terms.mean_gh);
}

template <bool CENTRE, int ITEMS, int N>
DEVICE_FN row_terms resident_terms(row_team *team, const tfan_norm *norm,
                                   const float (&c)[ITEMS][N], const float (&dy)[ITEMS][N],
                                   const float (&gain)[ITEMS][N]) {
    row_sums sums = {};
    UNROLL for (int i = 0; i < ITEMS * N; i++)
        add_to_sums(&sums, c[i / N][i % N], dy[i / N][i % N] * gain[i / N][i % N]);
    return reduce_terms<CENTRE>(team, norm, sums);
}

/* The share_start of a vector whose dtype is known only at run time. */
DEVICE_FN void *vector_start(tfan_vector vector, row_share share) {
    return element_at(vector.data, vector.dtype, share.column);
}

template <tfan_dtype W, int ITEMS, int N>
DEVICE_FN void load_weight_as(float (&weight)[ITEMS][N], const void *start, row_share share) {
    UNROLL for (int item = 0; item < ITEMS; item++)
        unpack(weight[item], load_item<W, N>(start, share, item));
}

template <int ITEMS, int N>
DEVICE_FN void load_gain(float (&gain)[ITEMS][N], const tfan_norm *norm, const void *start,
                         row_share share) {
    if (norm->weight.dtype == TFAN_BF16) {
        load_weight_as<TFAN_BF16>(gain, start, share);
    } else if (norm->weight.dtype == TFAN_F16) {
        load_weight_as<TFAN_F16>(gain, start, share);
    } else {
        load_weight_as<TFAN_F32>(gain, start, share);
    }
    UNROLL for (int i = 0; i < ITEMS * N; i++)
        gain[i / N][i % N] = gain_of(norm, gain[i / N][i % N]);
}

/* Takes s in `c`, and leaves there s - shift. */
template <bool CENTRE, int ITEMS, int N>
DEVICE_FN row_terms centred_terms(row_team *team, const tfan_norm *norm, row_share share,
                                  float (&c)[ITEMS][N], const float (&dy)[ITEMS][N],
                                  const float (&gain)[ITEMS][N]) {
    row_terms terms = resident_terms<CENTRE>(team, norm, c, dy, gain);
    if (CENTRE && any_neighbour(team, terms.stats.off_centre)) {
        const float shift = terms.stats.off_centre ? terms.stats.mean : 0;
        UNROLL for (int i = 0; i < ITEMS * N; i++)
            c[i / N][i % N] -= has_packet(share, i / N) ? shift : 0;
        terms = resident_terms<CENTRE>(team, norm, c, dy, gain);
        terms.shift = shift;
    }
    return terms;
}

/* Reads `dsum` only if `p` has one. */
template <tfan_dtype T, bool CENTRE, tfan_dtype R, int ITEMS, int N>
DEVICE_FN void store_input_gradients(const tfan_norm_bwd_params *p, void *dx_start, row_share share,
                                     const float (&c)[ITEMS][N], const float (&dy)[ITEMS][N],
                                     const float (&gain)[ITEMS][N],
                                     const packet<R, N> (&dsum)[ITEMS], row_terms terms) {
    float ds[ITEMS][N];
    UNROLL for (int item = 0; item < ITEMS; item++) {
        UNROLL for (int i = 0; i < N; i++)
            ds[item][i] = input_gradient<CENTRE>(
                dy[item][i] * gain[item][i], normalised<CENTRE>(c[item][i], terms.stats), terms);
    }
    if (!CENTRE && p->dsum.data) {
        UNROLL for (int item = 0; item < ITEMS; item++) {
            float addend[N];
            unpack(addend, dsum[item]);
            UNROLL for (int i = 0; i < N; i++)
                ds[item][i] += addend[i];
        }
    }
    if (p->dx.data) store_share<T>(dx_start, share, ds);
    if (!CENTRE && p->dresidual.data)
        store_share<R>(share_start<R>(&p->dresidual, share), share, ds);
}

template <int ITEMS, int N>
DEVICE_FN void store_vector_share(tfan_vector vector, row_share share,
                                  const float (&values)[ITEMS][N]) {
    void *start = vector_start(vector, share);
    if (vector.dtype == TFAN_BF16) return store_share<TFAN_BF16>(start, share, values);
    if (vector.dtype == TFAN_F32) return store_share<TFAN_F32>(start, share, values);
    store_share<TFAN_F16>(start, share, values);
}
