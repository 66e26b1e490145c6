/* Marks which tiles of a mask show some key, and which hide some. */
#include "gpu/ptx/memory.cuh"
#include "marks.cuh"
#include "passes.h"

DEVICE_FN void note_bytes(mark_word *seen, uint32_t bytes) {
    seen->shown |= bytes;
    seen->holed |= bytes_set(bytes) ^ 0x01010101u;
}

/* The warp reads `rows` by `columns` bytes. */
DEVICE_FN void scan_tile(mark_word *seen, const attn_mark_args *a, const uint8_t *first, int rows,
                         int columns) {
    const int lane = lane_index();
    const int64_t row_stride = a->mask.query_stride;
    const int chunks = a->reads_chunks ? columns / 16 : 0;
    if (lane % 8 < chunks) {
#pragma unroll 8
        for (int row = lane / 8; row < rows; row += LANES / 8) {
            const uint4 chunk = ((const uint4 *)(first + row * row_stride))[lane % 8];
            note_bytes(seen, chunk.x);
            note_bytes(seen, chunk.y);
            note_bytes(seen, chunk.z);
            note_bytes(seen, chunk.w);
        }
    }
    for (int column = 16 * chunks + lane; column < columns; column += LANES) {
#pragma unroll 16
        for (int row = 0; row < rows; row++)
            note_bytes(seen, first[row * row_stride + column * a->mask.key_stride] * 0x01010101u);
    }
}

DEVICE_FN void set_marks(const tile_marks *marks, int batch, int head, int line, int tile,
                         bool shown, bool holed) {
    if (!marks->words) return;
    mark_word *word = mark_line(marks, batch, head, line) + tile / 32;
    if (shown) atomicOr(&word->shown, 1u << tile % 32);
    if (holed) atomicOr(&word->holed, 1u << tile % 32);
}

/* A warp takes one tile, of at most 128 keys. */
static __global__ void __launch_bounds__(PASS_THREADS) attn_mark(KERNEL_ARGS(attn_mark_args) a) {
    const int key_tiles = tiles_in_room(a.seq_k, a.key_tile);
    const int query_tiles = tiles_in_room(a.seq_q, a.query_tile);
    const int64_t tile = (int64_t)blockIdx.x * (PASS_THREADS / LANES) + threadIdx.x / LANES;
    const int64_t line = tile / key_tiles;
    const int key_tile = (int)(tile % key_tiles), query_tile = (int)(line % query_tiles);
    const int flat_head = (int)(line / query_tiles);
    const int batch = flat_head / a.head_groups, group = flat_head % a.head_groups;
    const int query = query_tile * a.query_tile, key = key_tile * a.key_tile;
    pdl_wait();
    pdl_launch_dependents();
    if (tile >= a.tiles) return;

    mark_word seen = {0, 0};
    for (int head = group * a.tile_heads; head < (group + 1) * a.tile_heads; head++)
        scan_tile(&seen, &a,
                  (const uint8_t *)a.mask.data +
                      attn_matrix_offset(&a.mask, batch, head, query, key),
                  a.mask.query_stride ? min(a.query_tile, a.seq_q - query) : 1,
                  a.mask.key_stride ? min(a.key_tile, a.seq_k - key) : 1);
    const bool shown = any_lane(seen.shown), holed = any_lane(seen.holed);
    if (threadIdx.x % LANES != 0) return;
    set_marks(&a.by_query, batch, group, query_tile, key_tile, shown, holed);
    set_marks(&a.by_key, batch, group, key_tile, query_tile, shown, holed);
}

const void *const attn_mark_kernel = (const void *)attn_mark;
