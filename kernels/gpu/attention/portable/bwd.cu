/* Attention backward on any GPU with tensor cores: the main kernel, between prepare and finish.
 *
 * A block holds one tile of K and V and streams past it the Q and dO tiles of every query head that
 * uses them. The warps divide each product into patches, and exchange P and dS in shared memory:
 *
 *     S = Q K^T      P = 2^(S * scale_log2 - lse)      dV += P^T dO
 *     dP = dO V^T    dS = P * (dP - row sum)           dK += dS^T Q      dQ += dS K
 *
 * dQ goes to fp32 scratch. The next Q and dO load during a whole step where there is room for two
 * BUFFERS, and otherwise during dQ. dK and dQ get their factor `scale` when they are written.
 *
 * A short variant has no scratch for dQ. It runs a second time, in which a block holds a tile of Q
 * and dO and streams the keys. Its statistics go by the pack's rows, as if it were one sequence. */
#include "gpu/attention/marks.cuh"
#include "gpu/ptx/compiler.cuh"
#include "gpu/ptx/math.cuh"
#include "gpu/ptx/memory.cuh"
#include "scores.cuh"
#include "tiles.cuh"
#include "work.cuh"

template <int DIM, int QUERY_TILE> struct query_buffer {
    shared_tile<QUERY_TILE, DIM> q, dout;
    float stats[2][QUERY_TILE]; /* the lse, and the row sums */
};

template <int DIM_, int QUERY_TILE_, int KEY_TILE_, int WARPS_, int BUFFERS_, variant_kind KIND>
struct bwd_tiles {
    static constexpr int DIM = DIM_, QUERY_TILE = QUERY_TILE_, KEY_TILE = KEY_TILE_, WARPS = WARPS_,
                         THREADS = WARPS * LANES, BUFFERS = BUFFERS_;
    static constexpr bool GENERAL = KIND != KIND_PLAIN, SHORT = KIND == KIND_SHORT;
    using Queries = query_buffer<DIM, QUERY_TILE>;
    /* Small tiles have fewer squares of scores than there are warps. */
    static constexpr int SCORE_WARPS =
        QUERY_TILE * KEY_TILE / 256 < WARPS ? QUERY_TILE * KEY_TILE / 256 : WARPS;
    /* In AMD's 64 KB, K and V take turns in one tile at head dim 512. */
    static constexpr int K = 0, V = LANES == 64 && DIM == 512 ? K : 1;
    shared_tile<KEY_TILE, DIM> keys[V + 1]; /* and at the end their gradients */
    Queries queries[BUFFERS];
    shared_tile<QUERY_TILE, KEY_TILE> p, ds;
    block_work work; /* here, since the sums leave no registers for it */
};

/* A tile of Q and dO; `tile` is negative after the last. */
typedef struct {
    int tile, head;
} query_step;

/* Of the step's first query, in the scratch of all heads. */
template <typename Tiles>
DEVICE_FN int64_t scratch_row(const portable_bwd_args *a, const block_work *work, query_step step) {
    constexpr int ROWS = BWD_QUERY_TILE(Tiles::DIM);
    const int first_tile = (work->batch * a->problem.heads + step.head) * a->query_tiles +
                           first_scratch_tile(&a->problem.batch.queries, ROWS, work->sequence.index,
                                              work->sequence.queries.start);
    return (int64_t)first_tile * ROWS + step.tile * Tiles::QUERY_TILE;
}

template <typename Tiles> struct query_copy {
    tile_copy<Tiles::THREADS, shared_tile<Tiles::QUERY_TILE, Tiles::DIM>> q, dout;
    chunk_in_flight stats; /* each of the first threads takes four */
};

/* A short variant's tile starts at any row of the statistics, so a thread reads just one. */
template <typename Tiles>
DEVICE_FN void gather_stats(typename Tiles::Queries *to, const portable_bwd_args *a,
                            attn_span queries, query_step step) {
    constexpr int ROWS = Tiles::QUERY_TILE, STAT_ROWS = BWD_QUERY_TILE(Tiles::DIM);
    const int kind = (int)threadIdx.x / ROWS, own = (int)threadIdx.x % ROWS;
    const int query = step.tile * ROWS + own, row = queries.start + query;
    const int64_t tile = (int64_t)step.head * a->query_tiles + row / STAT_ROWS;
    const float of_padding = kind == 0 ? INFINITY : 0;
    if (kind < 2)
        to->stats[kind][stat_place(own)] =
            query < queries.length
                ? a->stats[(2 * tile + kind) * STAT_ROWS + stat_place(row % STAT_ROWS)]
                : of_padding;
}

