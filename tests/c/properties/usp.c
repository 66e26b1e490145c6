/* The calls around a ring's blocks: its plan, its tables and the merge. */
#include "harness.h"

typedef struct {
    tfan_usp_params p;
    tfan_usp_block block;
    tfan_usp_tables tables;
    bool of_keys;
    int32_t *order;
} usp_args;

static tfan_status describe(const void *args, const tfan_device *device, tfan_workspace unused) {
    (void)unused;
    const usp_args *a = args;
    return tfan_usp_describe(args, a ? &a->block : NULL, a ? &a->tables : NULL, device);
}

static tfan_status order(const void *args, const tfan_device *device, tfan_workspace unused) {
    (void)unused;
    const usp_args *a = args;
    return tfan_usp_order(args, a && a->of_keys, a ? a->order : NULL, device);
}

static tfan_usp_params draw_ranks(void) {
    tfan_usp_params p = {
        .ulysses_size = (int)between(1, 3), .ring_size = (int)between(1, 4), .zigzag = one_in(2)};
    p.ring_rank = (int)between(0, p.ring_size - 1);
    const int chunks = p.ulysses_size * p.ring_size * (p.zigzag ? 2 : 1);
    p.whole = (tfan_attn_params){.batch = draw_size(5),
                                 .seq_q = chunks * draw_size(70),
                                 .seq_k = chunks * draw_size(70),
                                 .heads = draw_size(3),
                                 .causal = one_in(2),
                                 .reach_left = ONE_OF(int64_t, 0, 1, 70, INT64_MAX),
                                 .reach_right = ONE_OF(int64_t, 0, 1, 70, INT64_MAX)};
    tfan_attn_params *whole = &p.whole;
    const bool packed = one_in(2);
    whole->queries = draw_sequences(whole->batch, whole->seq_q, packed, chunks);
    whole->keys = draw_sequences(whole->batch, whole->seq_k, packed, chunks);
    p.same_sequences = one_in(3);
    if (p.same_sequences) whole->keys = whole->queries, whole->seq_k = whole->seq_q;
    whole->seeds = dense(INPUT, LONGS, whole->batch * whole->heads);
    if (one_in(3)) whole->sink = dense(INPUT, FLOATS, whole->heads);
    if (one_in(3)) whole->slopes = dense(INPUT, FLOATS, whole->heads);
    return p;
}

static bool lies_within(tfan_range range, int64_t rows) {
    return range.first >= 0 && range.count >= 0 && range.first + range.count <= rows;
}

static void check_step(const tfan_usp_params *p, const tfan_usp_step *step) {
    const int64_t queries = p->whole.seq_q / p->ring_size, keys = p->whole.seq_k / p->ring_size;
    EXPECT(lies_within(step->sent, keys) && lies_within(step->received, keys));
    EXPECT(step->block_count >= 0 && step->block_count <= COUNT_OF(step->blocks));
    for (const tfan_usp_block *b = step->blocks; b < step->blocks + step->block_count; b++)
        EXPECT(lies_within(b->queries, queries) && lies_within(b->keys, keys));
}

static int32_t *maybe_table(int64_t count) { return one_in(4) ? NULL : dense(OUTPUT, INTS, count); }

static api_call draw_call(usp_args *a) {
    const tfan_attn_params *whole = &a->p.whole;
    if (a->p.zigzag && one_in(2)) {
        a->of_keys = one_in(2);
        const int64_t rows = a->of_keys ? whole->seq_k : whole->seq_q;
        a->order = dense(OUTPUT, INTS, 2 * rows / a->p.ring_size);
        return (api_call){a, order, NULL};
    }
    tfan_usp_step step;
    EXPECT(tfan_usp_plan(&a->p, (int)between(0, a->p.ring_size - 1), &step).code == TFAN_OK);
    check_step(&a->p, &step);
    if (step.block_count > 0) a->block = step.blocks[between(0, step.block_count - 1)];
    a->tables = (tfan_usp_tables){
        .offsets_q = whole->queries.offsets ? maybe_table(whole->batch + 1) : NULL,
        .offsets_k = whole->queries.offsets ? maybe_table(whole->batch + 1) : NULL,
        .lengths_q = maybe_table(whole->batch),
        .lengths_k = maybe_table(whole->batch),
        .shifts = maybe_table(whole->batch),
        .seeds = one_in(2) ? dense(OUTPUT, LONGS, whole->batch * whole->heads) : NULL};
    return (api_call){a, describe, NULL};
}

