/* Attention over a cache, on any GPU with tensor cores.
 *
 * A warp takes 16 rows. When decoding, a block is one warp, so an SM holds many that never wait for
 * each other. A step works on one tile of keys while the next loads, and looks up the pages of the
 * one after that. Rows that no query sees are never read, so they may hold anything. */
#include "gpu/attention/options.cuh"
#include "gpu/attention/portable/tiles.cuh"
#include "gpu/attention/softmax.cuh"
#include "gpu/common/reduce.cuh"
#include "kernels.h"

#define SHAPE_TEMPLATE int DIM, int WARPS, int KEY_TILE

enum { KEYS, VALUES };
static constexpr int64_t NO_ROW = INT64_MIN;

template <SHAPE_TEMPLATE> struct cache_tiles {
    shared_tile<16 * WARPS, DIM> q;
    shared_tile<KEY_TILE, DIM> stages[2][2];
    int64_t offsets[2][2][KEY_TILE]; /* of those tiles' rows in the caches */
    bool lacks_a_page;
};

struct cache_work {
    cached_sequence sequence;
    int b, kv_head;
    int split; /* in the batch */
    bool is_first_split, is_only_split;
    int first_row, rows; /* the second counts all of this key head's */
    int first_tile, end_tile;
};

/* The sequence that has the split, or `batch`. Each round of loads leaves one part in LANES. */
DEVICE_FN int sequence_of_split(const kvcache_args *a, int split) {
    uint32_t low = 0;
    for (uint32_t span = (uint32_t)a->p.batch + 1; span > 1;) {
        span = (span + LANES - 1) / LANES;
        const uint32_t own = min(low + lane_index() * span, (uint32_t)a->p.batch);
        low = warp_reduction<MAX>(a->first_splits[own] <= split ? own : low);
    }
    return (int)low;
}

DEVICE_FN cache_work work_of_split(const kvcache_args *a, int b, int split, int tile_rows,
                                   int key_tile) {
    const int kv_heads = (int)a->p.kv_heads, rows = (int)a->p.seq_q * a->group;
    const int index = split - a->first_splits[b],
              splits = a->first_splits[b + 1] - a->first_splits[b];
    const cached_sequence sequence = cached_sequence_of(&a->p, b);
    /* Under a causal mask, the longest go first. */
    const int first_row =
        (a->row_tiles - 1 - (int)blockIdx.x / kv_heads % a->row_tiles) * tile_rows;
    const int last_query = (min(first_row + tile_rows, rows) - 1) / a->group;
    const int64_t tiles = ceil_div(sequence.band.seq_k, key_tile);
    return {sequence,
            b,
            (int)blockIdx.x % kv_heads,
            split,
            index == 0,
            splits == 1,
            first_row,
            rows,
            max((int)(tiles * index / splits),
                band_key_begin(sequence.band, first_row / a->group) / key_tile),
            min((int)(tiles * (index + 1) / splits),
                (int)ceil_div(band_key_end(sequence.band, last_query), key_tile))};
}

/* One of a thread's rows. A row past the last stands in for that. */
struct own_row {
    int query, head;
};

DEVICE_FN own_row row_at(const kvcache_args *a, const cache_work *work, int row) {
    row = min(row, work->rows - 1);
    return {row / a->group, work->kv_head * a->group + row % a->group};
}

/* As start_copy, where `offset_of` finds each row, or gives NO_ROW. All are found first: no read of
 * shared memory may pass a copy. */
template <int THREADS, typename Tile, typename Offset>
DEVICE_FN void start_gather(tile_copy<THREADS, Tile> *copy, Tile *to, const void *data,
                            int64_t width, Offset offset_of) {
    using Copy = tile_copy<THREADS, Tile>;
    const int row = (int)threadIdx.x / Copy::ROW_CHUNKS,
              column = (int)threadIdx.x % Copy::ROW_CHUNKS * 8;
    int64_t offsets[Copy::CHUNKS];
    UNROLL for (int number = 0; number < Copy::CHUNKS; number++)
        offsets[number] = offset_of(row + number * Copy::ROWS_AT_ONCE);
    UNROLL for (int number = 0; number < Copy::CHUNKS; number++) {
        const bool exists = offsets[number] != NO_ROW && column < width;
        start_chunk(&copy->chunks[number], &to->at[row + number * Copy::ROWS_AT_ONCE][column],
                    (const uint16_t *)data + (exists ? offsets[number] + column : 0), exists);
    }
}

/* A thread looks up one key of a tile. The row is -1 if the tile has no such key. */
template <int KEY_TILE>
DEVICE_FN cache_place look_up(const kvcache_args *a, const cache_work *work, int tile) {
    const cached_sequence *s = &work->sequence;
    const int key = tile * KEY_TILE + (int)threadIdx.x;
    if (threadIdx.x >= KEY_TILE || tile >= work->end_tile || key >= s->band.seq_k) return {0, -1};
    return place_of(&a->p.layout, s->slot, s->first + key);
}

/* It also asks L2 for the rows, so that loads are in flight while the warp waits for a tile. A
 * request costs more than it saves unless it is for a whole 128 bytes. */
