/* The order in which a persistent grid takes the tiles of all heads. Blocks take numbered units.
 *
 * When all tiles cost the same, a unit is one tile and blocks stride through them.
 *
 * Under a causal mask the cost falls with a tile's rank. Heads are then taken one after another, so
 * that their operands stay in L2, in units that pair a long tile with a short one, so that blocks
 * keep in step. The last heads, about one pair for each block, go unpaired and longest first, which
 * lets all blocks finish together. */
#pragma once

#include "common.h"

typedef struct {
    int *units_taken; /* starts at 0; NULL to stride */
    int units;
    int tiles; /* in one head */
    int leading_heads, units_per_leading_head;
    int trailing_heads;
} tile_schedule;

typedef struct {
    int head, rank;
} scheduled_tile;

/* heads * tiles is below 2^30. */
SHARED_FN tile_schedule plan_schedule(int heads, int tiles, bool uneven, int blocks) {
    tile_schedule schedule = {NULL, heads * tiles, tiles, heads, tiles, 0};
    if (uneven && tiles > 1) {
        schedule.units_per_leading_head = (tiles + 1) / 2;
        schedule.trailing_heads = (int)min_i64(heads, ceil_div(2 * (int64_t)blocks, tiles));
        schedule.leading_heads = heads - schedule.trailing_heads;
        schedule.units = schedule.leading_heads * schedule.units_per_leading_head +
                         schedule.trailing_heads * tiles;
    }
    return schedule;
}

SHARED_FN bool schedule_needs_counter(const tile_schedule *s, int blocks) {
    return s->trailing_heads > 0 && s->units > blocks;
}

/* A unit's first tile, and the rank of its second in the same head: negative for none. */
SHARED_FN scheduled_tile first_tile_of_unit(const tile_schedule *s, int unit, int *second_rank) {
    const int trailing_unit = unit - s->leading_heads * s->units_per_leading_head;
    scheduled_tile tile;
    *second_rank = -1;
    if (trailing_unit >= 0) {
        tile.head = s->leading_heads + trailing_unit % s->trailing_heads;
        tile.rank = trailing_unit / s->trailing_heads;
    } else {
        tile.head = unit / s->units_per_leading_head;
        tile.rank = unit % s->units_per_leading_head;
        const int mirror = s->tiles - 1 - tile.rank;
        if (mirror >= s->units_per_leading_head) *second_rank = mirror;
    }
    return tile;
}

#ifdef __CUDACC__
typedef struct {
    scheduled_tile tile;
    int unit, second_rank;
} schedule_cursor;

/* The grid has at most one block for each unit, so every block has a first tile. */
static __device__ __forceinline__ schedule_cursor schedule_begin(const tile_schedule *s) {
    schedule_cursor cursor;
    cursor.unit = (int)blockIdx.x;
    cursor.tile = first_tile_of_unit(s, cursor.unit, &cursor.second_rank);
    return cursor;
}

/* One thread of the block calls this. False when no tile is left. */
static __device__ __forceinline__ bool schedule_advance(const tile_schedule *s,
                                                        schedule_cursor *cursor) {
    if (cursor->second_rank >= 0) {
        cursor->tile.rank = cursor->second_rank;
        cursor->second_rank = -1;
        return true;
    }
    cursor->unit = (int)gridDim.x + (s->units_taken ? atomicAdd(s->units_taken, 1) : cursor->unit);
    if (cursor->unit >= s->units) return false;
    cursor->tile = first_tile_of_unit(s, cursor->unit, &cursor->second_rank);
    return true;
}
#endif
