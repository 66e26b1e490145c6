/* Where a sequence's rows are, and which keys a query sees. Every attention kernel asks here. */
#pragma once

#include "common.h"
#include "turbofan/attention.h"

/* Leaves room in an int for a position plus a band's edge plus a tile. */
#define ATTN_MAX_SEQ (1 << 29)
#define ATTN_MAX_SHIFT (1 << 28)

SHARED_FN int clamp_int(int value, int least, int most) {
    return value < least ? least : value > most ? most : value;
}

SHARED_FN bool attn_is_packed(const tfan_attn_params *p) { return p->queries.offsets != NULL; }

/* The size of the tensors' first dimension. */
SHARED_FN int64_t attn_tensor_batch(const tfan_attn_params *p) {
    return attn_is_packed(p) ? 1 : p->batch;
}

/* A sequence has `room` rows from `start` on, of which the first `length` are real. */
typedef struct {
    int start, room, length;
} attn_span;

/* `rows` is the tensors' second dimension. In a packed batch, sequences -1 and `batch` are the
 * padding before the first and after the last, so that every row belongs to one span. */
SHARED_FN attn_span attn_span_of(const tfan_attn_sequences *s, int batch, int rows, int sequence) {
    attn_span span = {0, rows, 0};
    if (s->offsets) {
        span.start = sequence < 0 ? 0 : clamp_int(s->offsets[sequence], 0, rows);
        span.room =
            (sequence < batch ? clamp_int(s->offsets[sequence + 1], span.start, rows) : rows) -
            span.start;
        if (sequence < 0 || sequence >= batch) return span;
    }
    span.length = s->lengths ? clamp_int(s->lengths[sequence], 0, span.room) : span.room;
    return span;
}

/* The sequence, from -1 to `batch`, whose span in a packed batch holds `row`. */
SHARED_FN int attn_sequence_at(const int32_t *offsets, int batch, int row) {
    int low = -1, high = batch;
    while (low < high) {
        const int middle = high - (high - low) / 2;
        if (offsets[middle] <= row)
            low = middle;
        else
            high = middle - 1;
    }
    return low;
}

/* How far a query sees to each side of its diagonal, inclusive. */
typedef struct {
    int left, right;
} attn_window;

SHARED_FN int window_side(int64_t reach) {
    return (int)(reach ? min_i64(reach - 1, ATTN_MAX_SEQ) : ATTN_MAX_SEQ);
}

SHARED_FN attn_window window_of_reaches(int64_t left, int64_t right, bool causal) {
    const attn_window window = {window_side(left), causal ? 0 : window_side(right)};
    return window;
}

SHARED_FN attn_window attn_window_of(const tfan_attn_params *p) {
    return window_of_reaches(p->reach_left, p->reach_right, p->causal);
}

/* `shifts` is optional. Only a sequence with real rows is sure to have an entry. */
SHARED_FN int attn_shift_of(const int32_t *shifts, int sequence, int real_rows) {
    return shifts && real_rows > 0 ? clamp_int(shifts[sequence], -ATTN_MAX_SHIFT, ATTN_MAX_SHIFT)
                                   : 0;
}

/* Query i < seq_q sees key j < seq_k when lowest <= j - i <= highest. */
typedef struct {
    int seq_q, seq_k, lowest, highest;
} attn_band;

SHARED_FN attn_band attn_band_of(attn_window window, int seq_q, int seq_k) {
    const attn_band band = {seq_q, seq_k, seq_k - seq_q - window.left,
                            seq_k - seq_q + window.right};
    return band;
}

/* That of a block of a longer problem, such as a ring step. */
SHARED_FN attn_band band_shifted(attn_band band, int shift) {
    band.lowest -= shift;
    band.highest -= shift;
    return band;
}

/* A real query sees the keys from begin up to end, and none unless begin < end. */
SHARED_FN int band_key_begin(attn_band band, int query) {
    return clamp_int(query + band.lowest, 0, band.seq_k);
}

SHARED_FN int band_key_end(attn_band band, int query) {
    return clamp_int(query + band.highest + 1, 0, band.seq_k);
}

/* Likewise the queries that see a key. None sees one past the last. */
SHARED_FN int band_query_begin(attn_band band, int key) {
    return key >= band.seq_k ? band.seq_q : clamp_int(key - band.highest, 0, band.seq_q);
}

SHARED_FN int band_query_end(attn_band band, int key) {
    return clamp_int(key - band.lowest + 1, 0, band.seq_q);
}

/* In elements. */
SHARED_FN int64_t attn_offset(const tfan_attn_tensor *t, int64_t batch, int64_t position,
                              int64_t head) {
    return batch * t->batch_stride + position * t->seq_stride + head * t->head_stride;
}

SHARED_FN int64_t attn_matrix_offset(const tfan_attn_matrix *m, int64_t batch, int64_t head,
                                     int64_t query, int64_t key) {
    return batch * m->batch_stride + head * m->head_stride + query * m->query_stride +
           key * m->key_stride;
}

/* How many floats dbias has. */
SHARED_FN int64_t attn_dbias_count(const tfan_attn_bwd_params *p) {
    const tfan_attn_matrix *m = &p->dbias;
    return (m->batch_stride ? p->fwd.batch : 1) * (m->head_stride ? p->fwd.heads : 1) *
           (m->query_stride ? p->fwd.seq_q : 1) * (m->key_stride ? p->fwd.seq_k : 1);
}
