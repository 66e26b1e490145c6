/* What the launchers and the sm_90 attention kernels agree on: arguments, scratch and variants. */
#pragma once

#include "gpu/attention/passes.h"
#include "gpu/sm90/hardware.h"
#include "schedule.h"

enum { PASS_WARPS = PASS_THREADS / 32 };

#define BWD_KEY_TILE(dim) ((dim) == 256 ? 64 : 128)
/* In a round, each of the backward's eight consumer warps computes one fragment of dq. */
#define DQ_ROUNDS(dim) ((dim) > 128 ? 2 : 1)

/* ---- Before a main kernel ---- */

/* Zeroes the schedule's counter, and lists a packed batch in its slots. Unlike a memset, it lets
 * the main kernel use PDL. */
typedef struct {
    attn_batch batch;
    tile_schedule schedule;
    int tile_rows;
    bool of_keys;
} attn_list_args;

/* The backward has FP8 products at one head dim. At 64 they would save little, and above 128 there
 * is no room for both forms of Q and dO. */
enum { FP8_TILE_ROWS = 128, FP8_BWD_DIM = 128 };

/* For each of a tile's two blocks of 64 rows. v shares the record of k, and dout that of q. */
typedef struct __attribute__((aligned(16))) {
    float scale[2];           /* of q or k */
    uint32_t value_exponents; /* log2 of v's scale, as a pair of bf16, for want of registers */
    float value_scale[2];     /* of v or dout */
} fp8_scales;

/* An operand in E4M3, as scratch tiles (batch.h) that are copied to shared memory as they are:
 * lines of 128 bytes, swizzled as in descriptors.cuh. Rows past a sequence's end are zeros.
 *
 * By rows, a line has 128 columns of a row, or at head dim 64 both row r and row r + 64.
 * The forward's v goes by columns: a line is one, with each 16 keys in the order
 * 0 1 8 9 2 3 10 11 4 5 12 13 6 7 14 15. */
typedef struct {
    uint8_t *bytes;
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
    int count;              /* the forward leaves out dout */
    fp8_extremes *extremes; /* of each key head; they start as zeros */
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
    tensor_map q, k, v; /* over (dim, position, head, batch) */
    tfan_attn_tensor out;
    float *lse;
    int8_t *remainder; /* optional */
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
    fp8_gate gate;
} attn_fwd_args;

typedef struct {
    attn_partials partials;
    tfan_attn_tensor out;
    float *lse;
    int8_t *remainder; /* optional */
    const float *sink;
    batch_side queries;
    int heads, dim_v, partial_dim;
    fp8_gate gate;
} attn_combine_args;

/* ---- Backward ---- */

/* What the main kernel's dQ warp takes over from prepare and finish, for a dense batch
 * (bwd/dq_warp.cuh). Heads are the schedule's, and each has `head_tiles` neighbouring tiles of dq's
 * scratch. */
typedef struct {
    int tiles; /* of all heads; 0 for no dQ warp */
    int head_tiles;
    int first_zeroed; /* prepare zeroes the heads before this tile */
    int lead;         /* a head is zeroed from this many units before its first */
    /* These start as zeros. For each head, `zeroed` counts tiles, and `summed` key tiles' reports.
     */
    int *tiles_taken, *zeroed, *summed;
    int *first_unrounded; /* a result, for each block; see attn_bwd_finish_args */
    tfan_attn_tensor dq;
    int64_t one_row_on, eight_rows_on, seven_rows_back; /* in bytes */
    int heads, dim;                                     /* dq's */
    float factor;
} dq_warp_args;

/* NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): it is the tensor maps' alignment. */
typedef struct {
    tensor_map q, k, v, dout;
    float *stats;
    float *dq_fragments; /* optional */
    /* Optional: for each adder's part of each scratch tile of dq, how many key tiles have added to
     * it. They then add in the order of their units. A unit's second tile would have to wait for
     * the first tiles of later units, so second tiles add to a second set of scratch tiles. */
    int *dq_semaphores;
    int second_set; /* the number of its first tile; 0 for none */
    dq_warp_args dq_warp;
    attn_key_gradient dk, dv;
    attn_batch batch;
    tile_schedule schedule; /* heads: kv_heads * splits / serial_heads; tiles: of keys */
    head_division division;
    int query_tiles, key_tiles; /* in one head of scratch */
    float scale_log2;

    attn_options options;
    tile_marks marks, marks_by_query; /* by key; the second only with dq_semaphores */
    tfan_attn_matrix dbias;           /* optional; starts as zeros */
    float dbias_factor;
    fp8_tiles fp8[OPERANDS];
    fp8_gate gate; /* only at FP8_BWD_DIM, without options */
} attn_bwd_args;

/* ---- Variants. Tables end with a row of zeros. ---- */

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
EXTERN_C const void *const attn_list_kernel;
EXTERN_C const void *const attn_combine_bf16_kernel;
EXTERN_C const void *const attn_combine_f16_kernel;
EXTERN_C const void *const attn_finish_sm90_bf16_kernel;
EXTERN_C const void *const attn_finish_sm90_f16_kernel;
