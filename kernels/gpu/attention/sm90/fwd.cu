/* Attention forward on sm_90.
 *
 * A persistent block has one producer thread, which picks query tiles and streams Q, K and V
 * through rings of shared buffers, and CONSUMERS warpgroups that own 64 queries each. A consumer's
 * step is
 *
 *     start S = Q K(j)^T;  start O += P V(j-1);  softmax of S;  P = S
 *
 * and steps run on across query tiles: the first S of a tile starts together with the last P V of
 * the tile before. Consumers take turns to start their products, so one's softmax runs beside
 * another's products. Consumers know only what `fwd_work` tells them about a tile. */
#include "softmax.cuh"
#include "wgmma.cuh"

enum { KEY_TILE = 128, QUERY_SLOTS = 3 };

/* Published with each Q tile. */
typedef struct {
    tile_origin queries;
    attn_band band;
    int first_key_tile,
        last_key_tile; /* taken from last to first; last is -1 when no work is left */
} fwd_work;

template <int DIM, int CONSUMERS> struct fwd_shared {
    enum { QUERY_TILE = 64 * CONSUMERS, STAGES = DIM == 64 ? 4 : 2 };
    /* A Q tile also stages its own output. */
    alignas(1024) uint8_t q[QUERY_SLOTS][QUERY_TILE * DIM * 2];
    uint8_t k[STAGES][KEY_TILE * DIM * 2], v[STAGES][KEY_TILE * DIM * 2];
    fwd_work work[QUERY_SLOTS];
    ring<QUERY_SLOTS> q_ring;
    ring<STAGES> k_ring, v_ring;
};

template <int DIM, int STAGES>
DEVICE_FN void produce_keys(uint8_t (&tiles)[STAGES][KEY_TILE * DIM * 2], ring<STAGES> *r,
                            ring_position *at, const tile_map *map, tile_origin origin) {
    ring_wait_empty(r, *at);
    mbarrier_arrive_expecting(&r->full[at->slot], sizeof tiles[0]);
    load_tile<KEY_TILE, DIM>(tiles[at->slot], map, origin, &r->full[at->slot], EVICT_NORMAL);
    *at = ring_next(r, *at);
}

template <int DIM, int CONSUMERS>
DEVICE_FN void produce(const attn_fwd_args *a, fwd_shared<DIM, CONSUMERS> *s) {
    constexpr int QUERY_TILE = 64 * CONSUMERS;
    ring_position q_at = {}, k_at = {}, v_at = {};
    tile_origin values = {-1, 0, 0}; /* V follows K by one step, as the consumers need it */
    schedule_cursor cursor = schedule_begin(&a->schedule);
    do {
        const tile_origin queries = {(a->schedule.tiles - 1 - cursor.tile.rank) * QUERY_TILE,
                                     cursor.tile.head % a->heads, cursor.tile.head / a->heads};
        const int key_end = band_key_end(a->band, queries.row + QUERY_TILE - 1);
        const fwd_work work = {queries, a->band, 0, max(key_end - 1, 0) / KEY_TILE};

        ring_wait_empty(&s->q_ring, q_at);
        s->work[q_at.slot] = work;
        mbarrier_arrive_expecting(&s->q_ring.full[q_at.slot], sizeof s->q[0]);
        load_tile<QUERY_TILE, DIM>(s->q[q_at.slot], &a->q, queries, &s->q_ring.full[q_at.slot],
                                   EVICT_FIRST);
        q_at = ring_next(&s->q_ring, q_at);

        /* Queries that see no key take one masked step over the zeros past the last key. */
        tile_origin keys = {key_end > 0 ? work.last_key_tile * KEY_TILE : a->band.seq_k + 1,
                            queries.head / a->group, queries.batch};
#pragma unroll 1
        for (int tile = work.last_key_tile; tile >= work.first_key_tile;
             tile--, keys.row -= KEY_TILE) {
            produce_keys<DIM>(s->k, &s->k_ring, &k_at, &a->k, keys);
            if (values.row >= 0) produce_keys<DIM>(s->v, &s->v_ring, &v_at, &a->v, values);
            values = keys;
        }
    } while (schedule_advance(&a->schedule, &cursor));

    produce_keys<DIM>(s->v, &s->v_ring, &v_at, &a->v, values);
    ring_wait_empty(&s->q_ring, q_at);
    s->work[q_at.slot] = {{}, {}, 0, -1};
    mbarrier_arrive(&s->q_ring.full[q_at.slot]);
}

/* A consumer thread's state. */
template <int DIM> struct fwd_consumer {
    float out[DIM / 2];
    uint32_t weights[KEY_TILE / 4]; /* P of the latest step, whose product with V is yet to start */
    running_softmax softmax;
    ring_position q_at, k_at, v_at;
    int warpgroup;
    int warp_row; /* of the warp's first query within the query tile */
    int key_tile; /* of the next step */
    int first_key_tile;
    int plain_key_tiles; /* all the warp's queries see all keys of the tiles below this */
};

