/* Attention forward on sm_90.
 *
 * A persistent block has a producer thread (fwd_producer.cuh) and CONSUMERS warpgroups that own 64
 * queries each. A consumer's step is
 *
 *     start S = Q K(j)^T;  start O += P V(j-1);  softmax of S;  P = S
 *
 * and steps run on across query tiles: the first S of a tile starts together with the last P V of
 * the tile before. Consumers take turns to start their products, so one's softmax runs beside
 * another's products. */
#include "bias.cuh"
#include "dropout.cuh"
#include "fwd_output.cuh"
#include "fwd_producer.cuh"
#include "mask.cuh"
#include "wgmma.cuh"

/* A consumer thread's state. */
template <int DIM> struct fwd_consumer {
    float out[VALUE_DIM(DIM) / 2];
    /* P of the latest step, whose product with V is yet to start. */
    uint32_t weights[FWD_KEY_TILE(DIM) / 4];
    running_softmax softmax;
    ring_position q_at, k_at, v_at;
    int warpgroup;
    int warp_row; /* of the warp's first query within the query tile */
    int key_tile; /* of the next step */
    int first_key_tile;
    int plain_begin,
        plain_end; /* the band shows all keys of these tiles to all the warp's queries */
};

template <int DIM>
DEVICE_FN score_block block_of(const fwd_work *work, const fwd_consumer<DIM> *c, int key_tile) {
    return {
        work->sequence,   work->head,      work->query + c->warp_row, key_tile * FWD_KEY_TILE(DIM),
        work->band.seq_q, work->band.seq_k};
}

/* Waits for the next query tile. False when there is none. */
template <FWD_TEMPLATE>
DEVICE_FN bool take_work(const attn_fwd_args *a, FWD_SHARED *s, fwd_consumer<DIM> *c) {
    constexpr int KEY_TILE = FWD_KEY_TILE(DIM);
    ring_wait_full(&s->q_ring, c->q_at);
    const fwd_work *work = &s->work[c->q_at.slot];
    c->key_tile = uniform(work->last_key_tile);
    if (c->key_tile < 0) return false;
    const int first_query = query_in_row(a, work, c->warp_row);
    const int last_query = query_in_row(a, work, c->warp_row + FRAGMENT_ROWS - 1);
    c->first_key_tile = uniform(work->first_key_tile);
    c->plain_begin = uniform(tiles_in_room(band_key_begin(work->band, last_query), KEY_TILE));
    c->plain_end = uniform(band_key_end(work->band, first_query) / KEY_TILE);
    if (GENERAL && a->options.bias_is_staged)
        start_staging_bias<false, KEY_TILE>(bias_staging(s, c->warp_row / FRAGMENT_ROWS),
                                            &a->options.bias, block_of(work, c, c->key_tile));
    return true;
}

template <tfan_dtype T, FWD_TEMPLATE>
DEVICE_FN void start_output(FWD_SHARED *s, fwd_consumer<DIM> *c) {
    ring_wait_full(&s->v_ring, c->v_at);
    pin(c->out);
    pin(c->weights);
    wgmma_fence();
    start_weighted_sum<T, FWD_KEY_TILE(DIM), VALUE_DIM(DIM)>(c->out, c->weights,
                                                             s->v[c->v_at.slot]);
    wgmma_commit();
}

template <FWD_TEMPLATE> DEVICE_FN void await_output(FWD_SHARED *s, fwd_consumer<DIM> *c) {
    wgmma_wait<0>();
    pin(c->out);
    pin(c->weights);
    ring_release(&s->v_ring, c->v_at);
    c->v_at = ring_next(&s->v_ring, c->v_at);
}

template <int DIM, int COUNT>
DEVICE_FN void hide_outside_band(float (&scores)[COUNT], const attn_fwd_args *a,
                                 const fwd_work *work, const fwd_consumer<DIM> *c) {
    if (c->key_tile >= c->plain_begin && c->key_tile < c->plain_end) return;
    const attn_band band = work->band;
    const int key = c->key_tile * FWD_KEY_TILE(DIM), row = c->warp_row + fresh_lane_index() / 4;
    const int upper = query_in_row(a, work, row), lower = query_in_row(a, work, row + 8);
    if (c->key_tile >= c->plain_end)
        hide_from(scores, band_key_end(band, upper) - key, band_key_end(band, lower) - key);
    if (c->key_tile < c->plain_begin)
        hide_before(scores, band_key_begin(band, upper) - key, band_key_begin(band, lower) - key);
}

/* What the P V product of a step belongs to. */
enum { NO_PRODUCT, SAME_TILE, EARLIER_TILE };

