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
 * adds that to fp32 scratch. dK and dQ get their factor `scale` when they are written.
 *
 * At head dim 256 the dK and dV of 64 keys exceed a warpgroup's registers. There both consumers
 * take the same keys, both compute P and dS, and each keeps half the columns. */
#include "bwd_producer.cuh"
#include "bwd_step.cuh"

template <tfan_dtype T, int WIDTH, BWD_TEMPLATE, int COUNT>
DEVICE_FN void store_key_gradient(const attn_bwd_args *a, BWD_SHARED *s, const bwd_consumer<DIM> *c,
                                  const bwd_work *work, const attn_key_gradient *to,
                                  float (&values)[COUNT]) {
    constexpr int KEY_TILE = BWD_KEY_TILE(DIM);
    if (!to->tensor.data) return;
    const int key = work->key + warp_row(c);
    if (to->fragments) {
        const int64_t first_tile =
            ((int64_t)work->batch * a->kv_heads + work->kv_head) * a->key_tiles +
            first_scratch_tile(&a->batch.keys, KEY_TILE, work->sequence, work->keys.start);
        store_fragments(to->fragments + work->split * to->split_floats +
                            (first_tile * KEY_TILE + key) * WIDTH + warp_column(c) * FRAGMENT_ROWS,
                        values);
        return;
    }
    const global_rows rows =
        rows_at(&to->tensor, {work->keys.start + key, work->kv_head, work->batch},
                work->keys.room - key, to->dim, warp_column(c));
    uint8_t *staging = (uint8_t *)claim_staging(a, s, c->warp, dq_round<DIM>(c->ds_at, 0));
    scale_rows(values, to->factor, to->factor);
    if (2 * COUNT > 2 * PANEL)
        store_rows_by_panel<T>(rows, values, staging);
    else
        store_rows<T, FRAGMENT_ROWS>(rows, values, staging);
}

template <tfan_dtype T, BWD_TEMPLATE>
DEVICE_FN void consume(const attn_bwd_args *a, BWD_SHARED *s, int warp) {
    constexpr int QUERY_TILE = BWD_QUERY_TILE(DIM);
    bwd_consumer<DIM> c = {};
    c.warp = warp;
    for (unsigned number = 0;; number++) {
        const ring_position key_at = {0, number % 2};
        ring_wait_full(&s->key_ring, key_at);
        const bwd_work *work = &s->work[number % 4];
        int steps = uniform(work->steps);
        if (steps < 0) break;
        const int key = work->key + warp_row(&c), end = band_query_end(work->band, key);
        c.first_plain_query = uniform(band_query_begin(work->band, key + FRAGMENT_ROWS - 1));
        c.last_plain_query = uniform(end < work->band.seq_q ? end - QUERY_TILE : end);
        if (GENERAL && a->options.bias_is_staged && steps > 0)
            start_staging_bias<true, QUERY_TILE>(bias_staging(s, warp), &a->options.bias,
                                                 block_of(work, &c, work->first_step));
        clear(c.dk);
        clear(c.dv);
#pragma unroll 1
        for (; steps > 0; steps--) step<T>(a, s, &c, work);
        ring_release(&s->key_ring, key_at);
        store_key_gradient<T, DIM>(a, s, &c, work, &a->dk, c.dk);
        store_key_gradient<T, VALUE_DIM(DIM)>(a, s, &c, work, &a->dv, c.dv);
    }
    end_dq(a, s, warp, dq_round<DIM>(c.ds_at, 0));
}

template <tfan_dtype T, BWD_TEMPLATE>
static __global__ void __launch_bounds__(3 * WARPGROUP, 1) attn_bwd(KERNEL_ARGS(attn_bwd_args) a) {
    auto *s = (BWD_SHARED *)block_shared_memory();
    static_assert(sizeof *s <= 227 * 1024, "the tiles exceed shared memory");
    if (threadIdx.x == 0) {
        ring_init(&s->key_ring, CONSUMER_WARPS);
        ring_init(&s->query_ring, CONSUMER_WARPS);
        ring_init(&s->dout_ring, CONSUMER_WARPS);
        ring_init(&s->dq_ring, 1, CONSUMER_WARPS);
        mbarrier_init(&s->ds_full[0], CONSUMER_WARPS);
        mbarrier_init(&s->ds_full[1], CONSUMER_WARPS);
        trimmer_init(&s->trim);
        mbarrier_init_fence();
    }
    __syncthreads();
    wait_for_earlier_kernels();

    const int warp = uniform((int)threadIdx.x / LANES);
    if (warp < 4) {
        give_up_registers<24>();
        if (warp == 0 && elected_lane()) produce(&a, s);
        if (warp == 1 && is_ragged(&a.batch)) trim_tiles(&s->trim);
        if (warp >= 2 && a.dq_turns && elected_lane()) add_dq_in_turn(&a, s, warp - 2);
    } else {
        claim_registers<240>();
        consume<T>(&a, s, warp - 4);
    }
}

#define VARIANT(T, DIM, GENERAL)                                                                   \
    {T,                                                                                            \
     DIM,                                                                                          \
     GENERAL,                                                                                      \
     BWD_QUERY_TILE(DIM),                                                                          \
     BWD_KEY_TILE(DIM),                                                                            \
     3 * WARPGROUP,                                                                                \
     sizeof(bwd_shared<DIM, GENERAL>),                                                             \
     (const void *)attn_bwd<T, DIM, GENERAL>}

#define VARIANTS(T)                                                                                \
    VARIANT(T, 64, false), VARIANT(T, 128, false), VARIANT(T, 192, false), VARIANT(T, 256, false), \
        VARIANT(T, 64, true), VARIANT(T, 128, true), VARIANT(T, 256, true)

const attn_variant attn_bwd_sm90_variants[] = {VARIANTS(TFAN_BF16), VARIANTS(TFAN_F16), {}};
