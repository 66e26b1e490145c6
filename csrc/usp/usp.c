/* Attention over many ranks: checks a call, and hands it to the planner or the device's kernels. */
#include "shared/usp.h"

#include "attention/checks.h"
#include "cpu/usp/merge.h"
#include "ring.h"
#include "usp/gpu/launch.h"

enum { MOST_RANKS = 1 << 20 };

/* How many equal chunks all shards together have. */
static int chunks_of(const tfan_usp_params *p) { return usp_pieces(p) * p->ulysses_size; }

static tfan_status check_rows(const tfan_usp_params *p, const char *name, int64_t rows) {
    const int ranks = p->ring_size * p->ulysses_size;
    REQUIRE(rows >= 0 && rows <= ATTN_MAX_SHIFT && rows % ranks == 0, TFAN_INVALID,
            "%s has %lld rows on all %d ranks together; that must be a multiple of %d, up to 2^28",
            name, (long long)rows, ranks, ranks);
    REQUIRE(rows % chunks_of(p) == 0, TFAN_INVALID,
            "%s has %lld rows on each rank; layout 'zigzag' needs an even number", name,
            (long long)(rows / ranks));
    return success();
}

static tfan_status check_sizes(const tfan_usp_params *p) {
    const tfan_attn_params *whole = &p->whole;
    REQUIRE(p->ulysses_size >= 1 && p->ring_size >= 1 &&
                (int64_t)p->ulysses_size * p->ring_size <= MOST_RANKS,
            TFAN_INVALID,
            "ulysses_size is %d and ring_size is %d; each must be 1 or more, and their product at "
            "most %d",
            p->ulysses_size, p->ring_size, MOST_RANKS);
    REQUIRE(p->ring_rank >= 0 && p->ring_rank < p->ring_size, TFAN_INVALID,
            "ring_rank is %d; it must be from 0 to %d", p->ring_rank, p->ring_size - 1);
    TRY(check_attn_score_shape(whole));
    TRY(check_attn_reaches(whole->reach_left, whole->reach_right));
    TRY(check_rows(p, "q", whole->seq_q));
    return check_rows(p, "k", whole->seq_k);
}

static tfan_status check_zigzag_offsets(const tfan_usp_params *p, const char *name,
                                        const int32_t *offsets) {
    for (int b = 0; offsets && b <= p->whole.batch; b++)
        REQUIRE(offsets[b] % chunks_of(p) == 0, TFAN_INVALID,
                "%s[%d] is %d; layout 'zigzag' needs a multiple of %d, twice the number of ranks. "
                "Pad each sequence, and give its real length in seqlens_q and seqlens_k",
                name, b, offsets[b], chunks_of(p));
    return success();
}

tfan_status tfan_usp_check(const tfan_usp_params *p, const tfan_device *device) {
    TRY(check_call(p, device));
    TRY(check_sizes(p));
    if (device->kind == TFAN_GPU) return success();
    TRY(check_attn_sequences(&p->whole));
    if (!p->zigzag) return success();
    TRY(check_zigzag_offsets(p, "cu_seqlens_q", p->whole.queries.offsets));
    return check_zigzag_offsets(p, "cu_seqlens_k", p->whole.keys.offsets);
}

tfan_status tfan_usp_plan(const tfan_usp_params *p, int number, tfan_usp_step *step) {
    REQUIRE(p && step, TFAN_INVALID, "params and step must not be NULL");
    TRY(check_sizes(p));
    REQUIRE(number >= 0 && number < p->ring_size, TFAN_INVALID,
            "the step's number is %d; it must be from 0 to %d", number, p->ring_size - 1);
    *step = ring_step(p, number);
    return success();
}

static tfan_status check_range(const char *name, tfan_range range, int64_t rows) {
    REQUIRE(range.first >= 0 && range.count >= 0 && range.count <= rows - range.first, TFAN_INVALID,
            "%s has %lld rows from row %lld on; they must lie within %lld", name,
            (long long)range.count, (long long)range.first, (long long)rows);
    return success();
}

static tfan_status check_block(const tfan_usp_params *p, const tfan_usp_block *block) {
    REQUIRE(block->query_piece >= 0 && block->query_piece < usp_pieces(p) &&
                block->key_piece >= 0 && block->key_piece < usp_pieces(p),
            TFAN_INVALID, "the block's pieces are %d and %d; each must be from 0 to %d",
            block->query_piece, block->key_piece, usp_pieces(p) - 1);
    TRY(check_range("block->queries", block->queries, p->whole.seq_q / p->ring_size));
    return check_range("block->keys", block->keys, p->whole.seq_k / p->ring_size);
}

