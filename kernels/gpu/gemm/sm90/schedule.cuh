/* Which tiles a cluster makes. One warp of its first block finds them, and tells both blocks.
 *
 * A unit is two neighbouring tiles of a group, one for each block. Clusters take units from a
 * counter, so one that has long tiles, or that starts late, takes fewer. The warp goes through the
 * groups 32 at a time, and never back. Ragged in K, it goes twice, and takes the large groups
 * first.
 */
#pragma once

#include "shared.cuh"

struct scheduler {
    uint32_t ticket; /* lane 0's: the next unit's number, less the number of clusters */
    int first_entry;
    uint32_t units_before;
};

DEVICE_FN uint32_t cluster_count() { return gridDim.x / GEMM_CLUSTER; }

DEVICE_FN scheduler start_schedule() { return {blockIdx.x / GEMM_CLUSTER - cluster_count(), 0, 0}; }

DEVICE_FN uint32_t tiles_along(int size, uint32_t tile) { return (size + tile - 1) / tile; }

/* Tiles go down and up within bands of 16, or for the last up to 31, so that the factors of those
 * in flight stay in L2. Neighbours then share b, or where they turn a. Gives the row and the
 * column. */
DEVICE_FN uint2 place_of_tile(uint32_t tile, uint32_t down, uint32_t across) {
    enum : uint32_t { BAND = 16 };
    const uint32_t last = max(down / BAND, 1u) - 1, band = min(tile / across / BAND, last);
    const uint32_t height = band == last ? down - band * BAND : BAND;
    const uint32_t within = tile - band * BAND * across, column = within / height;
    const uint32_t along = within - column * height;
    return make_uint2(band * BAND + (column % 2 ? height - 1 - along : along), column);
}

/* Even lanes get the first block's tile, and odd ones the second's. */
template <gemm_kind KIND>
DEVICE_FN gemm_tile tile_of_unit(const gemm_args *a, int group, row_span span, uint32_t unit) {
    const bool in_k = is_ragged_in_k<KIND>(a);
    const row_span rows = in_k ? row_span{0, a->m} : span;
    const row_span depth = in_k ? span : row_span{0, group < a->groups.count ? a->k : 0};
    const uint32_t down = tiles_along(rows.count, TILE_ROWS), last = down * a->tiles_across - 1;
    const uint32_t number = GEMM_CLUSTER * unit + lane_index() % GEMM_CLUSTER;
    const uint2 place = place_of_tile(min(number, last), down, a->tiles_across);
    const bool same_rows = shuffle_xor(place.x, 1) == place.x;
    const bool same_cols = shuffle_xor(place.y, 1) == place.y;
    const int shared = same_rows ? FACTOR_A : FACTOR_B, row = (int)place.x * TILE_ROWS;
    const bool is_gathered = same_rows && gathers<KIND>(a);
    return {.group = group,
            .row = rows.first + row,
            .col = (int)place.y * a->tile_cols,
            .rows = number > last ? 0 : min(rows.count - row, (int)TILE_ROWS),
            .steps = max((int)tiles_along(depth.count, STEP_DEPTH<KIND>), 1),
            .shared = same_rows != same_cols && !is_gathered ? shared : FACTORS,
            .depth = depth};
}

/* How many units a group has on the scheduler's first visit, or on its second. */
template <gemm_kind KIND>
DEVICE_FN uint32_t units_of_group(const gemm_args *a, row_span span, bool is_second_visit) {
    int rows = span.count;
    if (is_ragged_in_k<KIND>(a)) {
        const int64_t all = rows_of_group(&a->groups, a->k, (int)a->groups.count).first;
        const bool is_large = span.count * a->groups.count > 2 * all;
        rows = is_large == is_second_visit || (a->accumulates && span.count == 0) ? 0 : a->m;
    }
    return tiles_along((int)tiles_along(rows, TILE_ROWS) * a->tiles_across, GEMM_CLUSTER);
}

DEVICE_FN uint32_t sum_of_lanes_so_far(uint32_t value) {
    UNROLL for (int distance = 1; distance < LANES; distance *= 2) {
        const uint32_t earlier = __shfl_up_sync(~0u, value, distance);
        if (lane_index() >= distance) value += earlier;
    }
    return value;
}

template <gemm_kind KIND> DEVICE_FN gemm_tile next_tile(const gemm_args *a, scheduler *s) {
    const bool in_k = is_ragged_in_k<KIND>(a);
    const int groups = (int)a->groups.count, entries = groups + (in_k ? groups : a->zeros_rest);
    const uint32_t unit = uniform((int)s->ticket) + cluster_count();
    if (lane_index() == 0) s->ticket = atomicAdd(a->counter, 1);
    NO_UNROLL for (; s->first_entry < entries; s->first_entry += LANES) {
        const int entry = min(s->first_entry + lane_index(), entries - 1);
        const int group = in_k && entry >= groups ? entry - groups : entry;
        const row_span span = rows_of_group(&a->groups, in_k ? a->k : a->m, group);
        const uint32_t units = s->first_entry + lane_index() < entries
                                   ? units_of_group<KIND>(a, span, entry >= groups)
                                   : 0;
        const uint32_t end = s->units_before + sum_of_lanes_so_far(units);
        const uint32_t found = __ballot_sync(~0u, unit - (end - units) < units);
        const int lane = found ? __ffs((int)found) - 1 : LANES - 1;
        const auto taken = [&](auto value) { return __shfl_sync(~0u, value, lane); };
        if (found)
            return tile_of_unit<KIND>(a, taken(group), {taken(span.first), taken(span.count)},
                                      unit - taken(end - units));
        s->units_before = taken(end);
    }
    return {};
}

/* Each block's own producer tells its barrier to expect these bytes. */
template <gemm_kind KIND> DEVICE_FN void publish(gemm_tile tile, uint32_t number) {
    gemm_shared<KIND> *s = shared_of<KIND>();
    float4 halves[2];
    static_assert(sizeof halves == sizeof tile, "a tile goes in two stores");
    memcpy(halves, &tile, sizeof tile);
    UNROLL for (int i = 0; i < 2 && lane_index() < GEMM_CLUSTER; i++)
        st_async(lane_index(), (float4 *)&s->tiles[number % TILE_SLOTS] + i, halves[i],
                 &s->published[number % TILE_SLOTS]);
}