template <typename Tiles>
DEVICE_FN void start_queries(query_copy<Tiles> *copy, typename Tiles::Queries *to,
                             const portable_bwd_args *a, const block_work *work, query_step step) {
    constexpr int ROWS = Tiles::QUERY_TILE, STAT_ROWS = BWD_QUERY_TILE(Tiles::DIM);
    const portable_problem *p = &a->problem;
    const attn_span &queries = work->sequence.queries;
    start_copy(&copy->q, &to->q,
               real_rows(&p->q, work, queries, step.tile * ROWS, step.head, p->dim));
    start_copy(&copy->dout, &to->dout,
               real_rows(&a->dout, work, queries, step.tile * ROWS, step.head, p->dim_v));
    if (Tiles::SHORT) return gather_stats<Tiles>(to, a, queries, step);
    const unsigned stat = 4 * opaque_thread_index(), kind = stat / ROWS, place = stat % ROWS;
    const uint64_t row = scratch_row<Tiles>(a, work, step);
    const float *stats = a->stats + 2 * row - row % STAT_ROWS + (kind * STAT_ROWS + place);
    if (kind < 2)
        start_chunk(&copy->stats, (uint16_t *)&to->stats[kind][place], (const uint16_t *)stats,
                    true);
}

template <typename Tiles>
DEVICE_FN void finish_queries(const query_copy<Tiles> *copy, typename Tiles::Queries *to) {
    const unsigned stat = 4 * threadIdx.x, kind = stat / Tiles::QUERY_TILE;
    if (!Tiles::SHORT && kind < 2)
        land_chunk(&copy->stats, (uint16_t *)&to->stats[kind][stat % Tiles::QUERY_TILE]);
    finish_copy(&copy->q, &to->q);
    finish_copy(&copy->dout, &to->dout);
}

template <typename Tiles>
DEVICE_FN global_rows key_rows(const portable_bwd_args *a, const block_work *work, bool of_values) {
    const portable_problem *p = &a->problem;
    return real_rows(of_values ? &p->v : &p->k, work, work->sequence.keys,
                     work->tile * Tiles::KEY_TILE, work->head / a->division.splits,
                     of_values ? p->dim_v : p->dim);
}

/* Calls meanwhile() between the copies' start and their finish. */
template <typename Tiles, typename Meanwhile>
DEVICE_FN void load_keys(const portable_bwd_args *a, Tiles *s, const block_work *work,
                         Meanwhile meanwhile) {
    tile_copy<Tiles::THREADS, shared_tile<Tiles::KEY_TILE, Tiles::DIM>> copies[Tiles::V + 1];
#pragma unroll
    for (int i = 0; i <= Tiles::V; i++)
        start_copy(&copies[i], &s->keys[i], key_rows<Tiles>(a, work, i != Tiles::K));
    meanwhile();
#pragma unroll
    for (int i = 0; i <= Tiles::V; i++) finish_copy(&copies[i], &s->keys[i]);
}

/* Where K and V share a tile, puts one in the other's place. */
template <typename Tiles>
DEVICE_FN void take_turn(const portable_bwd_args *a, Tiles *s, const block_work *work,
                         bool of_values) {
    if constexpr (Tiles::K == Tiles::V) {
        tile_copy<Tiles::THREADS, shared_tile<Tiles::KEY_TILE, Tiles::DIM>> copy;
        __syncthreads();
        start_copy(&copy, s->keys, key_rows<Tiles>(a, work, of_values));
        finish_copy(&copy, s->keys);
        __syncthreads();
    }
}

/* The statistics of the lane's rows of a patch. */
template <typename Patch>
DEVICE_FN void read_stats(float (&to)[Patch::STRIPS][LANE_ROWS], const float *stats,
                          const Patch &of) {
    const float *first = stats + first_row(of) + stat_place(thread_row());
#pragma unroll
    for (int strip = 0; strip < Patch::STRIPS; strip++)
#pragma unroll
        for (int row = 0; row < LANE_ROWS; row++)
            to[strip][row] = first[16 * strip + stat_place(8 * row)];
}