template <SHAPE_TEMPLATE>
DEVICE_FN void note_place(cache_tiles<DIM, WARPS, KEY_TILE> *s, const kvcache_args *a,
                          const cache_work *work, int stage, cache_place place) {
    static_assert(KEY_TILE <= WARPS * LANES, "a thread has one key");
    if (threadIdx.x >= KEY_TILE) return;
    const bool exists = place.row >= 0 && page_exists(&a->p.layout, place);
    if (place.row >= 0 && !exists) s->lacks_a_page = true;
    UNROLL for (int part : {KEYS, VALUES}) {
        const tfan_attn_tensor *cache = part == KEYS ? &a->p.k_cache : &a->p.v_cache;
        const int64_t offset = attn_offset(cache, place.page, place.row, work->kv_head);
        s->offsets[stage][part][threadIdx.x] = exists ? offset : NO_ROW;
        UNROLL for (int column = 0; column < DIM; column += 64)
            if (exists && column + 64 <= (part == KEYS ? a->p.dim : a->p.dim_v))
                prefetch_to_l2((const uint16_t *)cache->data + offset + column);
    }
}

/* Everything between the product and the exponential. Returns the factor that is left to apply. */
template <int COUNT>
DEVICE_FN float adjust(float (&scores)[COUNT], const kvcache_args *a, attn_band band, int key,
                       const own_row (&rows)[LANE_ROWS], const float (&slopes)[LANE_ROWS]) {
    const attn_options *o = &a->options;
    if (o->changes_scores) {
        const float factor = o->cap_out != 0 ? o->cap_in : a->scale_log2;
        scale_rows(scores, factor, factor);
        UNROLL for (int i = 0; i < COUNT && o->cap_out != 0; i += 2)
            cap_pair(&scores[i], o->cap_out);
        const int ahead = key + thread_column() - (band.seq_k - band.seq_q);
        UNROLL for (int i = 0; i < COUNT; i++) {
            const int half = register_half(i),
                      distance = ahead + register_column(i) - rows[half].query;
            scores[i] = fmaf(-slopes[half], fabsf((float)distance), scores[i]);
        }
    }
    const int upper = rows[0].query, lower = rows[LOWER_ROW].query;
    hide_from(scores, band_key_end(band, upper) - key, band_key_end(band, lower) - key);
    hide_before(scores, band_key_begin(band, upper) - key, band_key_begin(band, lower) - key);
    return o->changes_scores ? 1 : a->scale_log2;
}

/* To the results, or to this split's part of them. */
template <tfan_dtype T, int COUNT>
DEVICE_FN void store_row(const kvcache_args *a, const cache_work *work, own_row row, int half,
                         const float (&out)[COUNT], float factor, float lse) {
    const tfan_kvcache_params *p = &a->p;
    const int64_t partial = (work->split * p->seq_q + row.query) * p->heads + row.head;
    if (thread_column() == 0)
        *(work->is_only_split ? &p->lse[(work->b * p->heads + row.head) * p->seq_q + row.query]
                              : &a->partial_lse[partial]) = lse;
    const int columns = (int)p->dim_v - thread_column();
    const auto for_pairs = [&](auto store) {
        UNROLL for (int i = 0; i < COUNT; i += 2)
            if (register_half(i) == half && register_column(i) < columns)
                store(register_column(i), out[i] * factor, out[i + 1] * factor);
    };
    if (work->is_only_split) {
        uint16_t *to =
            (uint16_t *)head_row(&p->out, T, work->b, row.query, row.head) + thread_column();
        for_pairs([&](int column, float low, float high) {
            *(uint32_t *)(to + column) = pack_pair<T>(low, high);
        });
    } else {
        float *to = a->partial_out + partial * p->dim_v + thread_column();
        for_pairs([&](int column, float low, float high) {
            *(float2 *)(to + column) = make_float2(low, high);
        });
    }
}

