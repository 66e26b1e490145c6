/* Attention backward on sm_90: the main kernel, between prepare and finish (bwd_passes.cu).
 *
 * A persistent block holds one tile of K and V and streams past it the Q and dO tiles of every
 * query head that uses them. Each of two consumer warpgroups owns 64 keys and works on transposed
 * scores, so P and dS go into the next products straight from registers:
 *
 *     S^T = K Q^T      P = 2^(S * scale_log2 - lse)      dV += P^T dO
 *     dP^T = V dO^T    dS = P * (dP - row sum)           dK += dS^T Q      dQ += dS K
 *
 * dQ needs both consumers' dS, which they exchange in shared memory; each computes half of it and
 * adds that to fp32 scratch. dK and dQ get their factor `scale` when they are written. */
#include "fragment.cuh"
#include "wgmma.cuh"

enum { CONSUMER_WARPS = 8 };

/* Published with K and V. */
typedef struct {
    tile_origin keys;
    attn_band band;
    int split;
    int steps; /* negative: no work is left */
} bwd_work;

/* Published with Q and dO. */
typedef struct {
    int first_query;
    int tile; /* among the query tiles of all heads */
} bwd_step;

template <int DIM> struct bwd_shared {
    enum { QUERY_TILE = BWD_QUERY_TILE(DIM), STAGES = DIM == 64 ? 2 : 3 };
    alignas(1024) uint8_t k[BWD_KEY_TILE * DIM * 2];
    uint8_t v[BWD_KEY_TILE * DIM * 2];
    uint8_t q[STAGES][QUERY_TILE * DIM * 2], dout[STAGES][QUERY_TILE * DIM * 2];
    /* dS^T. A buffer is free again two steps later: by then the other consumer has published the
     * step between, which it did after finishing its dQ from this buffer. */
    uint8_t ds[2][BWD_KEY_TILE * QUERY_TILE * 2];
    float staging[CONSUMER_WARPS][FRAGMENT_FLOATS]; /* for dQ, and for dK and dV at a tile's end */
    float stats[STAGES][2 * QUERY_TILE];
    bwd_step step[STAGES];
    bwd_work work[2]; /* by lap: a tile's dK and dV are written after its K and V are released */
    ring<1> key_ring;
    ring<STAGES> query_ring;
    mbarrier ds_full[2];
};

template <int DIM>
DEVICE_FN void produce_queries(const attn_bwd_args *a, bwd_shared<DIM> *s, ring_position *at,
                               int query_tile, int head, int batch) {
    constexpr int QUERY_TILE = BWD_QUERY_TILE(DIM);
    const int heads = a->kv_heads * a->splits * a->heads_per_split;
    const tile_origin queries = {query_tile * QUERY_TILE, head, batch};
    const int tile = (batch * heads + head) * a->query_tiles + query_tile;
    mbarrier *full = &s->query_ring.full[at->slot];

    ring_wait_empty(&s->query_ring, *at);
    s->step[at->slot] = {queries.row, tile};
    mbarrier_arrive_expecting(full, 2 * sizeof s->q[0] + sizeof s->stats[0]);
    load_tile<QUERY_TILE, DIM>(s->q[at->slot], &a->q, queries, full, EVICT_NORMAL);
    load_tile<QUERY_TILE, DIM>(s->dout[at->slot], &a->dout, queries, full, EVICT_NORMAL);
    load_bytes(s->stats[at->slot], a->stats + (int64_t)tile * 2 * QUERY_TILE, sizeof s->stats[0],
               full);
    *at = ring_next(&s->query_ring, *at);
}

template <int DIM>
DEVICE_FN void produce_keys(const attn_bwd_args *a, bwd_shared<DIM> *s, ring_position *at,
                            bwd_work work) {
    mbarrier *full = &s->key_ring.full[0];
    ring_wait_empty(&s->key_ring, *at);
    s->work[at->lap] = work;
    mbarrier_arrive_expecting(full, work.steps > 0 ? 2 * sizeof s->k : 0);
    if (work.steps > 0) {
        load_tile<BWD_KEY_TILE, DIM>(s->k, &a->k, work.keys, full, EVICT_FIRST);
        load_tile<BWD_KEY_TILE, DIM>(s->v, &a->v, work.keys, full, EVICT_FIRST);
    }
    *at = ring_next(&s->key_ring, *at);
}

