/* Attention over many ranks (USP). */
#ifndef TURBOFAN_USP_H
#define TURBOFAN_USP_H

#include "attention.h"

/* The caller does the exchanges; these calls say what to exchange and to compute. Rows are sharded
 * over N = ring_size * ulysses_size ranks. Number c = ring_rank * ulysses_size + Ulysses rank has
 * chunk c of N, or under `zigzag` chunks c and 2N-1-c of 2N, of each sequence's room when packed.
 *
 * A rank *holds* the rows of its whole Ulysses group, for some of the heads. They form piece
 * ring_rank of ring_size, or under `zigzag` that piece of 2 * ring_size and then its mirror image.
 * Each piece is a dense or packed batch of its own. A ring of one holds the unsplit rows. */
typedef struct {
    /* The unsplit call for the held heads, with at most 2^28 rows. Only batch, seq_q, seq_k, heads,
     * the sequences, causal, the reaches and seeds are read, and whether slopes and sink are set.
     */
    tfan_attn_params whole;
    int ulysses_size, ring_size, ring_rank;
    bool zigzag;
    /* The queries' offsets and lengths equal the keys'. It may spare blocks, but changes no
     * exchange, so ranks need not agree on it. */
    bool same_sequences;
} tfan_usp_params;

typedef struct {
    int64_t first, count;
} tfan_range;

/* One call of tfan_attn_fwd. Its tfan_attn_bwd takes the merged results of these queries. */
typedef struct {
    tfan_range queries, keys;   /* among the held rows of this rank, and of the step's source */
    int query_piece, key_piece; /* of their first rows */
    bool is_banded;             /* it takes `causal` and the reaches */
    bool is_placed;             /* it takes shifts and lengths, and offsets when packed */
    bool has_sink;
} tfan_usp_block;

/* In step s, a rank attends to the keys of ring rank `source`, s places before it, and lends its
 * own to `target`, s places after. Their gradients go the opposite way. */
typedef struct {
    int source, target;
    tfan_range received, sent; /* the held keys that travel */
    bool exchanges;            /* some rank of the ring receives keys */
    int block_count;
    tfan_usp_block blocks[4];
} tfan_usp_step;

/* A block's own arrays, shaped as in tfan_attn_params and on the device. Each is optional. */
typedef struct {
    int32_t *offsets_q, *offsets_k, *lengths_q, *lengths_k, *shifts;
    int64_t *seeds;
} tfan_usp_tables;

/* The three calls after it make the same checks, except that only this one reads the offsets and
 * lengths, and only on the CPU. */
TFAN_API tfan_status tfan_usp_check(const tfan_usp_params *p, const tfan_device *device);

/* `number` is below ring_size. It runs on the host, and reads through no pointer. */
TFAN_API tfan_status tfan_usp_plan(const tfan_usp_params *p, int number, tfan_usp_step *step);

TFAN_API tfan_status tfan_usp_describe(const tfan_usp_params *p, const tfan_usp_block *block,
                                       const tfan_usp_tables *tables, const tfan_device *device);

/* For `zigzag`, with n = seq / ring_size rows of the queries, or of the keys. When the shards of a
 * Ulysses group lie end to end, held row i is their row order[i], and order[n + order[i]] is i. */
TFAN_API tfan_status tfan_usp_order(const tfan_usp_params *p, bool of_keys, int32_t *order,
                                    const tfan_device *device);

/* What one block gave for some rows of a result. */
typedef struct {
    tfan_attn_tensor values; /* [batch, rows.count, heads, dim] */
    const float *lse;        /* [batch, heads, rows.count], dense; given if the result has one */
    tfan_range rows;         /* with a count of 0, the part is absent */
    const int8_t *remainder; /* as in tfan_attn_params; optional */
} tfan_attn_part;

enum { TFAN_MERGED_PARTS = 4 };

/* In fp32, over the parts that cover a row; with none, out = 0 and lse = -inf:
 *     lse = log(sum(exp(part's lse)))        out = sum(exp(part's lse - lse) * part's values)
 * Without lse, out is the plain sum, as for gradients. Any strides and alignment will do. */
typedef struct {
    tfan_attn_part parts[TFAN_MERGED_PARTS];
    tfan_attn_part earlier; /* one more, in fp32 */
    tfan_attn_tensor out;   /* [batch, seq, heads, dim]; may be earlier.values itself */
    float *lse;             /* [batch, heads, seq], dense; optional */
    int64_t batch, seq, heads, dim;
    tfan_dtype dtype, out_dtype; /* of the parts, and of out: the same or fp32 */
    /* Optional, as in tfan_attn_params. If it is given, the parts' remainders go here alone, so
     * that out has the bits of a merge without them. All count places of `dtype`, which must have
     * 16 bits. */
    int8_t *remainder;
} tfan_attn_merge_params;

TFAN_API tfan_status tfan_attn_merge(const tfan_attn_merge_params *p, const tfan_device *device);

#endif
