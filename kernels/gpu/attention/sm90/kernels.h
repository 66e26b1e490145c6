/* What the launchers and the sm_90 attention kernels agree on: arguments, scratch and variants. */
#pragma once

#include "dropout.h"
#include "schedule.h"

enum {
    WARPGROUP = 128,
    PANEL = 64, /* columns in one 128-byte row of a shared-memory tile */

    /* One warp's 16 x PANEL share of an fp32 accumulator. Scratch holds fragments in register
     * order, as [scratch tiles][row / FRAGMENT_ROWS][column / PANEL][FRAGMENT_FLOATS]. */
    FRAGMENT_ROWS = 16,
    FRAGMENT_FLOATS = FRAGMENT_ROWS * PANEL,

    PASS_THREADS = 256, /* in a block of the kernels before and after a main one */
    PASS_WARPS = PASS_THREADS / 32,
};

/* A variant is named by its head dim for q and k: 64, 128, 192 or 256. */
#define VALUE_DIM(dim) ((dim) == 192 ? 128 : (dim))
#define BWD_KEY_TILE(dim) ((dim) == 256 ? 64 : 128)
#define BWD_QUERY_TILE(dim) ((dim) == 64 ? 128 : 64)
/* In a round, each of the backward's eight consumer warps computes one fragment of dq. */
#define DQ_ROUNDS(dim) ((dim) > 128 ? 2 : 1)

/* Every kind of variant takes bands, lengths, packing and sinks. A general one takes attn_options
 * too. An FP8 one reads fp8_tiles. */
typedef enum { KIND_PLAIN, KIND_GENERAL, KIND_FP8 } variant_kind;

/* A CUtensorMap over (dim, position, head, batch). Reads outside the tensor give zeros. */
typedef struct __attribute__((aligned(64))) {
    uint64_t opaque[16];
} tile_map;

/* For 32 neighbouring tiles of a mask, a bit each: whether it shows some key, and whether it hides
 * some. */
typedef struct __attribute__((aligned(8))) {
    uint32_t shown, holed;
} mark_word;

/* A line of words runs along the key tiles of one query tile, or the other way round. */
typedef struct {
    mark_word *words;                  /* NULL without a mask */
    int64_t batch_stride, head_stride; /* in words; 0 where the mask is broadcast */
    int line_words;
} tile_marks;

/* What only the general variants take. Factors are for scores in base 2. */
typedef struct {
    tfan_attn_matrix mask, bias;
    const float *slopes;
    int64_t slopes_batch_stride;
    const int32_t *shifts; /* the batch's */
    const int64_t *seeds;  /* NULL without dropout */
    dropout_rule dropout;
    int heads;
    float bias_factor;     /* positive */
    float cap_in, cap_out; /* a capped score is cap_out * tanh(cap_in * q.k); 0 for no cap */
    bool changes_scores;   /* by a cap, a bias or slopes */
    bool bias_is_staged;   /* it has q's dtype, and rows that are dense and 16-byte aligned */
    bool mask_is_aligned;  /* its rows are dense and 16-byte aligned */
} attn_options;

/* ---- Before a main kernel ---- */

/* Lists a packed batch in the schedule's slots and zeroes its counter. */
typedef struct {
    attn_batch batch;
    tile_schedule schedule;
    int tile_rows;
    bool of_keys;
} attn_list_args;

/* Sets the marks, which start as zeros. A tile covers `tile_heads` heads of the mask. */
typedef struct {
    tfan_attn_matrix mask;
    tile_marks by_query, by_key; /* each optional */
    size_t bytes;                /* of both, which are neighbours */
    int64_t tiles;
    int seq_q, seq_k, query_tile, key_tile, tile_heads, head_groups;
    bool reads_chunks; /* the rows are dense and 16-byte aligned */
} attn_mark_args;

/* The backward has FP8 products at one head dim. At 64 they would save little, and above 128 there
 * is no room for both forms of Q and dO. */
enum { FP8_TILE_ROWS = 128, FP8_BWD_DIM = 128 };

/* For each of a tile's two blocks of 64 rows. v shares the record of k, and dout that of q. */
typedef struct __attribute__((aligned(16))) {
    float scale[2];                            /* of q or k */
    float value_exponent[2], value_inverse[2]; /* log2 and reciprocal of v's scale */
    float value_scale[2];                      /* of v or dout */
} fp8_scales;

/* An operand in E4M3, as scratch tiles (batch.h) that are copied to shared memory as they are:
 * lines of 128 bytes, swizzled as in pipeline.cuh. Rows past a sequence's end are zeros.
 *
 * By rows, a line has 128 columns of a row, or at head dim 64 both row r and row r + 64.
 * The forward's v goes by columns: a line is one, with each 16 keys in the order
 * 0 1 8 9 2 3 10 11 4 5 12 13 6 7 14 15. */
typedef struct {
    uint8_t *bytes; /* NULL, like the scales, where only rounded copies are wanted */
    fp8_scales *scales;
    int heads, in_head;
    int zeros; /* the number of one more tile, which stands in for all that have no real row */
} fp8_tiles;

/* Of the tile that holds `position`, in a sequence that starts its head. */
SHARED_FN int fp8_tile_number(const fp8_tiles *tiles, int batch, int head, int position) {
    return (batch * tiles->heads + head) * tiles->in_head + position / FP8_TILE_ROWS;
}

typedef struct {
    tfan_attn_tensor tensor;
    tfan_attn_tensor rounded; /* optional result: the tiles' real rows, in the tensor's dtype */
    batch_side side;
    int dim;
    bool by_columns;
    fp8_tiles tiles;
} fp8_operand;

enum { OPERAND_Q, OPERAND_K, OPERAND_V, OPERAND_DOUT, OPERANDS };

