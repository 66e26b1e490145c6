/* The sequences of a batch, and where their tiles lie in scratch memory. */
#pragma once

#include "shared/attention.h"

/* The queries, or the keys. */
typedef struct {
    tfan_attn_sequences sequences;
    int count; /* of sequences */
    int rows;  /* the tensors' second dimension */
} batch_side;

typedef struct {
    batch_side queries, keys;
    attn_window window;
    const int32_t *shifts; /* optional */
} attn_batch;

typedef struct {
    int index;
    attn_span queries, keys;
} attn_sequence;

SHARED_FN attn_span side_span(const batch_side *side, int sequence) {
    return attn_span_of(&side->sequences, side->count, side->rows, sequence);
}

SHARED_FN attn_sequence sequence_of(const attn_batch *batch, int index) {
    const attn_sequence sequence = {index, side_span(&batch->queries, index),
                                    side_span(&batch->keys, index)};
    return sequence;
}

SHARED_FN attn_band band_of(const attn_batch *batch, const attn_sequence *s) {
    return band_shifted(attn_band_of(batch->window, s->queries.length, s->keys.length),
                        attn_shift_of(batch->shifts, s->index, s->queries.length));
}

/* The most real queries and keys, together, of a sequence that a short variant takes. */
enum { SHORT_ROWS = 256 };

SHARED_FN bool is_short(const attn_sequence *s) {
    return s->queries.length + s->keys.length <= SHORT_ROWS;
}

/* A sequence's coordinate in the tensors' first dimension. */
SHARED_FN int tensor_batch(const attn_batch *batch, int sequence) {
    return batch->queries.sequences.offsets ? 0 : sequence;
}

/* Whether a tile can run past its sequence's end and still be inside the tensor. */
SHARED_FN bool is_ragged(const attn_batch *batch) {
    return batch->queries.sequences.offsets || batch->queries.sequences.lengths ||
           batch->keys.sequences.lengths;
}

/* Scratch is [tensor batch][heads][scratch_tiles]. Each packed sequence starts a tile of its own,
 * at a place that follows from its own offset alone; some tiles between stay unused. */
SHARED_FN int64_t scratch_tiles(const batch_side *side, int tile_rows) {
    return side->sequences.offsets ? (int64_t)side->rows / tile_rows + side->count + 2
                                   : ceil_div(side->rows, tile_rows);
}

SHARED_FN int first_scratch_tile(const batch_side *side, int tile_rows, int sequence, int start) {
    return side->sequences.offsets ? start / tile_rows + sequence + 1 : 0;
}

SHARED_FN int sequence_of_scratch_tile(const batch_side *side, int tile_rows, int batch, int tile) {
    if (!side->sequences.offsets) return batch;
    int sequence = -1;
    for (int high = side->count; sequence < high;) {
        const int middle = high - (high - sequence) / 2;
        const int start = clamp_int(side->sequences.offsets[middle], 0, side->rows);
        if (first_scratch_tile(side, tile_rows, middle, start) <= tile)
            sequence = middle;
        else
            high = middle - 1;
    }
    return sequence;
}

/* The rows of scratch tile `tile` of one head, and those after it in its sequence. Room and length
 * are not positive for a tile that lies past them. */
SHARED_FN attn_span span_from_scratch_tile(const batch_side *side, int tile_rows, int batch,
                                           int tile) {
    const int sequence = sequence_of_scratch_tile(side, tile_rows, batch, tile);
    const attn_span whole = side_span(side, sequence);
    const int earlier = tile - first_scratch_tile(side, tile_rows, sequence, whole.start);
    const int skipped = (int)min_i64((int64_t)earlier * tile_rows, whole.room);
    const attn_span rest = {whole.start + skipped, whole.room - skipped, whole.length - skipped};
    return rest;
}
