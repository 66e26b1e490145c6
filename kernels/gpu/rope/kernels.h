/* What RoPE's launcher and its kernels agree on.
 *
 * A team of lanes keeps one head, and so one gain and one weight gradient, through all its tokens.
 * A block has teams for `block_heads` heads of `block_tokens` tokens, and a team takes several such
 * tokens, its items, at once. Together they are a tile, whose turns the block works out once, into
 * shared memory. Only the blocks of the norm's backward, and of the element kernel, are persistent.
 */
#pragma once

#include "gpu/rows/kernels.h"
#include "shared/rope.h"

enum { ROPE_THREADS = 128 };

typedef struct {
    rope_pass pass;
    int team_log2, block_heads, block_tokens, items;
    int head_blocks; /* that share a tile; the grid is a multiple of it */
    /* A tile is a piece of one line of tokens. Lines run along the longer of batch and length. */
    bool along_batch;
    uint32_t lines, line_tokens, tiles;
    int token_threads; /* that work out one token's turns */
    /* Shared memory has that many turns, and then the staged items or [teams][dim] sums. */
    int turn_slots;
    float *partials[NORMED_PARTS]; /* [blocks][partial_row_stride], or NULL */
} rope_args;

/* One slot in nine is padding, so that lanes whose pairs are 4 or 8 apart read different banks. */
SHARED_FN int turn_slot(int pair) { return pair + (pair >> 3); }

typedef enum { ROPE_PLAIN, ROPE_NORM_FWD, ROPE_NORM_BWD, ROPE_KINDS } rope_kind;

/* In an item of the packet kernels: two of the source, and in the norm's backward two of x. */
#define ROPE_PACKETS(kind) ((kind) == ROPE_NORM_BWD ? 4 : 2)

/* By dtype and kind. */
EXTERN_C const void *const rope_packet_kernels[3][ROPE_KINDS];
/* For any dtype, kind, sizes and alignment. It has one item. */
EXTERN_C const void *const rope_element_kernel;
