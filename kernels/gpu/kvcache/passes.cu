/* The kernels before and after attention over a cache. */
#include <float.h>

#include "gpu/common/scan.cuh"
#include "gpu/ptx/math.cuh"
#include "gpu/ptx/memory.cuh"
#include "kernels.h"

enum { THREADS = CACHE_PASS_THREADS, LEAST_SPLIT_TILES = 2, MOST_TILES = 1 << 30 };

DEVICE_FN int64_t warp_number(unsigned block) {
    return (int64_t)block * (THREADS / LANES) + warp_index();
}

/* All loads go first, so that none waits behind a store. */
DEVICE_FN void run_move(const tfan_kvcache_params *p, row_move move) {
    enum { RUN = TFAN_KVCACHE_MAX_DIM / 2 / LANES };
    const tfan_kvcache_rotation *rotation = &p->rotation;
    const auto column = [&](int pair, int which) {
        return pair_column(rotation->interleaved, move.pairs, pair, which);
    };
    float turns[RUN][2], values[RUN][2];
    uint32_t words[RUN];
    UNROLL for (int i = 0, pair = lane_index(); i < RUN; i++, pair += LANES) {
        if (pair < move.width / 2) words[i] = ((const uint32_t *)move.from)[pair];
        UNROLL for (int which = 0; which < 2 && pair < move.pairs; which++) {
            const void *table = which ? rotation->sin : rotation->cos;
            turns[i][which] =
                load_element(element_at(table, rotation->dtype, move.entry), rotation->dtype, pair);
            values[i][which] = load_element(move.from, p->dtype, column(pair, which));
        }
    }
    UNROLL for (int i = 0, pair = lane_index(); i < RUN && move.to; i++, pair += LANES) {
        if (pair < move.pairs) {
            const rope_turn turn = turn_by(turns[i][0], turns[i][1]);
            UNROLL for (int which = 0; which < 2; which++)
                store_element(move.to, p->dtype, column(pair, which),
                              turned(&turn, which, values[i][0], values[i][1]));
        } else if (pair < move.width / 2) {
            ((uint32_t *)move.to)[pair] = words[i];
        }
    }
}

/* A thread takes a run of sequences. */
DEVICE_FN void plan_splits(const kvcache_args *a) {
    const int batch = (int)a->p.batch, run = (batch + THREADS - 1) / THREADS;
    const int first = min((int)threadIdx.x * run, batch), end = min(first + run, batch);
    const auto tiles_of = [&](const cached_sequence &s) {
        return (s.band.seq_k + a->key_tile - 1) / a->key_tile;
    };
    int own_tiles = 0;
    for (int b = first; b < end; b++)
        own_tiles = min(own_tiles + tiles_of(cached_sequence_of(&a->p, b)), (int)MOST_TILES);
    const int64_t all_tiles = max(scan_block<THREADS>(own_tiles, MOST_TILES).total, 1u);

    const auto splits_of = [&](const cached_sequence &s) {
        const int64_t tiles = tiles_of(s);
        const int64_t share =
            1 + (all_tiles < MOST_TILES ? tiles * a->spare_splits / all_tiles : 0);
        const int64_t most = a->p.max_splits ? a->p.max_splits : share;
        return (int)max_i64(min_i64(min_i64(share, most), tiles / LEAST_SPLIT_TILES), 1);
    };
    int splits = 0;
    for (int b = first; b < end; b++) splits += splits_of(cached_sequence_of(&a->p, b));
    splits = (int)scan_block<THREADS>(splits, MOST_TILES).before;
    for (int b = first; b < end; b++) {
        const cached_sequence s = cached_sequence_of(&a->p, b);
        a->lengths[b] = s.first + s.band.seq_k;
        a->first_splits[b + 1] = splits += splits_of(s);
    }
    if (threadIdx.x == 0) a->first_splits[0] = 0;
}

static __global__ void __launch_bounds__(THREADS) kvcache_prepare(KERNEL_ARGS(kvcache_args) a) {
    pdl_wait();
    pdl_launch_dependents();
    if (blockIdx.x == 0) {
        if (a.first_splits) plan_splits(&a);
        return;
    }
    const int64_t number = warp_number(blockIdx.x - 1), query = number - new_rows(&a.p);
    if (query < turned_queries(&a.p))
        run_move(&a.p,
                 query < 0 ? new_row_move(&a.p, number) : query_move(&a.p, query, a.queries.data));
}

