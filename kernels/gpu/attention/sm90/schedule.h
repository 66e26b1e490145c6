/* The order in which a persistent grid takes the tiles of all heads. Blocks take numbered units,
 * from a counter if there is one. A head's tiles have ranks, and cost less as the rank rises.
 *
 * EVEN. All tiles cost the same: a unit is one tile, and blocks stride through them.
 *
 * PAIRED. Heads are taken one after another, so that their operands stay in L2, in units that pair
 * a long tile with a short one, so that blocks keep in step. The last heads, about one pair for
 * each block, go unpaired and longest first, which lets all blocks finish together.
 *
 * RANKED. All heads go as those last ones do, in sections. The size of a section sets how long
 * after a tile the next of its head starts: too long, and their common operands have left L2.
 *
 * PACKED. Sequences go longest first, and each is RANKED. Only the device knows their lengths, so a
 * kernel lists them ahead (plan.cu).
 *
 * Sequences that share a bias may go `abreast`: each unit of the above is then that many
 * neighbouring ones, which take the same tile in different sequences and meet in L2. */
#pragma once

#include "gpu/attention/tile_order.h"

typedef enum { ORDER_EVEN, ORDER_PAIRED, ORDER_RANKED, ORDER_PACKED } tile_order;

/* A packed sequence has one slot for each of its tiles, and a slot stands for a unit in each head.
 */
typedef struct __attribute__((aligned(16))) {
    attn_sequence sequence;
    int first_slot; /* of the sequence; negative after the last */
} packed_slot;

typedef struct {
    tile_order order;
    /* Even a block's first unit comes from the counter. All lower units have then been taken by
     * blocks that are running, so a unit may wait for them. */
    bool in_order;
    int *units_taken; /* starts at 0; NULL to stride */
    packed_slot *slots;
    int blocks;        /* the grid has this many, or one for each unit if that is fewer */
    int units;         /* PACKED: at most */
    int heads;         /* in one sequence */
    int tiles;         /* in one head; PACKED: the number of slots */
    int section_tiles; /* at least, in a section of heads that are not paired */
    int leading_heads, units_per_leading_head, trailing_heads;
    int abreast; /* divides the batch; above 1 only for general variants */
} tile_schedule;

/* For PAIRED. */
SHARED_FN void set_trailing_heads(tile_schedule *s, int count) {
    const int all_heads = s->leading_heads + s->trailing_heads;
    s->trailing_heads = count < all_heads ? count : all_heads;
    s->leading_heads = all_heads - s->trailing_heads;
    s->units =
        (s->leading_heads * s->units_per_leading_head + s->trailing_heads * s->tiles) * s->abreast;
}

/* batch * heads * tiles is below 2^29. A packed batch counts as one. */
SHARED_FN tile_schedule plan_schedule(tile_order order, int batch, int abreast, int heads,
                                      int tiles, int blocks) {
    const int all_heads = batch / abreast * heads;
    tile_schedule s = {order,
                       order >= ORDER_RANKED,
                       NULL,
                       NULL,
                       blocks,
                       all_heads * tiles * abreast,
                       heads,
                       tiles,
                       (int)ceil_div(2 * (int64_t)blocks, abreast),
                       all_heads,
                       tiles,
                       0,
                       abreast};
    if (order == ORDER_PAIRED && s.units > 0) {
        s.units_per_leading_head = (tiles + 1) / 2;
        set_trailing_heads(&s, (int)section_heads(s.section_tiles, all_heads, tiles));
    }
    return s;
}

/* For EVEN and PAIRED, with none abreast. Trailing heads count as starting together. */
SHARED_FN int first_unit_of(const tile_schedule *s, int head) {
    return (head < s->leading_heads ? head : s->leading_heads) * s->units_per_leading_head;
}

SHARED_FN bool schedule_needs_counter(const tile_schedule *s) {
    return s->in_order || (s->order == ORDER_PAIRED && s->units > s->blocks);
}