tfan_status tfan_usp_describe(const tfan_usp_params *p, const tfan_usp_block *block,
                              const tfan_usp_tables *tables, const tfan_device *device) {
    TRY(check_call(p, device));
    TRY(check_sizes(p));
    REQUIRE(block && tables, TFAN_INVALID, "block and tables must not be NULL");
    TRY(check_block(p, block));
    REQUIRE(!tables->seeds || p->whole.seeds, TFAN_INVALID,
            "tables->seeds is given, but the whole call has no seeds");
    REQUIRE(attn_is_packed(&p->whole) || !(tables->offsets_q || tables->offsets_k), TFAN_INVALID,
            "the tables have offsets, but the whole call is not packed");
    const usp_describe_args args = {*p, *block, *tables};
    if (runs_on_gpu(device)) return usp_describe_gpu(&args, device);
    for (int64_t i = 0; i < usp_table_entries(&args); i++) usp_describe_entry(&args, i);
    return success();
}

tfan_status tfan_usp_order(const tfan_usp_params *p, bool of_keys, int32_t *order,
                           const tfan_device *device) {
    TRY(check_call(p, device));
    TRY(check_sizes(p));
    REQUIRE(p->zigzag, TFAN_INVALID, "zigzag is false; contiguous shards are in order already");
    const usp_side side = usp_side_of(p, of_keys);
    if (side.rows == 0) return success();
    REQUIRE(order, TFAN_INVALID, "order must not be NULL");
    const usp_order_args args = {side,         (int)p->whole.batch,      p->ulysses_size,
                                 p->ring_size, side.rows / p->ring_size, order};
    if (runs_on_gpu(device)) return usp_order_gpu(&args, device);
    for (int row = 0; row < args.held_rows; row++) usp_order_row(&args, row);
    return success();
}

static tfan_status check_part(const tfan_attn_merge_params *p, const tfan_attn_part *part) {
    TRY(check_range("a part", part->rows, p->seq));
    if (part->rows.count == 0) return success();
    REQUIRE(part->values.data, TFAN_INVALID, "a part's values must not be NULL");
    REQUIRE(!part->lse == !p->lse, TFAN_INVALID,
            "only %s has an lse; it must be given for all parts and the result, or for none",
            p->lse ? "the result" : "a part");
    REQUIRE(!part->remainder || p->dtype != TFAN_F32, TFAN_INVALID,
            "a part has a remainder; in float32 it must be NULL");
    return success();
}

tfan_status tfan_attn_merge(const tfan_attn_merge_params *p, const tfan_device *device) {
    TRY(check_call(p, device));
    TRY(check_dtype("a part", p->dtype));
    REQUIRE(p->out_dtype == p->dtype || p->out_dtype == TFAN_F32, TFAN_INVALID_DTYPE,
            "out has dtype code %d; it must be %s, like the parts, or float32", (int)p->out_dtype,
            dtype_name(p->dtype));
    REQUIRE(p->batch >= 0 && p->seq >= 0 && p->heads >= 0 && p->dim >= 1 &&
                p->dim <= TFAN_ATTN_MAX_DIM &&
                (double)p->batch * (double)p->seq * (double)p->heads < 0x1p48,
            TFAN_INVALID,
            "out has shape [%lld, %lld, %lld, %lld]; it must have fewer than 2^48 rows, of 1 to %d "
            "elements",
            (long long)p->batch, (long long)p->seq, (long long)p->heads, (long long)p->dim,
            TFAN_ATTN_MAX_DIM);
    if (p->batch == 0 || p->seq == 0 || p->heads == 0) return success();
    REQUIRE(p->out.data, TFAN_INVALID, "out must not be NULL");
    REQUIRE(!p->remainder || p->dtype != TFAN_F32, TFAN_INVALID,
            "remainder is given; in float32 it must be NULL");
    for (int i = 0; i < MERGE_TERMS; i++) TRY(check_part(p, merge_term(p, i)));
    if (runs_on_gpu(device)) return attn_merge_gpu(p, device);
    attn_merge_cpu(p, device);
    return success();
}