/* Deterministic calls add one row of warps at a time, since they can share elements. */
template <typename Scores>
DEVICE_FN void add_patch_to_dbias(const portable_bwd_args *a, const Scores &ds, score_block block,
                                  bool has_scores) {
    const int turns = a->deterministic && !a->dbias.query_stride ? Scores::WARPS_DOWN : 1;
#pragma unroll 1
    for (int turn = 0; turn < turns; turn++) {
        if (has_scores && warp_index() % turns == turn) {
            score_block own = block;
#pragma unroll
            for (int strip = 0; strip < Scores::STRIPS; strip++, own.query += 16)
                add_to_dbias(&a->dbias, a->dbias_factor, ds.strips[strip], own);
        }
        if (turns == 1) break;
        __threadfence();
        __syncthreads();
    }
}

/* Leaves P, after dropout, and dS in their tiles. The statistics have put dropout's gain into P and
 * taken it out of the row sums. Queries past the sequence's end have an lse of +inf. */
template <tfan_dtype T, typename Tiles>
DEVICE_FN void compute_ds(const portable_bwd_args *a, Tiles *s, const typename Tiles::Queries *from,
                          const block_work *work, query_step step, bool reads_mask) {
    using Scores = patch<Tiles::QUERY_TILE, Tiles::KEY_TILE, Tiles::SCORE_WARPS>;
    constexpr int STRIPS = Scores::STRIPS, COUNT = Scores::COUNT;
    constexpr bool GENERAL = Tiles::GENERAL;
    const attn_options *options = &a->problem.options;
    const bool has_scores =
        Tiles::SCORE_WARPS == Tiles::WARPS || uniform(warp_index()) < Tiles::SCORE_WARPS;
    Scores p = {}, ds = {};
    const score_block block = {work->sequence.index,
                               step.head,
                               step.tile * Tiles::QUERY_TILE + first_row(p),
                               work->tile * Tiles::KEY_TILE + first_column(p),
                               work->band.seq_q,
                               work->band.seq_k};
    uint32_t cap_derivatives[STRIPS][COUNT / 2];
    float factor, lse[STRIPS][LANE_ROWS], row_sums[STRIPS][LANE_ROWS];
    if (has_scores) {
        add_product<T, false, false>(p, &from->q, &s->keys[Tiles::K]);
        factor =
            adjust_scores<GENERAL>(p, &a->problem, work->band, block, reads_mask, cap_derivatives);
        read_stats(lse, from->stats[0], p);
    }
    take_turn(a, s, work, true);
    if (has_scores) {
        /* The exponentials are spread over dP's steps, so that the tensor cores do not wait for
         * them.
         */
        add_product<T, false, false>(ds, &from->dout, &s->keys[Tiles::V], [&](int part, int parts) {
#pragma unroll
            for (int n = 0; n < STRIPS * COUNT; n += 2) {
                if (n * parts / (STRIPS * COUNT) != part) continue;
                const int strip = n / COUNT, i = n % COUNT;
                float *pair = &p.strips[strip][i];
                pair[0] = fast_exp2(fmaf(pair[0], factor, -lse[strip][register_half(i)]));
                pair[1] = fast_exp2(fmaf(pair[1], factor, -lse[strip][register_half(i)]));
            }
        });
        read_stats(row_sums, from->stats[1], p);

        const bool drops = GENERAL && options->seeds;
        score_block own = block;
#pragma unroll
        for (int strip = 0; strip < STRIPS; strip++, own.query += 16) {
            const uint64_t kept = drops ? draw_kept<COUNT>(options, own) : 0;
            if (drops) drop(ds.strips[strip], kept);
#pragma unroll
            for (int i = 0; i < COUNT; i++)
                ds.strips[strip][i] =
                    p.strips[strip][i] * (ds.strips[strip][i] - row_sums[strip][register_half(i)]);
            if (drops) drop(p.strips[strip], kept);
        }
        stage<T>(&s->p, p);
    }
    take_turn(a, s, work, false);

    if (GENERAL && a->dbias.data) add_patch_to_dbias(a, ds, block, has_scores);
    if (!has_scores) return;
    if (GENERAL && options->cap_out != 0) {
#pragma unroll
        for (int strip = 0; strip < STRIPS; strip++)
#pragma unroll
            for (int i = 0; i < COUNT / 2; i++)
                uncap_pair(&ds.strips[strip][2 * i], cap_derivatives[strip][i]);
    }
    stage<T>(&s->ds, ds);
}

/* Blocks that started earlier have the lower key tiles, so none waits for one that is not running.
 */
