/* Cuts sequences into spans of rows, and hands those to workers. */
#pragma once

#include "score_tile.h"
#include "shared/attention.h"

typedef struct {
    int number; /* as attn_span_of counts them */
    int batch;  /* its index in the tensors' first dimension */
    attn_span queries, keys;
    attn_band band;
    int shift;
} sequence;

/* Consecutive rows of one head of one sequence: `count` real ones, then `padding`. */
typedef struct {
    int batch, head;
    int start; /* the sequence's first row in the tensor */
    int first; /* counted from there */
    int count, padding;
} row_span;

/* A tile of queries and one of keys. Both start at multiples of TILE. */
typedef struct {
    const tfan_attn_params *p;
    const sequence *s;
    row_span queries, keys;
} tile_pair;

sequence sequence_of(const tfan_attn_params *p, int number);

/* A tile of the real rows of `side`, which is s->queries or s->keys, from `first` on and before
 * `end`. */
static inline row_span real_rows(const sequence *s, attn_span side, int head, int first, int end) {
    const int count = clamp_int((end < side.length ? end : side.length) - first, 0, TILE);
    return (row_span){s->batch, head, side.start, first, count, 0};
}

static inline row_span all_rows(const sequence *s, attn_span side, int head) {
    return (row_span){s->batch, head, side.start, 0, side.length, side.room - side.length};
}

/* Up to `height` of the span's rows, real or padding, after the first `skipped`. */
static inline row_span part_of(row_span span, int skipped, int height) {
    const int count = clamp_int(span.count - skipped, 0, height);
    const int padding = clamp_int(span.count + span.padding - skipped, 0, height) - count;
    return (row_span){span.batch, span.head, span.start, span.first + skipped, count, padding};
}

static inline int tile_count(row_span span) {
    return (int)ceil_div(span.count + span.padding, TILE);
}

static inline row_span tile_of(row_span span, int number) {
    return part_of(span, number * TILE, TILE);
}

static inline int kv_head_of(const tfan_attn_params *p, int head) {
    return (int)(head / (p->heads / p->kv_heads));
}

/* Where the span's first query is in lse. */
static inline int64_t stat_index(const tfan_attn_params *p, row_span queries) {
    return (queries.batch * p->heads + queries.head) * p->seq_q + queries.start + queries.first;
}

typedef void (*span_fn)(const void *job, int worker, const sequence *s, row_span rows);
typedef enum { QUERY_TILES, KEY_TILES } tile_side;

/* A span has up to this many tiles, which share the work of loading the other side's. */
enum { SPAN_TILES = 4 };

/* Calls `run` on spans that cover each row of q, or of k, once, padding included. They start at
 * multiples of TILE within their sequence, so neither packing nor the spans' height, which depends
 * on the number of threads, changes a result. */
void run_spans(const tfan_attn_params *p, const tfan_device *device, tile_side side, span_fn run,
               const void *job);

static inline void *row_of(const tfan_attn_tensor *t, tfan_dtype dtype, row_span span, int row) {
    return element_at(t->data, dtype,
                      attn_offset(t, span.batch, span.start + span.first + row, span.head));
}
