/* The kernels before and after a main one, and the scratch that they share with it. */
#pragma once

#include "fp8_gate.h"
#include "variants.h"

enum {
    PANEL = 64, /* 16-bit columns in 128 bytes */

    /* A 16 x PANEL share of an fp32 accumulator. Scratch holds fragments in register order, as
     * [scratch tiles][row / FRAGMENT_ROWS][column / PANEL][FRAGMENT_FLOATS]. */
    FRAGMENT_ROWS = 16,
    FRAGMENT_FLOATS = FRAGMENT_ROWS * PANEL,

    PASS_THREADS = 256, /* in a block */
};

/* Sets the marks, which start as zeros. A tile covers `tile_heads` heads of the mask. */
typedef struct {
    tfan_attn_matrix mask;
    tile_marks by_query, by_key; /* each optional */
    size_t bytes;                /* of both, which are neighbours */
    int64_t tiles;
    int seq_q, seq_k, query_tile, key_tile, tile_heads, head_groups;
    bool reads_chunks; /* the rows are dense and 16-byte aligned */
} attn_mark_args;

/* Lists a pack's long sequences, in order, as a pack of `count` that ends in empty ones. The rows
 * of the others become padding. */
typedef struct {
    attn_batch batch;
    const int64_t *all_seeds;
    const float *all_slopes;
    int64_t slopes_batch_stride;
    int heads, count;
    /* The results, each [count + 1]. An origin is a sequence's index in `batch`. */
    int32_t *origins, *query_offsets, *query_lengths, *key_offsets, *key_lengths, *shifts;
    int64_t *seeds; /* [count, heads] and optional, as are the slopes */
    float *slopes;
} attn_long_args;

EXTERN_C const void *const attn_list_long_kernel;

/* ---- Rounding q, k and v to block-scaled E4M3, all in one launch ---- */

enum { ROUNDING_THREADS = 256 };

/* Its blocks are numbered as [tensor batch][tiles][heads], from `first_block` on. */
typedef struct {
    tfan_attn_tensor from, to;
    batch_side side;
    int heads, dim, tiles, first_block;
} attn_rounding_part;

typedef struct {
    attn_rounding_part parts[3];
    int blocks; /* of all parts; a smaller grid strides through them */
    fp8_gate gate;
} attn_rounding_args;

typedef struct {
    tfan_dtype dtype;
    int dim; /* the largest head dim that it takes */
    const void *kernel;
} attn_rounding_variant;

/* The narrowest of each dtype comes first. */
EXTERN_C const attn_rounding_variant attn_rounding_variants[];

/* ---- Writing a whole [batch, heads, seq_q, seq_k] matrix, a query to a block ---- */

enum { MATRIX_THREADS = 256 };

typedef struct {
    tfan_attn_params p;
    dropout_rule dropout;
    uint8_t *keep;
    int64_t rows; /* of all heads */
} attn_matrix_args;

EXTERN_C const void *const attn_probs_bf16_kernel;
EXTERN_C const void *const attn_probs_f16_kernel;
EXTERN_C const void *const attn_dropout_mask_kernel;

/* ---- Backward ---- */

/* The rows of a scratch tile of queries. */
#define BWD_QUERY_TILE(dim) ((dim) == 64 ? 128 : 64)

enum { SEMAPHORES_PER_TILE = 2 }; /* counters in dq_semaphores */

/* A block takes a key tile for `heads_per_split` query heads. It goes through that tile in
 * `serial_sequences` and `serial_heads`, each 1 or all, so that one thread adds to an element of a
 * broadcast dbias, in a fixed order. */
typedef struct {
    int kv_heads, splits, heads_per_split;
    int serial_sequences, serial_heads;
} head_division;

/* Prepare writes, for each scratch tile of queries, its lse * log2(e) - log2(gain) and then its row
 * sums (rowsum(dout * out) - dlse) / gain, where the gain is dropout's. It also zeroes the
 * counters, and those of dq's fragments that the main kernel will not. That kernel sees only these
 * statistics, never `out`, so it can serve one block of a longer problem. */
typedef struct {
    tfan_attn_tensor out, dout;
    const int8_t *remainder; /* optional */
    const float *lse, *dlse;
    float *stats;
    float *dq_fragments; /* optional */
    int zeroed_tiles;    /* of dq; the main kernel zeroes the later ones */
    int *dq_semaphores;  /* optional */
    int *counters, counter_count;
    batch_side queries;
    int heads, query_tiles, dim_v;
    float log2_gain, inverse_gain;
    int second_set, first_twice_summed; /* a head's earlier tiles have nothing in the second set */
} attn_bwd_prepare_args;

/* Each 16 statistics go in the order 0 1 8 9 2 3 10 11 4 5 12 13 6 7 14 15, so that those of a
 * lane's columns are neighbours. */
SHARED_FN int stat_place(int row) { return (row & ~14) | (row & 6) << 1 | (row & 8) >> 2; }

/* dk or dv. A key tile whose group of query heads is split over blocks goes to `fragments`, as
 * [split][fragments], for finish to sum. Otherwise it goes straight to `tensor`. */
typedef struct {
    tfan_attn_tensor tensor; /* data is NULL when nobody needs it */
    float *fragments;
    int64_t split_floats; /* in one split's fragments */
    int dim;
    float factor;
} attn_key_gradient;

/* Finish writes tensor = factor * (the sum of `splits` sets of fragments). */
typedef struct {
    tfan_attn_tensor tensor;
    const float *fragments;
    int64_t fragment_count; /* in one set */
    batch_side side;
    int splits, heads, tiles, tile_rows, dim, panels;
    int first_split_tile; /* a head's earlier tiles are in the first set alone */
    /* Optional: a whole tile t has been written if it is below first_unrounded[t % dq_warps]. */
    const int *first_unrounded;
    int dq_warps;
    float factor;
} attn_bwd_finish_args;

typedef struct {
    const float *sink, *stats;
    float *dsink;
    int batch, heads, query_tiles, query_tile; /* of the statistics */
    batch_side queries;                        /* for statistics that go by a pack's rows */
} attn_dsink_args;

typedef struct {
    tfan_dtype dtype;
    int dim;
    const void *kernel;
} attn_prepare_variant;

EXTERN_C const attn_prepare_variant attn_prepare_variants[]; /* ends with a row of zeros */
EXTERN_C const void *const attn_dsink_kernel;
EXTERN_C const void *const attn_dsink_by_rows_kernel;
EXTERN_C const void *const attn_mark_kernel; /* a warp takes one tile */