template <int DIM> DEVICE_FN void produce(const attn_bwd_args *a, bwd_shared<DIM> *s) {
    ring_position key_at = {}, query_at = {};
    schedule_cursor cursor = schedule_begin(&a->schedule);
    do {
        const int kv_head = cursor.tile.head / a->splits;
        bwd_work work = {
            {cursor.tile.rank * BWD_KEY_TILE, kv_head % a->kv_heads, kv_head / a->kv_heads},
            a->band,
            cursor.tile.head % a->splits,
            0};
        const int first_tile = band_query_begin(a->band, work.keys.row) / BWD_QUERY_TILE(DIM);
        const int first_head = (work.keys.head * a->splits + work.split) * a->heads_per_split;
        work.steps = (a->query_tiles - first_tile) * a->heads_per_split;

        /* Long key tiles go down from the last query and short ones up from their first. Blocks
         * that do one and then the other thus all reach the same queries at the same time, in L2.
         */
        const bool upwards =
            a->schedule.trailing_heads > 0 && 2 * cursor.tile.rank >= a->schedule.tiles;
#pragma unroll 1
        for (int step = 0; step < max(work.steps, 1); step++) {
            if (work.steps > 0) {
                const int done = step / a->heads_per_split;
                produce_queries(a, s, &query_at,
                                upwards ? first_tile + done : a->query_tiles - 1 - done,
                                first_head + step % a->heads_per_split, work.keys.batch);
            }
            /* The first queries can load while the consumers still use the old keys. */
            if (step == 0) produce_keys(a, s, &key_at, work);
        }
    } while (schedule_advance(&a->schedule, &cursor));
    produce_keys(a, s, &key_at, {{}, {}, 0, -1});
}

/* A consumer thread's state. */
template <int DIM> struct bwd_consumer {
    float dk[DIM / 2], dv[DIM / 2];
    ring_position query_at, ds_at;
    int warp;
    int first_plain_query; /* this and all later ones see all the warp's keys */
};

/* Everything that changes a transposed score before the softmax. Plain tiles skip it. */
template <int COUNT>
DEVICE_FN void adjust_scores(float (&scores)[COUNT], const bwd_work *work, int warp,
                             int first_query) {
    const attn_band band = work->band;
    const int first_key = work->keys.row + warp * FRAGMENT_ROWS;
    int hidden[2];
#pragma unroll
    for (int half = 0; half < 2; half++)
        hidden[half] =
            band_query_begin(band, first_key + thread_row(half)) - first_query - thread_column();
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        if (register_column(i) < hidden[register_half(i)]) scores[i] = -INFINITY;
}

/* The statistic of register i's query. */
DEVICE_FN float stat_of_register(const float *stats, int i) {
    const float2 pair = *(const float2 *)(stats + register_column(i - i % 2) + thread_column());
    return i % 2 ? pair.y : pair.x;
}

/* The warp's staging buffer, once the copy engine has read what it last held. */
template <int DIM> DEVICE_FN float *claim_staging(bwd_shared<DIM> *s, int warp) {
    if (elected_lane()) wait_for_added_floats();
    __syncwarp();
    return s->staging[warp];
}

template <tfan_dtype T, int DIM>
DEVICE_FN void start_key_gradient(float *sums, const uint32_t *weights, const void *queries) {
    wgmma_fence();
    start_weighted_sum<T, BWD_QUERY_TILE(DIM), DIM>(sums, weights, queries);
    wgmma_commit();
}

template <int DIM, int COUNT>
DEVICE_FN void publish_ds(bwd_shared<DIM> *s, const bwd_consumer<DIM> *c,
                          const uint32_t (&pairs)[COUNT]) {
    stage_rows<BWD_KEY_TILE>(s->ds[c->ds_at.slot] + c->warp * FRAGMENT_ROWS * PANEL_ROW_BYTES,
                             pairs, lane_index());
    async_proxy_fence();
    __syncwarp();
    warp_arrive(&s->ds_full[c->ds_at.slot]);
}