template <tfan_dtype T, SHAPE_TEMPLATE>
static __global__ void __launch_bounds__(WARPS *LANES) kvcache_attend(KERNEL_ARGS(kvcache_args) a) {
    constexpr int THREADS = WARPS * LANES, ROWS = 16 * WARPS;
    auto *s = (cache_tiles<DIM, WARPS, KEY_TILE> *)block_shared_memory();
    const int split = (int)blockIdx.x / ((int)a.p.kv_heads * a.row_tiles);
    if (threadIdx.x == 0) s->lacks_a_page = false;
    __syncthreads();
    pdl_wait();
    pdl_launch_dependents(); /* not sooner: the merge reads the plan ahead of its own wait */
    const int b = sequence_of_split(&a, split);
    if (b == a.p.batch) return;
    const cache_work work = work_of_split(&a, b, split, ROWS, KEY_TILE);

    tile_copy<THREADS, decltype(s->q)> q_copy;
    start_gather(&q_copy, &s->q, a.queries.data, a.p.dim, [&](int row) {
        const own_row own = row_at(&a, &work, work.first_row + row);
        return attn_offset(&a.queries, work.b, own.query, own.head);
    });
    const cache_place places[] = {look_up<KEY_TILE>(&a, &work, work.first_tile),
                                  look_up<KEY_TILE>(&a, &work, work.first_tile + 1)};
    UNROLL for (int stage = 0; stage < 2; stage++)
        note_place(s, &a, &work, stage, places[stage]);
    finish_copy(&q_copy, &s->q);
    __syncthreads();

    tile_copy<THREADS, shared_tile<KEY_TILE, DIM>> copies[2];
    const auto start_stage = [&](int stage) {
        UNROLL for (int part : {KEYS, VALUES})
            start_gather(&copies[part], &s->stages[stage][part],
                         part == KEYS ? a.p.k_cache.data : a.p.v_cache.data,
                         part == KEYS ? a.p.dim : a.p.dim_v,
                         [&](int row) { return s->offsets[stage][part][row]; });
    };
    if (work.first_tile < work.end_tile) start_stage(0);

    const int warp_row = work.first_row + 16 * uniform(warp_index());
    own_row rows[LANE_ROWS];
    float slopes[LANE_ROWS];
    UNROLL for (int half = 0; half < LANE_ROWS; half++) {
        rows[half] = row_at(&a, &work, warp_row + thread_row() + 8 * half);
        slopes[half] = a.p.slopes
                           ? LOG2_E * a.p.slopes[work.b * a.p.slopes_batch_stride + rows[half].head]
                           : 0;
    }
    patch<ROWS, DIM, WARPS, WARPS> out = {};
    running_softmax softmax = softmax_begin();

    NO_UNROLL for (int tile = work.first_tile, stage = 0; tile < work.end_tile;
                    tile++, stage ^= 1) {
        UNROLL for (int part : {KEYS, VALUES})
            finish_copy(&copies[part], &s->stages[stage][part]);
        __syncthreads();
        if (tile + 1 < work.end_tile) start_stage(stage ^ 1);
        const cache_place later = look_up<KEY_TILE>(&a, &work, tile + 2);
        if (warp_row < work.rows) {
            patch<ROWS, KEY_TILE, WARPS, WARPS> scores = {};
            add_product<T, false, false>(scores, &s->q, &s->stages[stage][KEYS]);
            auto &own = scores.strips[0];
            const float factor = adjust(own, &a, work.sequence.band, tile * KEY_TILE, rows, slopes);
            float decay[LANE_ROWS];
            if (softmax_step<false>(&softmax, own, factor, decay))
                scale_rows(out.strips[0], decay[0], decay[LOWER_ROW]);
            uint32_t weights[scores.SQUARES][1][SQUARE_PAIRS];
            UNROLL for (int i = 0; i < scores.COUNT / 2; i++)
                weights[i / SQUARE_PAIRS][0][i % SQUARE_PAIRS] =
                    pack_pair<T>(own[2 * i], own[2 * i + 1]);
            UNROLL for (int square = 0; square < scores.SQUARES; square++)
                add_step<T, true>(out, weights[square], &s->stages[stage][VALUES], 16 * square);
        }
        note_place(s, &a, &work, stage, later);
    }

    const bool is_spoilt = work.sequence.fault != SEQUENCE_FITS || s->lacks_a_page;
    UNROLL for (int half = 0; half < LANE_ROWS; half++) {
        const bool has_sink = a.p.sink && work.is_first_split;
        const float sink = has_sink ? __fmul_rn(a.p.sink[rows[half].head], LOG2_E) : -INFINITY;
        float lse;
        const float factor = softmax_end(&softmax, half, sink, 1, true, &lse);
        if (warp_row + thread_row() + 8 * half < work.rows)
            store_row<T>(&a, &work, rows[half], half, out.strips[0], is_spoilt ? NAN : factor,
                         is_spoilt ? NAN : lse);
    }
}

#define VARIANT(T, DIM, WARPS, KEY_TILE)                                                           \
    {T,                                                                                            \
     DIM,                                                                                          \
     KIND_GENERAL,                                                                                 \
     16 * (WARPS),                                                                                 \
     KEY_TILE,                                                                                     \
     (WARPS) * LANES,                                                                              \
     sizeof(cache_tiles<DIM, WARPS, KEY_TILE>),                                                    \
     (const void *)kvcache_attend<T, DIM, WARPS, KEY_TILE>}

/* AMD's GPUs have less shared memory, and tiles that are on their way take registers there. */
enum { LONG_TILE = LANES == 32 ? 64 : 32, SHORT_TILE = LONG_TILE / 2 };

#define VARIANTS(T)                                                                                \
    VARIANT(T, 64, 4, LONG_TILE), VARIANT(T, 64, 2, SHORT_TILE), VARIANT(T, 64, 1, SHORT_TILE),    \
        VARIANT(T, 128, 4, LONG_TILE), VARIANT(T, 128, 2, SHORT_TILE),                             \
        VARIANT(T, 128, 1, SHORT_TILE), VARIANT(T, 256, 4, SHORT_TILE), VARIANT(T, 256, 2, 16),    \
        VARIANT(T, 256, 1, 16)

const attn_variant kvcache_variants[] = {VARIANTS(TFAN_BF16), VARIANTS(TFAN_F16), {}};