/* Takes sums whose weights are relative to `*top` to a larger one. */
DEVICE_FN void raise_top(float (&sums)[5], float *top, float larger) {
    const float decay = fast_exp2((*top - larger) * LOG2_E);
    UNROLL for (float &sum : sums)
        sum *= decay;
    *top = larger;
}

/* Lanes lie as [ways][columns / 4], and each way takes its share of the splits. Few splits take one
 * way, and so fewer warps. */
static __global__ void __launch_bounds__(THREADS) kvcache_merge(KERNEL_ARGS(kvcache_args) a) {
    enum { WAY_LANES = MERGE_COLUMNS / 4, IN_FLIGHT = 8 };
    const tfan_kvcache_params *p = &a.p;
    const int64_t rows = p->seq_q * p->heads, number = warp_number(blockIdx.x), row = number % rows;
    const int64_t b = number / rows % p->batch,
                  slab = ceil_div(p->dim_v, MERGE_COLUMNS) - 1 - number / rows / p->batch;
    const int64_t query = row / p->heads, head = row % p->heads;
    /* Later slabs are mostly idle. They come first, and so leave while attention still runs. One
     * warp has to stay, for the next kernel's wait. */
    if (!a.spare_splits || number == 0) pdl_wait();
    pdl_launch_dependents();
    const volatile int32_t *plan = a.first_splits;
    const int first = plan[b], splits = plan[b + 1] - first;
    const int way_lanes = splits > IN_FLIGHT ? (int)WAY_LANES : (int)LANES,
              ways = LANES / way_lanes;
    if (slab < 0 || slab * way_lanes * 4 >= p->dim_v || (splits == 1 && a.spare_splits)) return;
    const int column = ((int)slab * way_lanes + lane_index() % way_lanes) * 4;
    pdl_wait();

    /* Without splits it is here for the faults that attention's own kernels know nothing of. */
    if (!a.spare_splits && cached_sequence_of(p, (int)b).fault == SEQUENCE_FITS) return;
    float top = -FLT_MAX,
          sums[5] = {a.spare_splits ? 0 : NAN}; /* of the weights, and then the columns */
    const int64_t read_column = min_i64(column, p->dim_v - 4);
    for (int done = lane_index() / way_lanes; a.spare_splits && done < splits;
         done += IN_FLIGHT * ways) {
        float lse[IN_FLIGHT], larger = top;
        float4 parts[IN_FLIGHT];
        UNROLL for (int i = 0; i < IN_FLIGHT; i++) {
            const int64_t at = (first + min(done + i * ways, splits - 1)) * rows + row;
            lse[i] = a.partial_lse[at];
            parts[i] = *(const float4 *)(a.partial_out + at * p->dim_v + read_column);
        }
        UNROLL for (int i = 0; i < IN_FLIGHT; i++)
            larger = fmaxf(larger, lse[i]);
        raise_top(sums, &top, larger);
        UNROLL for (int i = 0; i < IN_FLIGHT; i++) {
            const float weight = fast_exp2((lse[i] - top) * LOG2_E);
            const float terms[] = {1, parts[i].x, parts[i].y, parts[i].z, parts[i].w};
            UNROLL for (int j = 0; j < 5 && done + i * ways < splits; j++)
                sums[j] = fmaf(weight, terms[j], sums[j]);
        }
    }
    if (ways > 1) {
        raise_top(sums, &top, warp_reduction<MAX>(top));
        reduce_lanes<SUM, WAY_LANES>(sums, ways);
    }

    if (lane_index() >= way_lanes || column >= p->dim_v) return;
    void *out = head_row(&p->out, p->dtype, b, query, head);
    const float factor = sums[0] == 0 ? 0 : fast_reciprocal(sums[0]);
    UNROLL for (int i = 0; i < 4; i++)
        store_element(out, p->dtype, column + i, sums[1 + i] * factor);
    if (column == 0)
        p->lse[(b * p->heads + head) * p->seq_q + query] = fmaf(fast_log2(sums[0]), LN_2, top);
}

const void *const kvcache_prepare_kernel = (const void *)kvcache_prepare;
const void *const kvcache_merge_kernel = (const void *)kvcache_merge;