/* Consumers split dQ by panel at DIM 128 and by rows at DIM 64. */
template <tfan_dtype T, int DIM>
DEVICE_FN void start_dq(float (&dq)[32], bwd_shared<DIM> *s, const bwd_consumer<DIM> *c) {
    const int panel_offset = c->warp / 4 * BWD_KEY_TILE * PANEL_ROW_BYTES;
    mbarrier_wait(&s->ds_full[c->ds_at.slot], c->ds_at.lap);
    wgmma_fence();
    start_column_products<T, BWD_KEY_TILE>(dq,
                                           s->ds[c->ds_at.slot] + (DIM == 64 ? panel_offset : 0),
                                           s->k + (DIM == 64 ? 0 : panel_offset));
    wgmma_commit();
}

template <int DIM>
DEVICE_FN void add_dq(const attn_bwd_args *a, bwd_shared<DIM> *s, int warp, int tile,
                      const float (&dq)[32]) {
    const int fragment = DIM == 64 ? warp : warp % 4 * 2 + warp / 4;
    float *to = a->dq_fragments + ((int64_t)tile * CONSUMER_WARPS + fragment) * FRAGMENT_FLOATS;
    float *staging = claim_staging(s, warp);
    store_fragments(staging, dq);
    async_proxy_fence();
    __syncwarp();
    if (elected_lane()) add_floats_async(to, staging, FRAGMENT_FLOATS);
}

/* dK starts after dQ, so that it runs while dQ is being written out. */
template <tfan_dtype T, int DIM, bool WITH_DK, int COUNT>
DEVICE_FN void compute_dq(const attn_bwd_args *a, bwd_shared<DIM> *s, bwd_consumer<DIM> *c,
                          const uint32_t (&ds_pairs)[COUNT], int tile) {
    float dq[32];
    publish_ds(s, c, ds_pairs);
    start_dq<T>(dq, s, c);
    if (WITH_DK) start_key_gradient<T, DIM>(c->dk, ds_pairs, s->q[c->query_at.slot]);
    wgmma_wait<WITH_DK>();
    pin(dq);
    add_dq(a, s, c->warp, tile, dq);
}

template <tfan_dtype T, int DIM>
DEVICE_FN void step(const attn_bwd_args *a, bwd_shared<DIM> *s, bwd_consumer<DIM> *c,
                    const bwd_work *work) {
    constexpr int QUERY_TILE = BWD_QUERY_TILE(DIM), COUNT = QUERY_TILE / 2;
    const int stage = c->query_at.slot, own_keys = c->warp / 4 * 64 * PANEL_ROW_BYTES;
    float p[COUNT], ds[COUNT];

    ring_wait_full(&s->query_ring, c->query_at);
    wgmma_fence();
    start_row_products<T, QUERY_TILE, DIM, BWD_KEY_TILE>(p, s->k + own_keys, s->q[stage]);
    wgmma_commit();
    start_row_products<T, QUERY_TILE, DIM, BWD_KEY_TILE>(ds, s->v + own_keys, s->dout[stage]);
    wgmma_commit();
    const int first_query = uniform(s->step[stage].first_query),
              tile = uniform(s->step[stage].tile);

    wgmma_wait<1>();
    pin(p);
    if (first_query < c->first_plain_query) adjust_scores(p, work, c->warp, first_query);
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        p[i] = fast_exp2(fmaf(p[i], a->scale_log2, -stat_of_register(s->stats[stage], i)));
    pin(p);

    wgmma_wait<0>();
    pin(ds);
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        ds[i] = p[i] * (ds[i] - stat_of_register(s->stats[stage] + QUERY_TILE, i));
    uint32_t p_pairs[COUNT / 2], ds_pairs[COUNT / 2];
    pack<T>(p_pairs, p);
    pack<T>(ds_pairs, ds);

    pin(p_pairs);
    pin(ds_pairs);
    pin(c->dv);
    pin(c->dk);
    if (a->dv.tensor.data) start_key_gradient<T, DIM>(c->dv, p_pairs, s->dout[stage]);
    if (a->dq_fragments && a->dk.tensor.data) {
        compute_dq<T, DIM, true>(a, s, c, ds_pairs, tile);
    } else if (a->dq_fragments) {
        compute_dq<T, DIM, false>(a, s, c, ds_pairs, tile);
    } else if (a->dk.tensor.data) {
        start_key_gradient<T, DIM>(c->dk, ds_pairs, s->q[stage]);
    }
    wgmma_wait<0>();
    ring_release(&s->query_ring, c->query_at);
    pin(p_pairs);
    pin(ds_pairs);
    pin(c->dv);
    pin(c->dk);
    c->query_at = ring_next(&s->query_ring, c->query_at);
    c->ds_at = {c->ds_at.slot ^ 1, c->ds_at.lap ^ c->ds_at.slot};
}

