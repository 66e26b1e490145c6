/* What the launcher and the sm_90 attention kernels agree on: arguments, scratch and variants. */
#pragma once

#include "attention.h"
#include "schedule.h"

enum {
    WARPGROUP = 128,
    PANEL = 64, /* columns in one 128-byte row of a shared-memory tile */

    /* One warp's 16 x PANEL share of an fp32 accumulator. Scratch holds fragments in register
     * order, as [batch * heads][row / FRAGMENT_ROWS][column / PANEL][FRAGMENT_FLOATS]. */
    FRAGMENT_ROWS = 16,
    FRAGMENT_FLOATS = FRAGMENT_ROWS * PANEL,

    BWD_KEY_TILE = 128,
    BWD_PASS_THREADS = 256, /* in a block of the prepare and finish kernels */
};

/* A CUtensorMap over (dim, position, head, batch). Reads outside the tensor give zeros. */
typedef struct __attribute__((aligned(64))) {
    uint64_t opaque[16];
} tile_map;

typedef struct {
    tile_map q, k, v;
    tfan_attn_tensor out;
    float *lse;
    tile_schedule schedule; /* heads: batch * heads; tiles: of queries */
    attn_band band;
    int heads, group; /* group: query heads for each key head */
    int dim_v;
    float scale_log2; /* scale * log2(e), positive */
} attn_fwd_args;

/* Prepare writes, for each query tile of each head, its lse * log2(e) and then its row sums
 * rowsum(dout * out) - dlse. It also zeroes dq's fragments and the schedule's counter. The main
 * kernel sees only these statistics, never `out`, so it can serve one block of a longer problem. */
typedef struct {
    tfan_attn_tensor out, dout;
    const float *lse, *dlse;
    float *stats;
    float *dq_fragments; /* optional */
    int *units_taken;    /* optional */
    int heads, seq_q, query_tiles, dim_v;
} attn_bwd_prepare_args;

/* dk or dv. A key tile whose group of query heads is split over blocks goes to `fragments`, as
 * [split][fragments], for finish to sum. Otherwise it goes straight to `tensor`. */
typedef struct {
    tfan_attn_tensor tensor; /* data is NULL when nobody needs it */
    float *fragments;
    int dim;
    float factor;
} attn_key_gradient;

typedef struct {
    tile_map q, k, v, dout;
    const float *stats;
    float *dq_fragments; /* optional */
    attn_key_gradient dk, dv;
    int64_t split_floats;   /* in one split's fragments */
    tile_schedule schedule; /* heads: batch * kv_heads * splits; tiles: of keys */
    attn_band band;
    int kv_heads, splits, heads_per_split, query_tiles;
    float scale_log2;
} attn_bwd_args;

/* Finish writes tensor = factor * (the sum of `splits` sets of fragments). */
typedef struct {
    tfan_attn_tensor tensor;
    const float *fragments;
    int64_t fragment_count; /* in one set */
    int splits, heads, seq, padded_seq, dim, panels;
    float factor;
} attn_bwd_finish_args;

/* Tables end with a row of zeros. A variant serves head dims up to its own, padded with zeros. */
typedef struct {
    tfan_dtype dtype;
    int dim, query_tile, key_tile;
    int threads, shared_bytes;
    const void *kernel;
} attn_variant;

typedef struct {
    tfan_dtype dtype;
    int dim;
    const void *prepare, *finish;
} attn_bwd_pass_variant;

EXTERN_C const attn_variant attn_fwd_sm90_variants[];
EXTERN_C const attn_variant attn_bwd_sm90_variants[];
EXTERN_C const attn_bwd_pass_variant attn_bwd_sm90_pass_variants[];

/* Chosen so that a tile of dq is one 64 x 64 accumulator for each of two warpgroups. */
#define BWD_QUERY_TILE(dim) (2 * 64 * 64 / (dim))
