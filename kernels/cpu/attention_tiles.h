/* Cuts sequences into tiles of rows, hands them to workers, and moves them to and from fp32.
 *
 * A task holds one tile, transposed, and streams the other side's tiles past it. Scores are thus
 * [streamed][held], and each result is transpose(scores) . streamed. Padding is never loaded. */
#pragma once

#include "attention.h"
#include "tile.h"

/* One worker's tiles. "qk" operands have `dim` columns; "vo" operands (v, dout) have `dim_v`. */
typedef struct {
    float held_qk[ATTN_MAX_DIM * TILE], held_vo[ATTN_MAX_DIM * TILE];
    float streamed_qk[TILE * ATTN_MAX_DIM], streamed_vo[TILE * ATTN_MAX_DIM];
    float result_qk[TILE * ATTN_MAX_DIM], result_vo[TILE * ATTN_MAX_DIM];
    float scores[TILE * TILE], dscores[TILE * TILE];
    double dbias[TILE][TILE];
    uint8_t kept[TILE][TILE];
} worker_tiles;

typedef struct {
    int number; /* as attn_span_of counts them */
    int batch;  /* its index in the tensors' first dimension */
    attn_span queries, keys;
    attn_band band;
    int shift;
} sequence;

/* Up to TILE consecutive rows of one head of one sequence: `count` real ones, then `padding`. */
typedef struct {
    int batch, head;
    int start; /* the sequence's first row in the tensor */
    int first; /* counted from there */
    int count, padding;
} row_span;

sequence sequence_of(const tfan_attn_params *p, int number);

/* The real rows of `side`, which is s->queries or s->keys, from `first` on and before `end`. */
static inline row_span real_rows(const sequence *s, attn_span side, int head, int first, int end) {
    const int count = clamp_int((end < side.length ? end : side.length) - first, 0, TILE);
    return (row_span){s->batch, head, side.start, first, count, 0};
}

static inline int kv_head_of(const tfan_attn_params *p, int head) {
    return (int)(head / (p->heads / p->kv_heads));
}

/* Where the span's first query is in lse. */
static inline int64_t stat_index(const tfan_attn_params *p, row_span queries) {
    return (queries.batch * p->heads + queries.head) * p->seq_q + queries.start + queries.first;
}

typedef void (*tile_fn)(const void *job, int worker, const sequence *s, row_span rows);
typedef enum { QUERY_TILES, KEY_TILES } tile_side;

/* Calls `run` on tiles that cover each row of q, or of k, once, padding included. They start at
 * multiples of TILE within their sequence, so packing a sequence does not change its results. */
void run_tiles(const tfan_attn_params *p, const tfan_device *device, tile_side side, tile_fn run,
               const void *job);

static inline int tile_width(int64_t dim) { return (int)round_up(dim, TILE_COLUMN_STEP); }

static inline void *row_of(const tfan_attn_tensor *t, tfan_dtype dtype, row_span span, int row) {
    return element_at(t->data, dtype,
                      attn_offset(t, span.batch, span.start + span.first + row, span.head));
}

void clear_tile(float *tile, int64_t dim);
void scale_row(float *tile, int row, int64_t dim, float factor);

void load_tile(float *tile, const tfan_attn_tensor *t, tfan_dtype dtype, row_span span,
               int64_t dim);
void load_transposed(float *tile, const tfan_attn_tensor *t, tfan_dtype dtype, row_span span,
                     int64_t dim);

/* Writes the real rows times `factor`, and zeros for the padding. */
void store_tile(const tfan_attn_tensor *t, tfan_dtype dtype, row_span span, float *tile,
                int64_t dim, float factor);
