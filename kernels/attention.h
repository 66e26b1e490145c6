/* Which keys a query sees, and where a head's rows are. Every attention kernel asks here. */
#pragma once

#include "common.h"

/* Leaves room in an int for a position plus a diagonal plus a tile. */
#define ATTN_MAX_SEQ (1 << 29)
#define ATTN_MAX_DIM 256

/* Query i < seq_q sees key j < seq_k when j <= i + diagonal. A block of a longer problem, such as a
 * ring step, is a band with its query offset minus its key offset added to the diagonal. */
typedef struct {
    int seq_q, seq_k, diagonal;
} attn_band;

SHARED_FN attn_band attn_band_of(const tfan_attn_params *p) {
    const attn_band band = {(int)p->seq_q, (int)p->seq_k,
                            (int)(p->causal ? p->seq_k - p->seq_q : p->seq_k)};
    return band;
}

/* One past the last key that `query` sees. */
SHARED_FN int band_key_end(attn_band band, int query) {
    const int end = query + band.diagonal + 1;
    return end < 0 ? 0 : end < band.seq_k ? end : band.seq_k;
}

/* The first query that sees `key`; seq_q when none does. */
SHARED_FN int band_query_begin(attn_band band, int key) {
    const int begin = key - band.diagonal;
    return key >= band.seq_k || begin > band.seq_q ? band.seq_q : begin < 0 ? 0 : begin;
}

/* In elements. */
SHARED_FN int64_t attn_offset(const tfan_attn_tensor *t, int64_t batch, int64_t position,
                              int64_t head) {
    return batch * t->batch_stride + position * t->seq_stride + head * t->head_stride;
}