TRIAL(usp) {
    usp_args a = {.p = draw_ranks()};
    tfan_attn_params *whole = &a.p.whole;
    const tfan_device device = draw_device();
    EXPECT(tfan_usp_check(&a.p, &device).code == TFAN_OK);
    const api_call call = draw_call(&a);
    expect_results(call);

    REFUSES(call, a.p.ring_size, ONE_OF(int, 0, -1, INT32_MAX));
    REFUSES(call, a.p.ulysses_size, ONE_OF(int, 0, INT32_MIN, INT32_MAX));
    REFUSES(call, a.p.ring_rank, ONE_OF(int, -1, a.p.ring_size));
    REFUSES(call, whole->batch, OUTSIDE(0, INT32_MAX));
    REFUSES(call, whole->seq_q, OUTSIDE(0, 1 << 28));
    if (a.p.zigzag) REFUSES(call, whole->seq_k, whole->seq_k + 1);
    if (call.run == describe) {
        REFUSES(call, a.block.key_piece, ONE_OF(int, -1, 2 * a.p.ring_size));
        REFUSES(call, a.block.queries.first, OUTSIDE(0, whole->seq_q));
        REFUSES(call, a.block.keys.count, OUTSIDE(0, whole->seq_k));
    }

    /* Neither device checks these here. The order is used as indices, so all of it must be rows. */
    spoil_sequences(&whole->queries, whole->batch, whole->seq_q);
    spoil_sequences(&whole->keys, whole->batch, whole->seq_k);
    expect_success(call);
    const int64_t held = (a.of_keys ? whole->seq_k : whole->seq_q) / a.p.ring_size;
    for (int i = 0; a.order && i < held; i++)
        EXPECT(a.order[held + i] >= 0 && a.order[held + i] < held);

    for (int round = 0; round < 20; round++) {
        SCRAMBLE(&whole->batch, &whole->seq_q, &whole->seq_k, &whole->reach_left);
        tfan_usp_step step;
        if (tfan_usp_plan(&a.p, (int)between(-1, 4), &step).code == TFAN_OK)
            check_step(&a.p, &step);
    }
}

static tfan_status merge(const void *p, const tfan_device *device, tfan_workspace unused) {
    (void)unused;
    return tfan_attn_merge(p, device);
}

static tfan_attn_part draw_part(const tfan_attn_merge_params *p, tfan_dtype dtype,
                                bool is_aligned) {
    if (one_in(3)) return (tfan_attn_part){0};
    const int64_t first = between(0, p->seq), count = between(0, p->seq - first);
    return (tfan_attn_part){
        draw_tensor(INPUT, dtype, (extents){3, {p->batch, count, p->heads}, p->dim, is_aligned}),
        p->lse ? dense(INPUT, FLOATS, p->batch * p->heads * count) : NULL,
        {first, count},
        p->dtype != TFAN_F32 && one_in(2)
            ? draw_remainder(INPUT, p->batch * p->heads * count, p->dim)
            : NULL};
}

TRIAL(merge) {
    const bool is_aligned = one_in(2);
    tfan_attn_merge_params p = {.batch = draw_size(2),
                                .seq = draw_size(20),
                                .heads = draw_size(3),
                                .dim = round_up(max_i64(draw_size(512), 1), is_aligned ? 8 : 1),
                                .dtype = draw_dtype()};
    const int64_t rows = p.batch * p.seq * p.heads;
    p.out_dtype = one_in(2) ? p.dtype : TFAN_F32;
    p.out = draw_tensor(OUTPUT, p.out_dtype,
                        (extents){3, {p.batch, p.seq, p.heads}, p.dim, is_aligned});
    if (one_in(2)) p.lse = dense(OUTPUT, FLOATS, rows);
    if (p.dtype != TFAN_F32 && one_in(2)) p.remainder = draw_remainder(OUTPUT, rows, p.dim);
    for (int i = 0; i < TFAN_MERGED_PARTS; i++) p.parts[i] = draw_part(&p, p.dtype, is_aligned);
    p.earlier = draw_part(&p, TFAN_F32, is_aligned);
    const api_call call = {&p, merge, NULL};
    expect_results(call);

    REFUSES(call, p.batch, BELOW(0));
    REFUSES(call, p.dim, OUTSIDE(1, 512));
    REFUSES(call, p.dtype, NOT_AN_ENUM);
    REFUSES(call, p.out_dtype, NOT_AN_ENUM);
    if (rows > 0) {
        tfan_attn_part *part = one_in(4) ? &p.earlier : &p.parts[between(0, 3)];
        REFUSES(call, p.out.data, NULL);
        REFUSES(call, p.heads, INT64_MAX);
        if (p.dtype == TFAN_F32) REFUSES(call, p.remainder, p.out.data);
        REFUSES(call, part->rows.first, OUTSIDE(0, p.seq));
        REFUSES(call, part->rows.count, OUTSIDE(0, p.seq - part->rows.first));
        if (part->rows.count > 0) REFUSES(call, part->values.data, NULL);
        if (part->rows.count > 0 && p.lse) REFUSES(call, part->lse, NULL);
    }
    for (int round = 0; round < 20; round++) {
        p = (tfan_attn_merge_params){.dim = 1};
        SCRAMBLE(&p.batch, &p.seq, &p.heads, &p.parts[0].rows.first, &p.parts[0].rows.count);
        expect_an_answer(call, true);
    }
}
