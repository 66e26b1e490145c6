/* A producer thread's way through a schedule; see schedule.h. */
#pragma once

#include "gpu/ptx/compiler.cuh"
#include "schedule.h"

/* Kept in shared memory: the producer has few registers, and needs this only between tiles. */
typedef struct __attribute__((aligned(16))) {
    attn_sequence sequence;
    int head, rank, tiles; /* the head is one of the sequence's, and has this many tiles */
    int unit, second_rank; /* negative before the first unit, and for no second tile */
    bool is_second;        /* of its unit */
} schedule_cursor;

DEVICE_FN void schedule_begin(schedule_cursor *cursor) { cursor->unit = cursor->second_rank = -1; }

DEVICE_FN int take_unit(const tile_schedule *s, int last_unit) {
    if (s->in_order) return atomicAdd(s->units_taken, 1);
    if (last_unit < 0) return (int)blockIdx.x;
    return s->blocks + (s->units_taken ? atomicAdd(s->units_taken, 1) : last_unit);
}

/* Returns the head. It serves EVEN too, where no head trails and none has a mirror. */
DEVICE_FN int place_paired(const tile_schedule *s, int unit, schedule_cursor *cursor) {
    const int trailing_unit = unit - s->leading_heads * s->units_per_leading_head;
    const bool trails = trailing_unit >= 0;
    const unsigned number = trails ? trailing_unit : unit;
    const unsigned divisor = trails ? s->trailing_heads : s->units_per_leading_head;
    const int quotient = (int)(number / divisor), remainder = (int)(number % divisor);
    const int mirror = s->tiles - 1 - remainder;
    cursor->rank = trails ? quotient : remainder;
    if (!trails && mirror >= s->units_per_leading_head) cursor->second_rank = mirror;
    return trails ? s->leading_heads + remainder : quotient;
}

/* False when no tile is left. The tiles have TILE_ROWS keys, or queries. `take` acts as take_unit.
 */
template <int TILE_ROWS, bool OF_KEYS, bool GENERAL, typename Take>
DEVICE_FN bool schedule_advance(const tile_schedule *s, const attn_batch *batch,
                                schedule_cursor *cursor, Take take) {
    compiler_fence();
    cursor->is_second = cursor->second_rank >= 0;
    if (cursor->is_second) {
        cursor->rank = cursor->second_rank;
        cursor->second_rank = -1;
        return true;
    }
    const int unit = cursor->unit = take(s, cursor->unit);
    if (unit >= s->units) return false;
    if (s->order == ORDER_PACKED) {
        const packed_slot *slot = &s->slots[(unsigned)unit / s->heads];
        const int first_slot = slot->first_slot;
        cursor->sequence = slot->sequence;
        if (first_slot < 0) return false;
        compiler_fence();
        cursor->tiles = tiles_in_room(
            OF_KEYS ? cursor->sequence.keys.room : cursor->sequence.queries.room, TILE_ROWS);
        cursor->head = place_ranked(unit - first_slot * s->heads, s->heads, cursor->tiles,
                                    s->section_tiles, &cursor->rank);
        return true;
    }
    const unsigned abreast = GENERAL ? s->abreast : 1, place = unit / abreast;
    const unsigned head = s->order == ORDER_RANKED ? place_ranked(place, s->leading_heads, s->tiles,
                                                                  s->section_tiles, &cursor->rank)
                                                   : place_paired(s, (int)place, cursor);
    cursor->tiles = s->tiles;
    cursor->head = (int)(head % s->heads);
    cursor->sequence = sequence_of(batch, (int)(head / s->heads * abreast + unit % abreast));
    return true;
}
