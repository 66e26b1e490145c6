/* Where a sequence's rows are in a cache, and which rows are turned. Every kernel asks here. */
#pragma once

#include "attention.h"
#include "rope.h"
#include "turbofan/kvcache.h"

SHARED_FN int64_t slot_positions(const tfan_kvcache_layout *layout) {
    return layout->page_rows * (layout->is_paged ? layout->table_width : 1);
}

SHARED_FN int64_t slot_count(const tfan_kvcache_layout *layout) {
    return layout->is_paged ? layout->table_rows : layout->pages;
}

SHARED_FN bool queries_advance(const tfan_kvcache_params *p) {
    return p->causal || p->reach_left || p->reach_right;
}

/* How many rows of the rotation's tables a sequence needs, from its end on. */
SHARED_FN int64_t turned_positions(const tfan_kvcache_params *p) {
    return max_i64(p->seq_new, queries_advance(p) ? p->seq_q : min_i64(p->seq_q, 1));
}

typedef enum {
    SEQUENCE_FITS,
    SLOT_IS_WRONG,
    END_IS_WRONG,
    START_IS_WRONG,
    ROTATION_IS_SHORT,
} sequence_fault;

typedef struct {
    int slot, start, end; /* as they are given */
    sequence_fault fault;
    /* Some query sees each of the band's keys, which lie from position `first` on. A sequence with
     * a fault has none. */
    int first;
    attn_band band;
} cached_sequence;

SHARED_FN sequence_fault fault_of(const tfan_kvcache_params *p, const cached_sequence *s) {
    const int64_t positions = slot_positions(&p->layout);
    if (s->slot < 0 || s->slot >= slot_count(&p->layout)) return SLOT_IS_WRONG;
    if (s->end < 0 || s->end + p->seq_new > positions) return END_IS_WRONG;
    if (s->start < 0 || s->start > positions) return START_IS_WRONG;
    const bool is_short = p->rotation.pairs && s->end + turned_positions(p) > p->rotation.rows;
    return is_short ? ROTATION_IS_SHORT : SEQUENCE_FITS;
}

SHARED_FN cached_sequence cached_sequence_of(const tfan_kvcache_params *p, int b) {
    const tfan_kvcache_layout *layout = &p->layout;
    cached_sequence s;
    s.slot = layout->slots ? layout->slots[b] : b;
    s.start = layout->starts ? layout->starts[b] : 0;
    s.end = layout->ends ? layout->ends[b] : (int)slot_positions(layout);
    s.fault = fault_of(p, &s);
    const int end = s.fault ? 0 : s.end + (int)p->seq_new;
    const int keys = s.fault ? 0 : clamp_int(end - s.start, 0, end);
    const attn_window window = window_of_reaches(p->reach_left, p->reach_right, p->causal);
    const int seen = keys - band_key_begin(attn_band_of(window, (int)p->seq_q, keys), 0);
    s.first = end - seen;
    s.band = attn_band_of(window, (int)p->seq_q, seen);
    return s;
}

typedef struct {
    int page, row;
} cache_place;

/* The page may be one that does not exist. */
SHARED_FN cache_place place_of(const tfan_kvcache_layout *layout, int slot, int position) {
    cache_place place = {slot, position};
    if (!layout->is_paged) return place;
    const uint32_t rows = (uint32_t)layout->page_rows, entry = (uint32_t)position / rows;
    place.page = layout->table[slot * layout->table_width + entry];
    place.row -= (int)(entry * rows);
    return place;
}

SHARED_FN bool page_exists(const tfan_kvcache_layout *layout, cache_place place) {
    return place.page >= 0 && place.page < layout->pages;
}

/* ---- Moving a head's row: a new one to the cache, or a query to its turned copy ---- */

typedef struct {
    const void *from;
    void *to; /* NULL if there is nothing to do */
    int width, pairs;
    int64_t entry; /* the first pair's, in the rotation's tables */
} row_move;

SHARED_FN void *head_row(const tfan_attn_tensor *t, tfan_dtype dtype, int64_t batch,
                         int64_t position, int64_t head) {
    return element_at(t->data, dtype, attn_offset(t, batch, position, head));
}

/* They are numbered as [batch][seq_new][k, v][kv_heads]. */
SHARED_FN int64_t new_rows(const tfan_kvcache_params *p) {
    return p->batch * p->seq_new * 2 * p->kv_heads;
}

SHARED_FN row_move new_row_move(const tfan_kvcache_params *p, int64_t number) {
    const int64_t token = number / (2 * p->kv_heads), head = number % p->kv_heads;
    const int b = (int)(token / p->seq_new), index = (int)(token % p->seq_new);
    const bool is_key = number % (2 * p->kv_heads) < p->kv_heads;
    const cached_sequence s = cached_sequence_of(p, b);
    row_move move = {head_row(is_key ? &p->k : &p->v, p->dtype, b, index, head), NULL,
                     (int)(is_key ? p->dim : p->dim_v),
                     is_key && !s.fault ? (int)p->rotation.pairs : 0,
                     ((int64_t)s.end + index) * p->rotation.pairs};
    if (s.fault) return move;
    const cache_place place = place_of(&p->layout, s.slot, s.end + index);
    if (page_exists(&p->layout, place))
        move.to =
            head_row(is_key ? &p->k_cache : &p->v_cache, p->dtype, place.page, place.row, head);
    return move;
}

/* They are numbered, and their copies lie, as [batch][seq_q][heads]. */
SHARED_FN int64_t turned_queries(const tfan_kvcache_params *p) {
    return p->rotation.pairs ? p->batch * p->seq_q * p->heads : 0;
}

SHARED_FN row_move query_move(const tfan_kvcache_params *p, int64_t number, void *copies) {
    const int64_t token = number / p->heads;
    const int b = (int)(token / p->seq_q), index = (int)(token % p->seq_q);
    const cached_sequence s = cached_sequence_of(p, b);
    const row_move move = {head_row(&p->q, p->dtype, b, index, number % p->heads),
                           element_at(copies, p->dtype, number * p->dim), (int)p->dim,
                           s.fault ? 0 : (int)p->rotation.pairs,
                           ((int64_t)s.end + (queries_advance(p) ? index : 0)) * p->rotation.pairs};
    return move;
}

/* What attention reads as q. */
SHARED_FN tfan_attn_tensor queries_of(const tfan_kvcache_params *p, void *copies) {
    const tfan_attn_tensor turned = {copies, p->seq_q * p->heads * p->dim, p->heads * p->dim,
                                     p->dim};
    return p->rotation.pairs ? turned : p->q;
}