typedef struct {
    fp8_operand operands[OPERANDS];
    int count; /* dout is left out, except for the backward's FP8 products */
} attn_fp8_args;

/* ---- Forward ---- */

/* Few queries leave most of a tile and of the GPU idle. So `fold` heads of a group may share a
 * tile, each with 2^head_shift of its rows, and a tile's keys may be divided among `splits` blocks.
 * Results then go here, as [splits][batch][heads][seq_q], for the combine kernel to merge.
 * Only variants with 128 queries that are not plain do this. */
typedef struct {
    float *out; /* rows of the variant's value dim; NULL when results go straight to the tensors */
    float *lse;
    int splits, fold, head_shift;
} attn_partials;

typedef struct {
    tile_map q, k, v;
    tfan_attn_tensor out;
    float *lse;
    const float *sink;
    attn_batch batch;
    tile_schedule schedule; /* heads: heads / fold * splits; tiles: of queries */
    attn_partials partials;
    int heads, group; /* group: query heads for each key head */
    int dim_v;
    float scale_log2; /* scale * log2(e), positive */
    attn_options options;
    tile_marks marks; /* by query */
    fp8_tiles fp8[OPERANDS];
} attn_fwd_args;

typedef struct {
    attn_partials partials;
    tfan_attn_tensor out;
    float *lse;
    const float *sink;
    batch_side queries;
    int heads, dim_v, partial_dim;
} attn_combine_args;

/* ---- Backward ---- */

/* Prepare writes, for each scratch tile of queries, its lse * log2(e) - log2(gain) and then its row
 * sums (rowsum(dout * out) - dlse) / gain, where the gain is dropout's. It also zeroes dq's
 * fragments and the counters. The main kernel sees only these statistics, never `out`, so it can
 * serve one block of a longer problem. */
typedef struct {
    tfan_attn_tensor out, dout;
    const float *lse, *dlse;
    float *stats;
    float *dq_fragments;         /* optional */
    int *dq_turns, *units_taken; /* each optional */
    batch_side queries;
    int heads, query_tiles, dim_v;
    float log2_gain, inverse_gain;
    int second_set, first_twice_summed; /* a head's earlier tiles have nothing in the second set */
} attn_bwd_prepare_args;

/* dk or dv. A key tile whose group of query heads is split over blocks goes to `fragments`, as
 * [split][fragments], for finish to sum. Otherwise it goes straight to `tensor`. */
typedef struct {
    tfan_attn_tensor tensor; /* data is NULL when nobody needs it */
    float *fragments;
    int64_t split_floats; /* in one split's fragments */
    int dim;
    float factor;
} attn_key_gradient;

typedef struct {
    tile_map q, k, v, dout;
    float *stats;
    float *dq_fragments; /* optional */
    /* Optional: for each round of each scratch tile of dq, how many key tiles have added to it.
     * They then add in the order of their units. A unit's second tile would have to wait for the
     * first tiles of later units, so second tiles add to a second set of scratch tiles. */
    int *dq_turns;
    int second_set; /* the number of its first tile; 0 for none */
    attn_key_gradient dk, dv;
    attn_batch batch;
    tile_schedule schedule; /* heads: kv_heads * splits / serial_heads; tiles: of keys */
    int kv_heads, splits, heads_per_split;
    int query_tiles, key_tiles; /* in one head of scratch */
    float scale_log2;

    attn_options options;
    tile_marks marks, marks_by_query; /* by key; the second only with dq_turns */
    tfan_attn_matrix dbias;           /* optional; starts as zeros */
    float dbias_factor;
    /* A unit goes through its key tile in this many sequences and key heads, each 1 or all, so that
     * one thread adds to an element of a broadcast dbias, in a fixed order. */
    int serial_sequences, serial_heads;
    fp8_tiles fp8[OPERANDS];
} attn_bwd_args;

/* Finish writes tensor = factor * (the sum of `splits` sets of fragments). */
typedef struct {
    tfan_attn_tensor tensor;
    const float *fragments;
    int64_t fragment_count; /* in one set */
    batch_side side;
    int splits, heads, tiles, tile_rows, dim, panels;
    int first_split_tile; /* a head's earlier tiles are in the first set alone */
    float factor;
} attn_bwd_finish_args;

typedef struct {
    const float *sink, *stats;
    float *dsink;
    int batch, heads, query_tiles, query_tile; /* of the statistics */
} attn_dsink_args;

/* ---- Variants. Tables end with a row of zeros. ---- */

/* A variant serves head dims up to its own, padded with zeros. */
typedef struct {
    tfan_dtype dtype;
    int dim;
    variant_kind kind;
    int query_tile, key_tile;
    int threads, shared_bytes;
    const void *kernel;
} attn_variant;

typedef struct {
    tfan_dtype dtype;
    int dim;
    const void *prepare, *finish;
} attn_bwd_pass_variant;

typedef struct {
    tfan_dtype dtype;
    int dim; /* and as many threads */
    const void *kernel;
} attn_fp8_variant;

EXTERN_C const attn_variant attn_fwd_sm90_variants[];
EXTERN_C const attn_variant attn_fwd_sm90_fp8_variants[];
EXTERN_C const attn_fp8_variant attn_fp8_sm90_quantizers[];
EXTERN_C const attn_variant attn_bwd_sm90_variants[];
EXTERN_C const attn_variant attn_bwd_sm90_fp8_variants[];
EXTERN_C const attn_bwd_pass_variant attn_bwd_sm90_pass_variants[];
EXTERN_C const void *const attn_list_kernel;
EXTERN_C const void *const attn_mark_kernel;
EXTERN_C const void *const attn_combine_bf16_kernel;
EXTERN_C const void *const attn_combine_f16_kernel;
EXTERN_C const void *const attn_dsink_kernel;