/* Waits for the next query tile. False when there is none. */
template <int DIM, int CONSUMERS>
DEVICE_FN bool take_work(fwd_shared<DIM, CONSUMERS> *s, fwd_consumer<DIM> *c) {
    ring_wait_full(&s->q_ring, c->q_at);
    const fwd_work *work = &s->work[c->q_at.slot];
    c->key_tile = uniform(work->last_key_tile);
    c->first_key_tile = uniform(work->first_key_tile);
    c->plain_key_tiles =
        uniform(band_key_end(work->band, work->queries.row + c->warp_row) / KEY_TILE);
    return c->key_tile >= 0;
}

template <tfan_dtype T, int DIM, int CONSUMERS>
DEVICE_FN void start_output(fwd_shared<DIM, CONSUMERS> *s, fwd_consumer<DIM> *c) {
    ring_wait_full(&s->v_ring, c->v_at);
    pin(c->out);
    pin(c->weights);
    wgmma_fence();
    start_weighted_sum<T, KEY_TILE, DIM>(c->out, c->weights, s->v[c->v_at.slot]);
    wgmma_commit();
}

template <int DIM, int CONSUMERS>
DEVICE_FN void await_output(fwd_shared<DIM, CONSUMERS> *s, fwd_consumer<DIM> *c) {
    wgmma_wait<0>();
    pin(c->out);
    pin(c->weights);
    ring_release(&s->v_ring, c->v_at);
    c->v_at = ring_next(&s->v_ring, c->v_at);
}

/* Everything that changes a score before the softmax. Plain tiles skip it. */
template <int COUNT>
DEVICE_FN void adjust_scores(float (&scores)[COUNT], const fwd_work *work, int warp_row,
                             int first_key) {
    const attn_band band = work->band;
    const int first_query = work->queries.row + warp_row;
    int visible[2];
#pragma unroll
    for (int half = 0; half < 2; half++)
        visible[half] =
            band_key_end(band, first_query + thread_row(half)) - first_key - thread_column();
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        if (register_column(i) >= visible[register_half(i)]) scores[i] = -INFINITY;
}

/* Writes out and lse for the query tile in slot `at`, and frees the slot. */
template <tfan_dtype T, int DIM, int CONSUMERS>
DEVICE_FN void finish_tile(const attn_fwd_args *a, fwd_shared<DIM, CONSUMERS> *s,
                           fwd_consumer<DIM> *c, running_softmax softmax, ring_position at) {
    tile_origin queries = s->work[at.slot].queries;
    queries.row += c->warp_row;
    const int seq_q = s->work[at.slot].band.seq_q;
    float *lse = a->lse + ((int64_t)queries.batch * a->heads + queries.head) * a->band.seq_q;
    float factor[2];
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const float sum = row_sum(softmax.sum[half]);
        const int query = queries.row + thread_row(half);
        factor[half] = sum == 0 ? 0 : __fdividef(1, sum);
        if (thread_column() == 0 && query < seq_q)
            lse[query] = (softmax.shift[half] + __log2f(sum)) * LN_2;
    }
    scale_rows(c->out, factor[0], factor[1]);
    store_rows<T, 64 * CONSUMERS>(rows_at(&a->out, queries, seq_q, a->dim_v), c->out,
                                  s->q[at.slot] + c->warp_row * PANEL_ROW_BYTES);
    ring_release(&s->q_ring, at);
}

/* What the P V product of a step belongs to. */
enum { NO_PRODUCT, SAME_TILE, EARLIER_TILE };

