/* Attention forward on any GPU with tensor cores.
 *
 * A block takes one tile of queries, and each warp whole rows of it. There is room for one tile of
 * K and one of V, and each loads while the other is in use:
 *
 *     load V(j);  S = Q K(j)^T;  load K(j-1);  P = softmax of S;  O += P V(j)
 *
 * At head dim 512 a row of O is too wide for one warp's registers. Several warps then compute the
 * same P, each for its own columns of V. */
#include "gpu/attention/marks.cuh"
#include "gpu/attention/remainder.cuh"
#include "gpu/attention/softmax.cuh"
#include "scores.cuh"
#include "tiles.cuh"
#include "work.cuh"

#define FWD_TEMPLATE int DIM, int QUERY_TILE, int KEY_TILE

template <FWD_TEMPLATE> struct fwd_tiles {
    shared_tile<QUERY_TILE, DIM> q; /* and at the end the output */
    shared_tile<KEY_TILE, DIM> k, v;
};

/* A patch of whole rows, which is the same in every DOWN-th warp. */
template <int ROWS, int COLUMNS, int DOWN> struct whole_rows : patch<ROWS, COLUMNS, DOWN, DOWN> {};

template <int ROWS, int COLUMNS, int DOWN>
DEVICE_FN int first_column(const whole_rows<ROWS, COLUMNS, DOWN> &) {
    return 0;
}

/* Turns the scores into weights, and adds their product with V to the output. */
template <tfan_dtype T, bool GENERAL, typename Out, typename Scores, typename Values>
DEVICE_FN void add_weighted_values(Out &out, running_softmax (&softmax)[Out::STRIPS],
                                   Scores &scores, const Values *v, const portable_problem *p,
                                   attn_band band, score_block block, bool reads_mask) {
    constexpr int COUNT = Scores::COUNT;
    uint32_t weights[Out::STRIPS][COUNT / 2], unused_derivatives[Out::STRIPS][COUNT / 2];
    const float factor =
        adjust_scores<GENERAL>(scores, p, band, block, reads_mask, unused_derivatives);
#pragma unroll
    for (int strip = 0; strip < Out::STRIPS; strip++, block.query += 16) {
        float (&own)[COUNT] = scores.strips[strip];
        float decay[LANE_ROWS];
        if (softmax_step<false>(&softmax[strip], own, factor, decay))
            scale_rows(out.strips[strip], decay[0], decay[LOWER_ROW]);
        if (GENERAL && p->options.seeds) drop(own, draw_kept<COUNT>(&p->options, block));
        pack<T>(weights[strip], own);
    }
#pragma unroll
    for (int square = 0; square < Scores::SQUARES; square++) {
        uint32_t left[Out::STRIPS][SQUARE_PAIRS];
#pragma unroll
        for (int strip = 0; strip < Out::STRIPS; strip++)
#pragma unroll
            for (int i = 0; i < SQUARE_PAIRS; i++)
                left[strip][i] = weights[strip][square * SQUARE_PAIRS + i];
        add_step<T, true>(out, left, v, 16 * square);
    }
}

/* Divides the output by its rows' sums, and writes their lse and remainders. */
template <tfan_dtype T, typename Out>
DEVICE_FN void normalize(Out &out, const running_softmax (&softmax)[Out::STRIPS],
                         const portable_fwd_args *a, const block_work *work, int warp_query,
                         int warp_column) {
    const portable_problem *p = &a->problem;
    const attn_span queries = work->sequence.queries;
    const float sink = a->sink ? __fmul_rn(a->sink[work->head], LOG2_E) : -INFINITY;
    const int64_t first_stat =
        ((int64_t)work->batch * p->heads + work->head) * p->batch.queries.rows + queries.start;
#pragma unroll
    for (int strip = 0; strip < Out::STRIPS; strip++) {
        float factor[LANE_ROWS];
#pragma unroll
        for (int half = 0; half < LANE_ROWS; half++) {
            const int query = warp_query + 16 * strip + 8 * half + thread_row();
            float lse;
            factor[half] = softmax_end(&softmax[strip], half, sink, p->options.dropout.gain,
                                       query < queries.length, &lse);
            if (query < queries.room && warp_column + thread_column() == 0)
                a->lse[first_stat + query] = lse;
        }
        scale_rows(out.strips[strip], factor[0], factor[LOWER_ROW]);
        const int first = warp_query + 16 * strip;
        if (a->remainder)
            store_remainders<T>(a->remainder + (first_stat + first) * remainder_row_bytes(p->dim_v),
                                queries.room - first, p->dim_v, out.strips[strip], warp_column);
    }
}

