/* How the threads of a resident kernel find, load and store their packets of a row.
 *
 * A thread has few elements, so an instruction spent on addresses costs as much as one spent on
 * them. Row numbers and strides therefore have 32 bits here; the launcher sees to that. */
#pragma once

#include "team.cuh"

/* Blocks on an SM, for a kernel that holds one operand: two, unless fp32 rows leave no room. */
#define RESIDENT_BLOCKS(dtype, elements) ((dtype) == TFAN_F32 && (elements) > 16 ? 1 : 2)

/* Goes first in a kernel. One block with little to do ends sooner than the next kernel can be
 * launched and set up, so it lets that begin even before its own wait. The next kernel's wait lasts
 * until this one has ended, and so covers the one before. Larger grids would crowd each other. */
template <int ELEMENTS> DEVICE_FN void pdl_launch_dependents_early() {
    if (ELEMENTS == 8 && gridDim.x == 1) pdl_launch_dependents();
}

/* A thread's share of a row. Its packet number `item` is `item * step` columns after its first. */
typedef struct {
    uint32_t inner, middle, outer; /* as in row_index */
    uint32_t column, step;
    int left; /* columns from `column` to the row's end; not positive past the last row */
} row_share;

/* Of a vector, which has one element for each column. */
template <int N> DEVICE_FN row_share share_of_vector(const row_team *team, int cols) {
    return {0, 0, 0, (uint32_t)team->rank * N, (uint32_t)team->size * N, cols - team->rank * N};
}

/* The columns of a vector's `share`, in row `number`. */
DEVICE_FN row_share share_in_row(row_share share, const tfan_row_shape *shape, uint32_t number) {
    if (number >= (uint32_t)shape->rows) share.left = 0;
    share.inner = number;
    if ((uint32_t)shape->fold[0] != 0) {
        const row_index index = unfold_row(shape, number);
        share.inner = (uint32_t)index.inner;
        share.middle = index.middle;
        share.outer = index.outer;
    }
    return share;
}

template <int N>
DEVICE_FN row_share share_of_row(const row_team *team, const tfan_row_shape *shape,
                                 uint32_t number) {
    return share_in_row(share_of_vector<N>(team, (int)shape->cols), shape, number);
}

DEVICE_FN bool has_packet(row_share share, int item) { return item * (int)share.step < share.left; }

/* Of the thread's first packet, in elements. */
DEVICE_FN int64_t share_offset(const tfan_rows *rows, row_share share) {
    return (int64_t)(share.column + (uint64_t)share.inner * (uint32_t)rows->stride[0] +
                     (uint64_t)share.middle * (uint32_t)rows->stride[1] +
                     (uint64_t)share.outer * (uint32_t)rows->stride[2]);
}

template <tfan_dtype T> DEVICE_FN void *share_start(const tfan_rows *rows, row_share share) {
    return opaque_address(element_at(rows->data, T, share_offset(rows, share)));
}

template <tfan_dtype T> DEVICE_FN void *share_start(const tfan_vector *vector, row_share share) {
    return opaque_address(element_at(vector->data, T, share.column));
}

/* The share_start of a vector whose dtype is known only at run time. */
DEVICE_FN void *vector_start(tfan_vector vector, row_share share) {
    return element_at(vector.data, vector.dtype, share.column);
}

/* `start` is a share_start. */
DEVICE_FN void *packet_at(const void *start, tfan_dtype dtype, row_share share, int item) {
    return (char *)start + (uint64_t)share.step * (uint32_t)(item * dtype_bytes(dtype));
}

template <tfan_dtype T, int N>
DEVICE_FN packet<T, N> load_item(const void *start, row_share share, int item) {
    return load_packet<T, N>(packet_at(start, T, share, item), 0, has_packet(share, item));
}

template <tfan_dtype T, int N>
DEVICE_FN void store_item(void *start, row_share share, int item, packet<T, N> stored) {
    store_packet(packet_at(start, T, share, item), 0, has_packet(share, item), stored);
}

template <tfan_dtype T, int ITEMS, int N>
DEVICE_FN void load_share(packet<T, N> (&packets)[ITEMS], const void *start, row_share share) {
    UNROLL for (int item = 0; item < ITEMS; item++)
        packets[item] = load_item<T, N>(start, share, item);
}

template <tfan_dtype T, int ITEMS, int N>
DEVICE_FN void store_share(void *start, row_share share, const float (&values)[ITEMS][N]) {
    UNROLL for (int item = 0; item < ITEMS; item++)
        store_item(start, share, item, rounded<T>(values[item]));
}

/* `start` is a vector_start. */
template <int ITEMS, int N>
DEVICE_FN void store_vector_share(void *start, tfan_dtype dtype, row_share share,
                                  const float (&values)[ITEMS][N]) {
    if (dtype == TFAN_BF16) return store_share<TFAN_BF16>(start, share, values);
    if (dtype == TFAN_F32) return store_share<TFAN_F32>(start, share, values);
    store_share<TFAN_F16>(start, share, values);
}

template <tfan_dtype T, int ITEMS>
DEVICE_FN void prefetch_share(const tfan_rows *rows, row_share share) {
    const void *start = share_start<T>(rows, share);
    UNROLL for (int item = 0; item < ITEMS; item++) {
        if (has_packet(share, item)) prefetch_to_l2(packet_at(start, T, share, item));
    }
}

/* The `asker`, a thread of the block's first team, asks L2 for the block's part of the rows that
 * lie `rows_ahead` after its own, which start at `first`. The rows of a block with several teams
 * are dense. */
template <tfan_dtype T, int ELEMENTS>
DEVICE_FN void prefetch_ahead(const tfan_rows *rows, const tfan_row_shape *shape,
                              const row_team *team, const row_plan *plan, uint32_t first,
                              int asker = 0) {
    if (plan->rows_ahead == 0 || (int)threadIdx.x != asker) return;
    const uint32_t number = first + plan->rows_ahead;
    row_team start = *team;
    start.rank -= asker;
    const row_share share = share_of_row<ELEMENTS>(&start, shape, number);
    if (share.left <= 0) return;
    const uint32_t count = min(team->block_teams, (uint32_t)shape->rows - number);
    prefetch_bulk_to_l2(share_start<T>(rows, share),
                        min(count * share.left, blockDim.x * ELEMENTS) * dtype_bytes(T));
}