template <tfan_dtype T, typename Tiles>
DEVICE_FN void add_dq(const portable_bwd_args *a, Tiles *s, const block_work *work,
                      query_step step) {
    patch<Tiles::QUERY_TILE, Tiles::DIM, Tiles::WARPS> dq = {};
    add_product<T, false, true>(dq, &s->ds, &s->keys[Tiles::K]);
    const int64_t row = scratch_row<Tiles>(a, work, step);
    const int64_t tile = row / Tiles::QUERY_TILE;
    if (a->dq_semaphores) {
        const int turn = work->tile - band_key_begin(work->band, step.tile * Tiles::QUERY_TILE) /
                                          Tiles::KEY_TILE;
        while (threadIdx.x == 0 && atomicAdd(&a->dq_semaphores[tile], 0) < turn) continue;
        __threadfence();
        __syncthreads();
    }
    for_scratch_places(dq, a->dq_fragments + row * Tiles::DIM, Tiles::DIM,
                       [](const float *values, float *to) { red_add(to, values); });
    if (a->dq_semaphores) {
        __threadfence();
        __syncthreads();
        if (threadIdx.x == 0) atomicAdd(&a->dq_semaphores[tile], 1);
    }
}

/* `staging` must be free, and is in use until a barrier. */
template <tfan_dtype T, typename Tiles, typename Sums, typename Tile>
DEVICE_FN void store_key_gradient(const portable_bwd_args *a, const block_work *work,
                                  const attn_key_gradient *to, Sums &sums, Tile *staging) {
    const int kv_head = work->head / a->division.splits;
    const attn_span keys = work->sequence.keys;
    if (!to->tensor.data) return;
    if (to->fragments) {
        const int64_t tile =
            ((int64_t)work->batch * a->division.kv_heads + kv_head) * a->problem.tiles +
            work->tile +
            first_scratch_tile(&a->problem.batch.keys, Tile::ROWS, work->sequence.index,
                               keys.start);
        float *first = to->fragments + work->head % a->division.splits * to->split_floats +
                       tile * Tile::ROWS * Tiles::DIM;
        for_scratch_places(sums, first, Tiles::DIM, [](const float *values, float *place) {
            float_run run;
            for (int i = 0; i < ATOMIC_FLOATS; i++) run.at[i] = values[i];
            *(float_run *)place = run;
        });
        return;
    }
    stage<T>(staging, sums, to->factor);
    __syncthreads();
    store_tile<Tiles::THREADS>(
        all_rows(&to->tensor, work, keys, work->tile * Tile::ROWS, kv_head, to->dim), staging);
}

template <tfan_dtype T, typename Tiles>
DEVICE_FN void take_key_tile(const portable_bwd_args *a, Tiles *s, const block_work *work) {
    constexpr int QUERY_TILE = Tiles::QUERY_TILE, KEY_TILE = Tiles::KEY_TILE;
    const portable_problem *p = &a->problem;
    const int key = work->tile * KEY_TILE;
    const int first_head = work->head * a->division.heads_per_split;
    const mark_word *marks =
        Tiles::GENERAL ? mark_line(&p->marks, work->sequence.index, work->head, work->tile) : NULL;
    /* Semaphores count every tile in the band, so then none is skipped. */
    const mark_word *skips = a->dq_semaphores ? NULL : marks;
    const tile_range range = query_tiles_in_band(work->band, key, KEY_TILE, QUERY_TILE);
    query_step step = {a->division.heads_per_split ? last_shown_tile(skips, range.first, range.last)
                                                   : -1,
                       first_head};

    query_copy<Tiles> copy;
    if (step.tile >= 0)
        load_keys(a, s, work, [&] { start_queries(&copy, &s->queries[0], a, work, step); });

    /* A query tile goes through all its heads before the next. */
    const auto step_after = [&](query_step last) {
        return last.head + 1 < first_head + a->division.heads_per_split
                   ? query_step{last.tile, last.head + 1}
                   : query_step{last_shown_tile(skips, range.first, last.tile - 1), first_head};
    };
    const auto start_next = [&](int buffer) {
        const query_step next = step_after(step);
        if (next.tile >= 0) start_queries(&copy, &s->queries[buffer], a, work, next);
    };
    constexpr bool HAS_SPARE = Tiles::BUFFERS == 2;
    patch<KEY_TILE, Tiles::DIM, Tiles::WARPS> dk = {}, dv = {};
#pragma unroll 1
    for (int buffer = 0; step.tile >= 0; step = step_after(step), buffer ^= HAS_SPARE) {
        typename Tiles::Queries *queries = &s->queries[buffer];
        finish_queries(&copy, queries);
        __syncthreads();
        /* Warps w and w + 4 share a tensor core. In opposite orders, one has products for it while
         * the other starts copies or adds to dQ. */
        const bool is_second = Tiles::WARPS == 8 && uniform(warp_index()) >= 4;
        if (HAS_SPARE && !is_second) start_next(buffer ^ 1);
        compute_ds<T>(a, s, queries, work, step, tile_is_holed(marks, step.tile));
        if (HAS_SPARE && is_second) start_next(buffer ^ 1);
        __syncthreads();
        const bool dq_first = HAS_SPARE && !a->dq_semaphores && is_second;
        if (dq_first && a->dq_fragments) add_dq<T>(a, s, work, step);
        if (a->dv.tensor.data) add_product<T, true, true>(dv, &s->p, &queries->dout);
        if (a->dk.tensor.data) add_product<T, true, true>(dk, &s->ds, &queries->q);
        if (!HAS_SPARE) {
            __syncthreads();
            start_next(0);
        }
        if (!Tiles::SHORT && !dq_first && a->dq_fragments) add_dq<T>(a, s, work, step);
    }
    __syncthreads();
    store_key_gradient<T, Tiles>(a, work, &a->dk, dk, &s->keys[Tiles::K]);
    if (Tiles::K == Tiles::V) __syncthreads();
    store_key_gradient<T, Tiles>(a, work, &a->dv, dv, &s->keys[Tiles::V]);
}