template <tfan_dtype T, FWD_TEMPLATE, int WARPS, bool SHORT, bool GENERAL>
static __global__ void __launch_bounds__(WARPS *LANES) portable_fwd(
    KERNEL_ARGS(portable_fwd_args) a) {
    constexpr int THREADS = WARPS * LANES, DOWN = DIM == 512 ? QUERY_TILE / 16 : WARPS;
    auto *s = (fwd_tiles<DIM, QUERY_TILE, KEY_TILE> *)block_shared_memory();
    const portable_problem *p = &a.problem;
    const block_work work = work_of(p, blockIdx.x, p->heads, false, QUERY_TILE);
    const attn_band band = work.band;
    const attn_span queries = work.sequence.queries, keys = work.sequence.keys;
    if (work.tile >= tiles_in_room(queries.room, QUERY_TILE)) return;
    if (SHORT && !is_short(&work.sequence)) return;

    const int query = work.tile * QUERY_TILE, kv_head = work.head / a.group;
    const mark_word *marks =
        GENERAL ? mark_line(&p->marks, work.sequence.index, work.head, work.tile) : NULL;
    const tile_range range = key_tiles_in_band(band, query, QUERY_TILE, KEY_TILE);
    int tile = last_shown_tile(marks, range.first, range.last);

    patch<QUERY_TILE, DIM, WARPS, DOWN> out = {};
    running_softmax softmax[out.STRIPS];
    for (running_softmax &state : softmax) state = softmax_begin();
    const int warp_query = query + uniform(first_row(out));
    const tile_range warp_range = key_tiles_in_band(band, warp_query, out.ROWS, KEY_TILE);

    tile_copy<THREADS, decltype(s->k)> copy;
    if (tile >= 0) {
        tile_copy<THREADS, decltype(s->q)> q_copy;
        start_copy(&q_copy, &s->q, real_rows(&p->q, &work, queries, query, work.head, p->dim));
        start_copy(&copy, &s->k, real_rows(&p->k, &work, keys, tile * KEY_TILE, kv_head, p->dim));
        finish_copy(&q_copy, &s->q);
        finish_copy(&copy, &s->k);
        __syncthreads();
    }
#pragma unroll 1
    while (tile >= 0) {
        const int next = last_shown_tile(marks, range.first, tile - 1), key = tile * KEY_TILE;
        const bool warp_sees_keys = tile >= warp_range.first && tile <= warp_range.last;
        whole_rows<QUERY_TILE, KEY_TILE, DOWN> scores;
        start_copy(&copy, &s->v, real_rows(&p->v, &work, keys, key, kv_head, p->dim_v));
        if (warp_sees_keys) {
            scores = {};
            add_product<T, false, false>(scores, &s->q, &s->k);
        }
        finish_copy(&copy, &s->v);
        __syncthreads();

        if (next >= 0)
            start_copy(&copy, &s->k,
                       real_rows(&p->k, &work, keys, next * KEY_TILE, kv_head, p->dim));
        if (warp_sees_keys)
            add_weighted_values<T, GENERAL>(
                out, softmax, scores, &s->v, p, band,
                {work.sequence.index, work.head, warp_query, key, band.seq_q, band.seq_k},
                tile_is_holed(marks, tile));
        if (next >= 0) finish_copy(&copy, &s->k);
        __syncthreads();
        tile = next;
    }

    normalize<T>(out, softmax, &a, &work, warp_query, DOWN == WARPS ? 0 : first_column(out));
    stage<T>(&s->q, out);
    __syncthreads();
    store_tile<THREADS>(all_rows(&a.out, &work, queries, query, work.head, p->dim_v), &s->q);
}

#define VARIANT(T, DIM, QUERY_TILE, KEY_TILE, WARPS, KIND)                                         \
    {T,                                                                                            \
     DIM,                                                                                          \
     KIND,                                                                                         \
     QUERY_TILE,                                                                                   \
     KEY_TILE,                                                                                     \
     (WARPS) * LANES,                                                                              \
     sizeof(fwd_tiles<DIM, QUERY_TILE, KEY_TILE>),                                                 \
     (const void *)portable_fwd<T, DIM, QUERY_TILE, KEY_TILE, WARPS, (KIND) == KIND_SHORT,         \
                                (KIND) != KIND_PLAIN>}

// clang-format off
#ifdef __HIPCC__
#define VARIANTS(T, KIND) \
    VARIANT(T, 64, 128, 64, 4, KIND), \
    VARIANT(T, 128, 128, 32, 4, KIND), \
    VARIANT(T, 256, 64, 16, 4, KIND)
#define ALL_VARIANTS(T) \
    VARIANTS(T, KIND_PLAIN), \
    VARIANTS(T, KIND_GENERAL), \
    VARIANT(T, 512, 16, 16, 4, KIND_GENERAL)
#else
#define ALL_VARIANTS(T) \
    VARIANT(T, 64, 128, 128, 4, KIND_PLAIN), \
    VARIANT(T, 128, 128, 64, 4, KIND_PLAIN), \
    VARIANT(T, 256, 64, 64, 4, KIND_PLAIN), \
    VARIANT(T, 64, 64, 64, 4, KIND_GENERAL), \
    VARIANT(T, 128, 64, 64, 4, KIND_GENERAL), \
    VARIANT(T, 256, 64, 32, 4, KIND_GENERAL), \
    VARIANT(T, 512, 64, 32, 8, KIND_GENERAL), \
    VARIANT(T, 512, 32, 32, 4, KIND_GENERAL)
#endif
#define SHORT_VARIANTS(T) \
    VARIANT(T, 64, 16, 16, 1, KIND_SHORT), \
    VARIANT(T, 128, 16, 16, 1, KIND_SHORT), \
    VARIANT(T, 256, 16, 16, 1, KIND_SHORT), \
    VARIANT(T, 512, 16, 16, 4, KIND_SHORT)
// clang-format on

const attn_variant attn_fwd_portable_variants[] = {ALL_VARIANTS(TFAN_BF16),
                                                   ALL_VARIANTS(TFAN_F16),
                                                   SHORT_VARIANTS(TFAN_BF16),
                                                   SHORT_VARIANTS(TFAN_F16),
                                                   {}};
