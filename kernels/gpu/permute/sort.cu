/* A stable counting sort in three launches: count each segment's routes by bin, sum each bin's
 * counts over the segments, and place the routes. No block waits for another. */
#include "gpu/common/scan.cuh"
#include "kernels.h"

static __global__ void __launch_bounds__(PERMUTE_THREADS) prefix_sum(
    KERNEL_ARGS(prefix_sum_args) a) {
    enum { ITEMS = 4 };
    const uint32_t limit = a.limit;
    const tfan_indices own_sizes = {(const int32_t *)a.sizes.data + blockIdx.x, a.sizes.is_int64,
                                    a.sizes.stride};
    pdl_wait();
    pdl_launch_dependents();
    uint32_t carried = 0;
    for (int tile = 0; tile <= a.count; tile += ITEMS * PERMUTE_THREADS) {
        const int first = tile + ITEMS * (int)threadIdx.x;
        uint32_t sizes[ITEMS], own = 0;
        UNROLL for (int i = 0; i < ITEMS; i++) {
            /* Elements past the last repeat it, and are in no sum that is written. */
            const int64_t size = index_at(&own_sizes, min(first + i, a.count - 1));
            sizes[i] = (uint32_t)min_i64(max_i64(size, 0), limit);
            own = min(own + sizes[i], limit);
        }
        const scanned in_tile = scan_block<PERMUTE_THREADS>(own, limit);
        uint32_t sum = min(carried + in_tile.before, limit);
        UNROLL for (int i = 0; i < ITEMS; i++) {
            if (first + i <= a.count) a.sums[(first + i) * gridDim.x + blockIdx.x] = (int)sum;
            sum = min(sum + sizes[i], limit);
        }
        carried = min(carried + in_tile.total, limit);
    }
}

/* ---- Routes. A batch is SORT_ITEMS runs of them, with one for each lane. ---- */

enum { BATCH = SORT_ITEMS * LANES };

DEVICE_FN int segment_end(const sort_args &a) {
    return min(((int)blockIdx.x + 1) * a.segment, (int)(a.p.tokens * a.p.top_k));
}

DEVICE_FN int number_of_item(int batch, int item) { return batch + item * LANES + lane_index(); }

/* Lanes past the end repeat the last route. */
DEVICE_FN void load_bins(int (&bins)[SORT_ITEMS], const sort_args &a, int batch) {
    UNROLL for (int i = 0; i < SORT_ITEMS; i++)
        bins[i] = bin_of_route(&a.p, min(number_of_item(batch, i), segment_end(a) - 1));
}

static __global__ void __launch_bounds__(LANES) count_routes(KERNEL_ARGS(sort_args) a) {
    int *counts = (int *)block_shared_memory();
    const int bin_count = (int)a.p.expert_count + 1, end = segment_end(a);
    NO_UNROLL for (int bin = lane_index(); bin < bin_count; bin += LANES)
        counts[bin] = 0;
    __syncthreads();
    pdl_wait();
    pdl_launch_dependents();
    for (int batch = (int)blockIdx.x * a.segment; batch < end; batch += BATCH) {
        int bins[SORT_ITEMS];
        load_bins(bins, a, batch);
        UNROLL for (int i = 0; i < SORT_ITEMS; i++)
            if (number_of_item(batch, i) < end) atomicAdd(&counts[bins[i]], 1);
    }
    __syncthreads();
    NO_UNROLL for (int bin = lane_index(); bin < bin_count; bin += LANES)
        a.counts[blockIdx.x * bin_count + bin] = counts[bin];
}

/* Finds the segment's first row in each bin. The first segment's are the offsets. */
DEVICE_FN void find_first_rows(int *rows, const sort_args &a) {
    const int bin_count = (int)a.p.expert_count + 1;
    uint32_t carried = 0;
    NO_UNROLL for (int batch = 0; batch < bin_count; batch += BATCH) {
        uint32_t totals[SORT_ITEMS], earlier[SORT_ITEMS];
        UNROLL for (int i = 0; i < SORT_ITEMS; i++) {
            const int bin = min(number_of_item(batch, i), bin_count - 1);
            totals[i] = a.counts[gridDim.x * bin_count + bin];
            earlier[i] = a.counts[blockIdx.x * bin_count + bin];
        }
        __syncthreads(); /* or ptxas would wait for some of those loads before it starts others */
        UNROLL for (int i = 0; i < SORT_ITEMS; i++) {
            const int bin = number_of_item(batch, i);
            const scanned sums = scan_warp(totals[i], UINT32_MAX);
            if (bin < bin_count) rows[bin] = (int)(carried + sums.before + earlier[i]);
            carried += sums.total;
        }
    }
    if (blockIdx.x > 0) return;
    NO_UNROLL for (int bin = lane_index(); bin < bin_count; bin += LANES)
        a.p.offsets[bin] = rows[bin];
}

/* For each item, the lanes that have the same bin: one vote for each of the bins' bits. */
DEVICE_FN void find_peers(lane_set (&peers)[SORT_ITEMS], const int (&bins)[SORT_ITEMS], int last) {
    UNROLL for (lane_set &lanes : peers)
        lanes = ~(lane_set)0;
    NO_UNROLL for (int bit = 1; bit <= last; bit *= 2) {
        UNROLL for (int i = 0; i < SORT_ITEMS; i++) {
            const lane_set with_bit = lanes_with(bins[i] & bit);
            peers[i] &= bins[i] & bit ? with_bit : ~with_bit;
        }
    }
}

static __global__ void __launch_bounds__(LANES) place_routes(KERNEL_ARGS(sort_args) a) {
    int *next_rows = (int *)block_shared_memory();
    const int first = (int)blockIdx.x * a.segment, end = segment_end(a);
    const lane_set lower_lanes = ((lane_set)1 << lane_index()) - 1;
    pdl_wait();
    pdl_launch_dependents();
    for (int batch = first; batch < end; batch += BATCH) {
        int bins[SORT_ITEMS];
        float weights[SORT_ITEMS];
        lane_set peers[SORT_ITEMS];
        load_bins(bins, a, batch);
        UNROLL for (int i = 0; i < SORT_ITEMS; i++)
            weights[i] = weight_of_route(&a.p, min(number_of_item(batch, i), end - 1));
        if (batch == first) find_first_rows(next_rows, a); /* while those loads are on their way */
        find_peers(peers, bins, (int)a.p.expert_count);
        UNROLL for (int i = 0; i < SORT_ITEMS; i++) {
            __syncthreads();
            const int row = next_rows[bins[i]] + count_lanes(peers[i] & lower_lanes);
            __syncthreads();
            if (peers[i] >> lane_index() == 1) next_rows[bins[i]] = row + 1; /* the last peer */
            const int route = number_of_item(batch, i);
            if (route < end) place_route(&a.p, route, bins[i], weights[i], row);
        }
    }
}

const void *const prefix_sum_kernel = (const void *)prefix_sum;
const void *const count_routes_kernel = (const void *)count_routes;
const void *const place_routes_kernel = (const void *)place_routes;