template <tfan_dtype T, int DIM>
DEVICE_FN void store_key_gradient(const attn_bwd_args *a, bwd_shared<DIM> *s, int warp,
                                  const bwd_work *work, const attn_key_gradient *to,
                                  float (&values)[DIM / 2]) {
    if (!to->tensor.data) return;
    tile_origin keys = work->keys;
    keys.row += warp * FRAGMENT_ROWS;
    if (to->fragments) {
        const int64_t head = (int64_t)keys.batch * a->kv_heads + keys.head;
        const int64_t row = head * a->schedule.tiles * BWD_KEY_TILE + keys.row;
        store_fragments(to->fragments + work->split * a->split_floats + row * DIM, values);
    } else {
        scale_rows(values, to->factor, to->factor);
        store_rows<T, FRAGMENT_ROWS>(rows_at(&to->tensor, keys, work->band.seq_k, to->dim), values,
                                     (uint8_t *)claim_staging(s, warp));
    }
}

template <tfan_dtype T, int DIM>
DEVICE_FN void consume(const attn_bwd_args *a, bwd_shared<DIM> *s, int warp) {
    bwd_consumer<DIM> c = {};
    c.warp = warp;
    for (ring_position key_at = {};; key_at = ring_next(&s->key_ring, key_at)) {
        ring_wait_full(&s->key_ring, key_at);
        const bwd_work *work = &s->work[key_at.lap];
        int steps = uniform(work->steps);
        if (steps < 0) break;
        const int last_key = work->keys.row + (warp + 1) * FRAGMENT_ROWS - 1;
        c.first_plain_query = uniform(band_query_begin(work->band, last_key));
        clear(c.dk);
        clear(c.dv);
#pragma unroll 1
        for (; steps > 0; steps--) step<T>(a, s, &c, work);
        ring_release(&s->key_ring, key_at);
        store_key_gradient<T>(a, s, warp, work, &a->dk, c.dk);
        store_key_gradient<T>(a, s, warp, work, &a->dv, c.dv);
    }
    claim_staging(s, warp);
}

template <tfan_dtype T, int DIM>
static __global__ void __launch_bounds__(3 * WARPGROUP, 1) attn_bwd(KERNEL_ARGS(attn_bwd_args) a) {
    auto *s = (bwd_shared<DIM> *)block_shared_memory();
    static_assert(sizeof *s <= 227 * 1024, "the tiles exceed shared memory");
    if (threadIdx.x == 0) {
        ring_init(&s->key_ring, CONSUMER_WARPS);
        ring_init(&s->query_ring, CONSUMER_WARPS);
        mbarrier_init(&s->ds_full[0], CONSUMER_WARPS);
        mbarrier_init(&s->ds_full[1], CONSUMER_WARPS);
        mbarrier_init_fence();
    }
    __syncthreads();
    wait_for_earlier_kernels();

    const int warp = uniform((int)threadIdx.x / LANES);
    if (warp < 4) {
        give_up_registers<24>();
        if (warp == 0 && elected_lane()) produce(&a, s);
    } else {
        claim_registers<240>();
        consume<T>(&a, s, warp - 4);
    }
}

#define VARIANT(T, DIM)                                                                            \
    {T,                                                                                            \
     DIM,                                                                                          \
     BWD_QUERY_TILE(DIM),                                                                          \
     BWD_KEY_TILE,                                                                                 \
     3 * WARPGROUP,                                                                                \
     sizeof(bwd_shared<DIM>),                                                                      \
     (const void *)attn_bwd<T, DIM>}

const attn_variant attn_bwd_sm90_variants[] = {
    VARIANT(TFAN_BF16, 64),
    VARIANT(TFAN_BF16, 128),
    VARIANT(TFAN_F16, 64),
    VARIANT(TFAN_F16, 128),
    {},
};