template <tfan_dtype T, int DIM, int CONSUMERS, int PRODUCT>
DEVICE_FN void step(const attn_fwd_args *a, fwd_shared<DIM, CONSUMERS> *s, fwd_consumer<DIM> *c,
                    ring_position earlier_tile = {}) {
    float scores[KEY_TILE / 2];
    ring_wait_full(&s->k_ring, c->k_at);
    named_barrier_wait(1 + c->warpgroup, 2 * WARPGROUP);
    wgmma_fence();
    start_row_products<T, KEY_TILE, DIM, 64 * CONSUMERS>(
        scores, s->q[c->q_at.slot] + c->warpgroup * 64 * PANEL_ROW_BYTES, s->k[c->k_at.slot]);
    wgmma_commit();
    if (PRODUCT != NO_PRODUCT) start_output<T>(s, c);
    named_barrier_arrive(1 + (c->warpgroup + 1) % CONSUMERS, 2 * WARPGROUP);

    wgmma_wait<PRODUCT != NO_PRODUCT>();
    pin(scores);
    ring_release(&s->k_ring, c->k_at);
    c->k_at = ring_next(&s->k_ring, c->k_at);

    const running_softmax earlier = c->softmax;
    if (PRODUCT != SAME_TILE) c->softmax = softmax_begin();
    float decay[2];
    if (c->key_tile >= c->plain_key_tiles)
        adjust_scores(scores, &s->work[c->q_at.slot], c->warp_row, c->key_tile * KEY_TILE);
    softmax_step(&c->softmax, scores, a->scale_log2, decay);
    c->key_tile--;
    pin(scores);

    /* ptxas moves this wait up among the exponentials, to interleave them with the packing. That is
     * about 6% faster than holding it here. */
    if (PRODUCT != NO_PRODUCT) await_output(s, c);
    pack<T>(c->weights, scores);
    if (PRODUCT == SAME_TILE) {
        if (__any_sync(~0u, decay[0] != 1 || decay[1] != 1)) scale_rows(c->out, decay[0], decay[1]);
    } else {
        if (PRODUCT == EARLIER_TILE) finish_tile<T>(a, s, c, earlier, earlier_tile);
        clear(c->out);
    }
}

template <tfan_dtype T, int DIM, int CONSUMERS>
DEVICE_FN void consume(const attn_fwd_args *a, fwd_shared<DIM, CONSUMERS> *s, int warp) {
    fwd_consumer<DIM> c = {};
    c.warpgroup = warp / 4;
    c.warp_row = warp * FRAGMENT_ROWS;
    if (c.warpgroup == CONSUMERS - 1) named_barrier_arrive(1, 2 * WARPGROUP);

    take_work(s, &c);
    step<T, DIM, CONSUMERS, NO_PRODUCT>(a, s, &c);
    ring_position tile;
    for (;;) {
#pragma unroll 1
        while (c.key_tile >= c.first_key_tile) step<T, DIM, CONSUMERS, SAME_TILE>(a, s, &c);
        tile = c.q_at;
        c.q_at = ring_next(&s->q_ring, tile);
        if (!take_work(s, &c)) break;
        step<T, DIM, CONSUMERS, EARLIER_TILE>(a, s, &c, tile);
    }
    /* One more turn, so that every arrival at a barrier meets its wait. */
    named_barrier_wait(1 + c.warpgroup, 2 * WARPGROUP);
    start_output<T>(s, &c);
    if (c.warpgroup < CONSUMERS - 1) named_barrier_arrive(2 + c.warpgroup, 2 * WARPGROUP);
    await_output(s, &c);
    finish_tile<T>(a, s, &c, c.softmax, tile);
}

template <tfan_dtype T, int DIM, int CONSUMERS>
static __global__ void __launch_bounds__((CONSUMERS + 1) * WARPGROUP, 1)
    attn_fwd(KERNEL_ARGS(attn_fwd_args) a) {
    auto *s = (fwd_shared<DIM, CONSUMERS> *)block_shared_memory();
    static_assert(sizeof *s <= 227 * 1024, "the tiles exceed shared memory");
    if (threadIdx.x == 0) {
        prefetch_tile_map(&a.q);
        prefetch_tile_map(&a.k);
        prefetch_tile_map(&a.v);
        ring_init(&s->q_ring, 4 * CONSUMERS);
        ring_init(&s->k_ring, 4 * CONSUMERS);
        ring_init(&s->v_ring, 4 * CONSUMERS);
        mbarrier_init_fence();
    }
    __syncthreads();
    wait_for_earlier_kernels();

    const int warp = uniform((int)threadIdx.x / LANES);
    if (warp < 4) {
        give_up_registers<CONSUMERS == 2 ? 40 : 32>();
        if (warp == 0 && elected_lane()) produce(&a, s);
    } else {
        claim_registers<CONSUMERS == 2 ? 232 : 160>();
        consume<T>(&a, s, warp - 4);
    }
}

#define VARIANT(T, DIM, CONSUMERS)                                                                 \
    {T,                                                                                            \
     DIM,                                                                                          \
     64 * (CONSUMERS),                                                                             \
     KEY_TILE,                                                                                     \
     ((CONSUMERS) + 1) * WARPGROUP,                                                                \
     sizeof(fwd_shared<DIM, CONSUMERS>),                                                           \
     (const void *)attn_fwd<T, DIM, CONSUMERS>}

const attn_variant attn_fwd_sm90_variants[] = {
    VARIANT(TFAN_BF16, 64, 2),
    VARIANT(TFAN_BF16, 64, 3),
    VARIANT(TFAN_BF16, 128, 2),
    VARIANT(TFAN_F16, 64, 2),
    VARIANT(TFAN_F16, 64, 3),
    VARIANT(TFAN_F16, 128, 2),
    {},
};