template <tfan_dtype T, int PRODUCT, FWD_TEMPLATE>
DEVICE_FN void step(const attn_fwd_args *a, FWD_SHARED *s, fwd_consumer<DIM> *c,
                    ring_position earlier_tile = {}) {
    constexpr int KEY_TILE = FWD_KEY_TILE(DIM);
    const attn_options *options = &a->options;
    const fwd_work *work = &s->work[c->q_at.slot];
    float scores[KEY_TILE / 2];
    ring_wait_full(&s->k_ring, c->k_at);
    named_barrier_wait(1 + c->warpgroup, 2 * WARPGROUP);
    wgmma_fence();
    start_row_products<T, KEY_TILE, DIM, 64 * CONSUMERS>(
        scores, q_buffer(s, c->q_at) + c->warpgroup * 64 * PANEL_ROW_BYTES, s->k[c->k_at.slot]);
    wgmma_commit();
    if (PRODUCT != NO_PRODUCT) start_output<T>(s, c);
    named_barrier_arrive(1 + (c->warpgroup + 1) % CONSUMERS, 2 * WARPGROUP);

    const int next_tile = GENERAL ? uniform(s->step[c->k_at.slot].next_key_tile) : c->key_tile - 1;
    const bool reads_mask = GENERAL && uniform(s->step[c->k_at.slot].reads_mask);
    uint32_t shown[KEY_TILE / 64];
    if (reads_mask) read_mask<false>(shown, options, block_of(work, c, c->key_tile));

    wgmma_wait<PRODUCT != NO_PRODUCT>();
    pin(scores);
    ring_release(&s->k_ring, c->k_at);
    c->k_at = ring_next(&s->k_ring, c->k_at);
    if (FWD_SHARED::Q_BUFFERS == 1 && next_tile < c->first_key_tile)
        ring_release(&s->q_ring, c->q_at);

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
    softmax_step(&c->softmax, scores, changed ? 1 : a->scale_log2, decay);
    pin(scores);

    /* ptxas moves this wait up among the exponentials, to interleave them with the packing. That is
     * about 6% faster than holding it here. */
    if (PRODUCT != NO_PRODUCT) await_output(s, c);
    pack<T>(c->weights, scores);
    if (GENERAL && options->seeds && uniform(block_is_real(block_of(work, c, c->key_tile))))
        drop_weights(c->weights, options, block_of(work, c, c->key_tile));
    c->key_tile = next_tile;
    if (PRODUCT == SAME_TILE) {
        if (__any_sync(~0u, decay[0] != 1 || decay[1] != 1)) scale_rows(c->out, decay[0], decay[1]);
    } else {
        if (PRODUCT == EARLIER_TILE)
            finish_tile<T>(a, s, earlier_tile, c->warp_row, c->out, earlier);
        clear(c->out);
    }
}

template <tfan_dtype T, FWD_TEMPLATE>
DEVICE_FN void consume(const attn_fwd_args *a, FWD_SHARED *s, int warp) {
    fwd_consumer<DIM> c = {};
    c.warpgroup = warp / 4;
    c.warp_row = warp * FRAGMENT_ROWS;
    if (!take_work(a, s, &c)) return;
    if (c.warpgroup == CONSUMERS - 1) named_barrier_arrive(1, 2 * WARPGROUP);

    step<T, NO_PRODUCT>(a, s, &c);
    ring_position tile;
    for (;;) {
#pragma unroll 1
        while (c.key_tile >= c.first_key_tile) step<T, SAME_TILE>(a, s, &c);
        tile = c.q_at;
        c.q_at = ring_next(&s->q_ring, tile);
        if (!take_work(a, s, &c)) break;
        step<T, EARLIER_TILE>(a, s, &c, tile);
    }
    /* One more turn, so that every arrival at a barrier meets its wait. */
    named_barrier_wait(1 + c.warpgroup, 2 * WARPGROUP);
    start_output<T>(s, &c);
    if (c.warpgroup < CONSUMERS - 1) named_barrier_arrive(2 + c.warpgroup, 2 * WARPGROUP);
    await_output(s, &c);
    finish_tile<T>(a, s, tile, c.warp_row, c.out, c.softmax);
}

template <tfan_dtype T, FWD_TEMPLATE>
static __global__ void __launch_bounds__((CONSUMERS + 1) * WARPGROUP, 1)
    attn_fwd(KERNEL_ARGS(attn_fwd_args) a) {
    auto *s = (FWD_SHARED *)block_shared_memory();
    static_assert(sizeof *s <= 227 * 1024, "the tiles exceed shared memory");
    if (threadIdx.x == 0) {
        prefetch_tile_map(&a.q);
        prefetch_tile_map(&a.k);
        prefetch_tile_map(&a.v);
        ring_init(&s->q_ring, FWD_SHARED::WARPS);
        ring_init(&s->k_ring, FWD_SHARED::WARPS);
        ring_init(&s->v_ring, FWD_SHARED::WARPS);
        trimmer_init(&s->trim);
        mbarrier_init_fence();
    }
    __syncthreads();
    wait_for_earlier_kernels();

    const int warp = uniform((int)threadIdx.x / LANES);
    if (warp < 4) {
        give_up_registers<CONSUMERS == 2 ? 40 : 32>();
        if (warp == 0 && elected_lane()) produce(&a, s);
        if (warp == 1 && is_ragged(&a.batch)) trim_tiles(&s->trim);
    } else {
        claim_registers<CONSUMERS == 2 ? 232 : 160>();
        consume<T>(&a, s, warp - 4);
    }
}

#define VARIANT(T, DIM, CONSUMERS, GENERAL)                                                        \
    {T,                                                                                            \
     DIM,                                                                                          \
     GENERAL,                                                                                      \
     64 * (CONSUMERS),                                                                             \
     FWD_KEY_TILE(DIM),                                                                            \
     ((CONSUMERS) + 1) * WARPGROUP,                                                                \
     sizeof(fwd_shared<DIM, CONSUMERS, GENERAL>),                                                  \
     (const void *)attn_fwd<T, DIM, CONSUMERS, GENERAL>}

#define VARIANTS(T)                                                                                \
    VARIANT(T, 64, 2, false), VARIANT(T, 64, 3, false), VARIANT(T, 128, 2, false),                 \
        VARIANT(T, 192, 2, false), VARIANT(T, 256, 2, false), VARIANT(T, 64, 2, true),             \
        VARIANT(T, 128, 2, true), VARIANT(T, 256, 2, true)

const attn_variant attn_fwd_sm90_variants[] = {VARIANTS(TFAN_BF16), VARIANTS(TFAN_F16), {}};