template <tfan_dtype T, int DIM, int QUERY_TILE, int KEY_TILE, int WARPS, int BUFFERS, bool GENERAL>
static __global__ void __launch_bounds__(WARPS *LANES) portable_bwd(
    KERNEL_ARGS(portable_bwd_args) a) {
    constexpr variant_kind KIND = GENERAL ? KIND_GENERAL : KIND_PLAIN;
    auto *s = (bwd_tiles<DIM, QUERY_TILE, KEY_TILE, WARPS, BUFFERS, KIND> *)block_shared_memory();
    const head_division *division = &a.division;
    unsigned block = blockIdx.x;
    if (a.dq_semaphores) {
        int *number = (int *)&s->ds;
        if (threadIdx.x == 0) *number = atomicAdd(a.blocks_started, 1);
        __syncthreads();
        block = *number;
    }
    const int repeats = GENERAL ? division->serial_sequences * division->serial_heads : 1;
#pragma unroll 1
    for (int repeat = 0; repeat < repeats; repeat++) {
        block_work work = work_of(&a.problem, block,
                                  division->kv_heads * division->splits / division->serial_heads,
                                  true, KEY_TILE, repeat / division->serial_heads);
        work.head += repeat % division->serial_heads;
        if (work.tile >= tiles_in_room(work.sequence.keys.room, KEY_TILE)) return;
        if (repeat > 0) __syncthreads();
        if (threadIdx.x == 0) s->work = work;
        __syncthreads();
        take_key_tile<T>(&a, s, &s->work);
    }
}

/* Writes dQ for the work's tile of queries. */
template <tfan_dtype T, typename Tiles>
DEVICE_FN void take_query_tile(const portable_bwd_args *a, Tiles *s, block_work work) {
    const query_step step = {work.tile, work.head};
    const int query = step.tile * Tiles::QUERY_TILE;
    const tile_range range =
        key_tiles_in_band(work.band, query, Tiles::QUERY_TILE, Tiles::KEY_TILE);
    patch<Tiles::QUERY_TILE, Tiles::DIM, Tiles::WARPS> dq = {};
    work.head /= a->division.heads_per_split;
#pragma unroll 1
    for (work.tile = range.first; work.tile <= range.last; work.tile++) {
        load_keys(a, s, &work, [&] {
            if (work.tile > range.first) return;
            query_copy<Tiles> copy;
            start_queries(&copy, s->queries, a, &work, step);
            finish_queries(&copy, s->queries);
        });
        __syncthreads();
        compute_ds<T>(a, s, s->queries, &work, step, false);
        __syncthreads();
        add_product<T, false, true>(dq, &s->ds, &s->keys[Tiles::K]);
        __syncthreads();
    }
    stage<T>(&s->queries->q, dq, a->dk.factor);
    __syncthreads();
    store_tile<Tiles::THREADS>(
        all_rows(&a->dq, &work, work.sequence.queries, query, step.head, a->problem.dim),
        &s->queries->q);
}

