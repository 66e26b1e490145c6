/* The kernels before and after attention over a cache. */
#include <float.h>

#include "gpu/common/reduce.cuh"
#include "gpu/ptx/math.cuh"
#include "gpu/ptx/memory.cuh"
#include "kernels.h"

enum { THREADS = CACHE_PASS_THREADS, LEAST_SPLIT_TILES = 2 };

DEVICE_FN int64_t warp_number(unsigned block) {
    return (int64_t)block * (THREADS / LANES) + warp_index();
}

DEVICE_FN void run_move(const tfan_kvcache_params *p, row_move move) {
    const tfan_kvcache_rotation *rotation = &p->rotation;
    const void *cosines = element_at(rotation->cos, rotation->dtype, move.pairs ? move.entry : 0);
    const void *sines = element_at(rotation->sin, rotation->dtype, move.pairs ? move.entry : 0);
    for (int pair = lane_index(); pair < move.pairs; pair += LANES) {
        const rope_turn turn = turn_by(load_element(cosines, rotation->dtype, pair),
                                       load_element(sines, rotation->dtype, pair));
        const int first = pair_column(rotation->interleaved, move.pairs, pair, 0);
        const int second = pair_column(rotation->interleaved, move.pairs, pair, 1);
        const float a = load_element(move.from, p->dtype, first);
        const float b = load_element(move.from, p->dtype, second);
        store_element(move.to, p->dtype, first, turned(&turn, 0, a, b));
        store_element(move.to, p->dtype, second, turned(&turn, 1, a, b));
    }
    for (int word = move.pairs + lane_index(); word < move.width / 2; word += LANES)
        ((uint32_t *)move.to)[word] = ((const uint32_t *)move.from)[word];
}

static __global__ void __launch_bounds__(THREADS) kvcache_append(
    KERNEL_ARGS(tfan_kvcache_params) p) {
    const int64_t number = warp_number(blockIdx.x);
    pdl_wait();
    pdl_launch_dependents();
    if (number >= new_rows(&p)) return;
    const row_move move = new_row_move(&p, number);
    if (move.to) run_move(&p, move);
}

/* The sum of the values of the threads before `end`. */
DEVICE_FN int64_t sum_of_threads(int64_t (&values)[THREADS], int64_t value, int end) {
    values[threadIdx.x] = value;
    __syncthreads();
    int64_t sum = 0;
    for (int thread = 0; thread < end; thread++) sum += values[thread];
    return sum;
}

/* A thread takes a run of sequences. */
DEVICE_FN void plan_splits(const kvcache_args *a) {
    __shared__ int64_t by_thread[2][THREADS];
    const int batch = (int)a->p.batch, run = (batch + THREADS - 1) / THREADS;
    const int first = min((int)threadIdx.x * run, batch), end = min(first + run, batch);
    const int busy = min(batch, (int)THREADS);

    int64_t own_tiles = 0;
    for (int b = first; b < end; b++) {
        const cached_sequence s = cached_sequence_of(&a->p, b);
        a->lengths[b] = s.first + s.band.seq_k;
        own_tiles += a->first_splits[b + 1] = (s.band.seq_k + a->key_tile - 1) / a->key_tile;
    }
    const int64_t all_tiles = max_i64(sum_of_threads(by_thread[0], own_tiles, busy), 1);

    int own_splits = 0;
    for (int b = first; b < end; b++) {
        const int64_t tiles = a->first_splits[b + 1];
        const int64_t share = 1 + tiles * a->spare_splits / all_tiles;
        const int64_t most = a->p.max_splits ? a->p.max_splits : share;
        own_splits += (int)max_i64(min_i64(min_i64(share, most), tiles / LEAST_SPLIT_TILES), 1);
        a->first_splits[b + 1] = own_splits;
    }
    const int earlier = (int)sum_of_threads(by_thread[1], own_splits, min((int)threadIdx.x, busy));
    for (int b = first; b < end; b++) a->first_splits[b + 1] += earlier;
    if (threadIdx.x == 0) a->first_splits[0] = 0;
}

static __global__ void __launch_bounds__(THREADS) kvcache_prepare(KERNEL_ARGS(kvcache_args) a) {
    pdl_wait();
    pdl_launch_dependents();
    if (blockIdx.x == 0) return plan_splits(&a);
    const int64_t number = warp_number(blockIdx.x - 1);
    if (number < turned_queries(&a.p)) run_move(&a.p, query_move(&a.p, number, a.queries.data));
}

/* Lanes lie as [ways][columns / 4], and each way takes its share of the splits. */
static __global__ void __launch_bounds__(THREADS) kvcache_merge(KERNEL_ARGS(kvcache_args) a) {
    enum { WAY_LANES = MERGE_COLUMNS / 4, WAYS = LANES / WAY_LANES };
    const tfan_kvcache_params *p = &a.p;
    const int64_t slabs = ceil_div(p->dim_v, MERGE_COLUMNS), rows = p->seq_q * p->heads;
    const int64_t number = warp_number(blockIdx.x), row = number / slabs % rows;
    const int64_t b = number / slabs / rows, query = row / p->heads, head = row % p->heads;
    const int column = (int)(number % slabs) * MERGE_COLUMNS + lane_index() % WAY_LANES * 4;
    pdl_wait();
    pdl_launch_dependents();
    if (b >= p->batch) return;

    const bool is_spoilt = cached_sequence_of(p, (int)b).fault != SEQUENCE_FITS;
    const int first = a.first_splits[b], end = is_spoilt ? first : a.first_splits[b + 1];
    if (end == first + 1) return;
    float top = -FLT_MAX;
    for (int split = first + lane_index(); split < end; split += LANES)
        top = fmaxf(top, a.partial_lse[split * rows + row]);
    top = warp_reduction<MAX>(top);

    float sums[5] = {is_spoilt ? NAN : 0}; /* of the weights, and then the columns */
    const int64_t read_column = min_i64(column, p->dim_v - 4);
#pragma unroll 8
    for (int split = first + lane_index() / WAY_LANES; split < end; split += WAYS) {
        const int64_t at = split * rows + row;
        const float weight = fast_exp2((a.partial_lse[at] - top) * LOG2_E);
        const float4 part = *(const float4 *)(a.partial_out + at * p->dim_v + read_column);
        const float terms[] = {1, part.x, part.y, part.z, part.w};
        UNROLL for (int i = 0; i < 5; i++)
            sums[i] = fmaf(weight, terms[i], sums[i]);
    }
    reduce_lanes<SUM, WAY_LANES>(sums, WAYS);

    if (lane_index() >= WAY_LANES || column >= p->dim_v) return;
    void *out = head_row(&p->out, p->dtype, b, query, head);
    const float factor = sums[0] == 0 ? 0 : fast_reciprocal(sums[0]);
    UNROLL for (int i = 0; i < 4; i++)
        store_element(out, p->dtype, column + i, sums[1 + i] * factor);
    if (column == 0)
        p->lse[(b * p->heads + head) * p->seq_q + query] = fmaf(fast_log2(sums[0]), LN_2, top);
}

const void *const kvcache_append_kernel = (const void *)kvcache_append;
const void *const kvcache_prepare_kernel = (const void *)kvcache_prepare;
const void *const kvcache_merge_kernel = (const void *)kvcache_merge;
