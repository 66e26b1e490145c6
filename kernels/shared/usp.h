/* Where a rank's rows lie in sequences that are split among ranks, for every device. The terms are
 * those of tfan_usp_params. Offsets and lengths are clamped, so that any values give rows that
 * exist. */
#pragma once

#include "attention.h"
#include "philox.h"
#include "turbofan/usp.h"

/* How many pieces the ring cuts a sequence into. */
SHARED_FN int usp_pieces(const tfan_usp_params *p) { return p->ring_size * (p->zigzag ? 2 : 1); }

/* The queries, or the keys, of the unsplit call. */
typedef struct {
    tfan_attn_sequences sequences;
    int rows;
} usp_side;

SHARED_FN usp_side usp_side_of(const tfan_usp_params *p, bool of_keys) {
    const usp_side side = {of_keys ? p->whole.keys : p->whole.queries,
                           (int)(of_keys ? p->whole.seq_k : p->whole.seq_q)};
    return side;
}

/* A sequence within a block: its first row there, its real rows there, and its real rows in later
 * blocks. */
typedef struct {
    int offset, length, later;
} usp_share;

/* `range` is the block's held rows, and starts in `piece`. */
SHARED_FN usp_share usp_share_of(const tfan_usp_params *p, bool of_keys, int piece,
                                 tfan_range range, int sequence) {
    const usp_side side = usp_side_of(p, of_keys);
    const attn_span span = attn_span_of(&side.sequences, (int)p->whole.batch, side.rows, sequence);
    const int pieces = usp_pieces(p), piece_rows = side.rows / pieces;
    int offset = 0, room = (int)range.count;
    int position = piece * piece_rows + (piece_rows ? (int)(range.first % piece_rows) : 0);
    if (side.sequences.offsets && p->zigzag) {
        offset = span.start / pieces;
        room = span.room / pieces;
        position = piece * room;
    } else if (side.sequences.offsets) {
        const int start = span.start - position;
        offset = clamp_int(start, 0, piece_rows);
        room = clamp_int(start + span.room, 0, piece_rows) - offset;
        position = offset - start;
    }
    const int rest = clamp_int(span.length - position, 0, span.length);
    const usp_share share = {offset, clamp_int(rest, 0, room), clamp_int(rest - room, 0, rest)};
    return share;
}

typedef struct {
    tfan_usp_params p;
    tfan_usp_block block;
    tfan_usp_tables tables;
} usp_describe_args;

SHARED_FN int64_t usp_table_entries(const usp_describe_args *a) {
    const tfan_attn_params *whole = &a->p.whole;
    return max_i64(whole->batch + 1, a->tables.seeds ? whole->batch * whole->heads : 0);
}

/* Writes entry `i` of each table that has one. Positions count back from a sequence's end, so a
 * block's shift is its later queries minus its later keys. Dropout counts from the block's start,
 * so each block has seeds of its own. */
SHARED_FN void usp_describe_entry(const usp_describe_args *a, int64_t i) {
    const tfan_attn_params *whole = &a->p.whole;
    const tfan_usp_block *b = &a->block;
    const tfan_usp_tables *t = &a->tables;
    if (t->seeds && i < whole->batch * whole->heads) {
        const random_words x = philox(whole->seeds[i], ~b->key_piece, ~b->query_piece);
        t->seeds[i] = (int64_t)((uint64_t)x.word[1] << 32 | x.word[0]);
    }
    if (i >= whole->batch + attn_is_packed(whole)) return;
    const usp_share q = usp_share_of(&a->p, false, b->query_piece, b->queries, (int)i);
    const usp_share k = usp_share_of(&a->p, true, b->key_piece, b->keys, (int)i);
    if (t->offsets_q) t->offsets_q[i] = q.offset;
    if (t->offsets_k) t->offsets_k[i] = k.offset;
    if (i == whole->batch) return;
    if (t->lengths_q) t->lengths_q[i] = q.length;
    if (t->lengths_k) t->lengths_k[i] = k.length;
    if (t->shifts) t->shifts[i] = q.later - k.later;
}

typedef struct {
    usp_side side;
    int batch, ulysses_size, ring_size;
    int held_rows;
    int32_t *order;
} usp_order_args;

/* Writes both entries of one row of the Ulysses group's zigzag shards. A shard has a front and a
 * back chunk of each sequence. Front chunks rise with the Ulysses rank, and back chunks fall. */
SHARED_FN void usp_order_row(const usp_order_args *a, int row) {
    const tfan_attn_sequences *s = &a->side.sequences;
    const int ranks = a->ulysses_size * a->ring_size, shard_rows = a->side.rows / ranks;
    const int rank = row / shard_rows, in_shard = row % shard_rows;
    attn_span span = {0, a->side.rows, 0};
    if (s->offsets)
        span = attn_span_of(s, a->batch, a->side.rows,
                            attn_sequence_at(s->offsets, a->batch, in_shard * ranks));

    const int chunk = clamp_int(span.room / (2 * ranks), 1, shard_rows);
    const int position = in_shard - span.start / ranks;
    const bool is_back = position >= chunk;
    const int piece_start = a->ring_size == 1
                                ? span.start + is_back * (span.room / 2)
                                : span.start / (2 * a->ring_size) + is_back * (a->held_rows / 2);
    const int in_piece = (is_back ? a->ulysses_size - 1 - rank : rank) * chunk + position % chunk;
    const int held = clamp_int(piece_start + in_piece, 0, a->held_rows - 1);
    a->order[held] = row;
    a->order[a->held_rows + row] = held;
}