template <int DIM, int WARPS> using short_tiles = bwd_tiles<DIM, 16, 16, WARPS, 1, KIND_SHORT>;

template <tfan_dtype T, int DIM, int WARPS>
static __global__ void __launch_bounds__(WARPS *LANES)
    portable_bwd_short( KERNEL_ARGS(portable_bwd_args) a) {
    auto *s = (short_tiles<DIM, WARPS> *)block_shared_memory();
    const bool of_keys = !a.dq.data;
    const block_work work = work_of(&a.problem, blockIdx.x, a.problem.block_heads, of_keys, 16);
    const int room = of_keys ? work.sequence.keys.room : work.sequence.queries.room;
    if (work.tile >= tiles_in_room(room, 16) || !is_short(&work.sequence)) return;
    if (of_keys)
        take_key_tile<T>(&a, s, &work);
    else
        take_query_tile<T>(&a, s, work);
}

#define SHORT_VARIANT(T, DIM, WARPS)                                                               \
    {T,                                                                                            \
     DIM,                                                                                          \
     KIND_SHORT,                                                                                   \
     16,                                                                                           \
     16,                                                                                           \
     (WARPS) * LANES,                                                                              \
     sizeof(short_tiles<DIM, WARPS>),                                                              \
     (const void *)portable_bwd_short<T, DIM, WARPS>}
#define SHORT_VARIANTS(T)                                                                          \
    SHORT_VARIANT(T, 64, 1), SHORT_VARIANT(T, 128, 1), SHORT_VARIANT(T, 256, 2),                   \
        SHORT_VARIANT(T, 512, 4)

#define VARIANT(T, DIM, QUERY_TILE, KEY_TILE, WARPS, BUFFERS, KIND)                                \
    {T,                                                                                            \
     DIM,                                                                                          \
     KIND,                                                                                         \
     QUERY_TILE,                                                                                   \
     KEY_TILE,                                                                                     \
     (WARPS) * LANES,                                                                              \
     sizeof(bwd_tiles<DIM, QUERY_TILE, KEY_TILE, WARPS, BUFFERS, KIND>),                           \
     (const void *)                                                                                \
         portable_bwd<T, DIM, QUERY_TILE, KEY_TILE, WARPS, BUFFERS, (KIND) == KIND_GENERAL>}

/* AMD's fit in 64 KB. Of NVIDIA's, each head dim has one that fits in 99 KB. */
// clang-format off
#ifdef __HIPCC__
#define VARIANTS(T, KIND) \
    VARIANT(T, 64, 64, 64, 4, 1, KIND), \
    VARIANT(T, 128, 32, 64, 4, 1, KIND), \
    VARIANT(T, 256, 16, 32, 2, 1, KIND)
#define ALL_VARIANTS(T) \
    VARIANTS(T, KIND_PLAIN), \
    VARIANTS(T, KIND_GENERAL), \
    VARIANT(T, 512, 16, 16, 4, 1, KIND_GENERAL)
#else
#define ALL_VARIANTS(T) \
    VARIANT(T, 64, 128, 128, 8, 2, KIND_PLAIN), \
    VARIANT(T, 64, 32, 128, 4, 2, KIND_PLAIN), \
    VARIANT(T, 128, 64, 128, 8, 2, KIND_PLAIN), \
    VARIANT(T, 128, 64, 64, 4, 1, KIND_PLAIN), \
    VARIANT(T, 128, 64, 128, 8, 1, KIND_PLAIN), \
    VARIANT(T, 256, 64, 64, 8, 2, KIND_PLAIN), \
    VARIANT(T, 256, 64, 64, 8, 1, KIND_PLAIN), \
    VARIANT(T, 64, 64, 64, 4, 1, KIND_GENERAL), \
    VARIANT(T, 128, 32, 64, 4, 1, KIND_GENERAL), \
    VARIANT(T, 256, 32, 32, 4, 1, KIND_GENERAL), \
    VARIANT(T, 512, 32, 32, 8, 2, KIND_GENERAL), \
    VARIANT(T, 512, 16, 16, 4, 1, KIND_GENERAL)
#endif
// clang-format on

const attn_variant attn_bwd_portable_variants[] = {ALL_VARIANTS(TFAN_BF16),
                                                   ALL_VARIANTS(TFAN_F16),
                                                   SHORT_VARIANTS(TFAN_BF16),
                                                   SHORT_VARIANTS(TFAN_F16),
                                                   {}};
