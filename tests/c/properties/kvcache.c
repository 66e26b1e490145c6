/* A step over a cache. */
#include "shared/kvcache.h"

#include "harness.h"

static tfan_status attend(const void *p, const tfan_device *device, tfan_workspace workspace) {
    return tfan_kvcache_attend(p, device, workspace);
}

static tfan_status attend_query(const void *p, const tfan_device *device, size_t *bytes) {
    return tfan_kvcache_attend_workspace(p, device, bytes);
}

static const int32_t *draw_values(int64_t count, int64_t most) {
    int32_t *values = dense(INPUT, INTS, count);
    for (int64_t i = 0; i < count; i++) values[i] = (int32_t)between(0, most);
    return values;
}

static void spoil(const int32_t *values, int64_t count) {
    for (int64_t i = 0; values && i < count; i++)
        if (one_in(4)) ((int32_t *)values)[i] = (int32_t)ONE_OF(int64_t, wild(), between(-3, 300));
}

/* Sequences may share pages, which only makes appending racy. */
static void draw_layout(tfan_kvcache_params *p, bool appends) {
    tfan_kvcache_layout *layout = &p->layout;
    layout->is_paged = one_in(2);
    layout->page_rows = between(1, layout->is_paged ? 20 : 200);
    layout->pages = p->batch + between(1, 3);
    if (layout->is_paged) {
        layout->table_rows = p->batch + between(1, 2), layout->table_width = between(1, 12);
        layout->table = draw_values(layout->table_rows * layout->table_width, layout->pages - 1);
    }
    const int64_t room = slot_positions(layout);
    p->seq_new = !appends ? 0 : between(0, min_i64(room, 20));
    if (p->seq_new || one_in(2)) layout->ends = draw_values(p->batch, room - p->seq_new);
    if (one_in(3)) layout->starts = draw_values(p->batch, room / 2);
    if (one_in(3)) layout->slots = draw_values(p->batch, slot_count(layout) - 1);
}

static tfan_attn_tensor draw_heads(role use, const tfan_kvcache_params *p, int64_t batch,
                                   int64_t rows, int64_t heads, int64_t dim) {
    return draw_tensor(use, p->dtype, (extents){3, {batch, rows, heads}, dim, on_gpu});
}

static tfan_kvcache_params draw_step(bool appends) {
    const int64_t kv_heads = draw_size(2), unit = on_gpu ? 8 : 1;
    tfan_kvcache_params p = {.batch = draw_size(4),
                             .seq_q = draw_size(one_in(3) ? 40 : 3),
                             .heads = kv_heads * draw_size(5),
                             .kv_heads = kv_heads,
                             .dim = round_up(between(1, one_in(4) ? 256 : 40), unit),
                             .dim_v = round_up(between(1, one_in(4) ? 256 : 40), unit),
                             .dtype =
                                 on_gpu ? (tfan_dtype)between(TFAN_BF16, TFAN_F16) : draw_dtype(),
                             .scale = 0.2f,
                             .softcap = one_in(4) ? 5 : 0,
                             .causal = one_in(2),
                             .reach_left = one_in(3) ? ONE_OF(int64_t, 1, 70, INT64_MAX) : 0,
                             .reach_right = one_in(3) ? ONE_OF(int64_t, 1, 9, 1 << 29) : 0,
                             .max_splits = one_in(3) ? ONE_OF(int64_t, 1, 2, INT64_MAX) : 0};
    draw_layout(&p, appends);
    const tfan_kvcache_layout *layout = &p.layout;
    const role caches = appends ? OUTPUT : INPUT;
    p.q = draw_heads(INPUT, &p, p.batch, p.seq_q, p.heads, p.dim);
    p.k_cache = draw_heads(caches, &p, layout->pages, layout->page_rows, kv_heads, p.dim);
    p.v_cache = draw_heads(caches, &p, layout->pages, layout->page_rows, kv_heads, p.dim_v);
    if (appends) {
        p.k = draw_heads(INPUT, &p, p.batch, p.seq_new, kv_heads, p.dim);
        p.v = draw_heads(INPUT, &p, p.batch, p.seq_new, kv_heads, p.dim_v);
    }
    p.out = draw_heads(OUTPUT, &p, p.batch, p.seq_q, p.heads, p.dim_v);
    p.lse = dense(OUTPUT, FLOATS, p.batch * p.heads * p.seq_q);
    if (one_in(2)) {
        const int64_t rows = slot_positions(layout) + p.seq_q, pairs = between(0, p.dim / 2);
        const tfan_dtype dtype = draw_dtype();
        p.rotation = (tfan_kvcache_rotation){dense(INPUT, dtype, rows * pairs),
                                             dense(INPUT, dtype, rows * pairs),
                                             rows,
                                             pairs,
                                             dtype,
                                             one_in(2)};
    }
    if (one_in(4)) p.sink = dense(INPUT, FLOATS, p.heads);
    if (one_in(4)) p.slopes = dense(INPUT, FLOATS, p.heads);
    return p;
}

static void refuse_step(api_call call, tfan_kvcache_params *p) {
    tfan_kvcache_layout *layout = &p->layout;
    REFUSES(call, p->batch, OUTSIDE(0, 1 << 29));
    REFUSES(call, p->seq_q, OUTSIDE(0, 1 << 29));
    REFUSES(call, p->seq_new, OUTSIDE(0, 1 << 29));
    REFUSES(call, p->heads, OUTSIDE(0, INT32_MAX));
    REFUSES(call, p->dim, OUTSIDE(1, 256));
    REFUSES(call, p->dtype, NOT_AN_ENUM);
    REFUSES(call, p->scale, NOT_A_FACTOR);
    REFUSES(call, p->reach_left, BELOW(0));
    REFUSES(call, p->max_splits, BELOW(0));
    REFUSES(call, p->rotation.pairs, OUTSIDE(0, p->dim / 2));
    REFUSES(call, layout->pages, OUTSIDE(0, INT32_MAX));
    REFUSES(call, layout->page_rows, OUTSIDE(0, 1 << 29));
    REFUSES(call, layout->table_width, OUTSIDE(0, 1 << 29));
    if (layout->is_paged) REFUSES(call, layout->table, NULL);
    if (p->rotation.pairs) REFUSES(call, p->rotation.sin, NULL);
    if (p->kv_heads > 0) REFUSES(call, p->v_cache.data, NULL);
    if (on_gpu || p->batch * p->seq_q * p->heads == 0) return;
    const int32_t *arrays[] = {layout->ends, layout->starts, layout->slots};
    for (int i = 0; i < COUNT_OF(arrays); i++)
        if (arrays[i]) REFUSES(call, ((int32_t *)arrays[i])[p->batch - 1], ONE_OF(int, -1, 999));
}

TRIAL(kvcache) {
    const bool appends = one_in(3);
    tfan_kvcache_params p = draw_step(appends);
    const api_call call = {&p, attend, attend_query};
    if (appends)
        expect_success(call);
    else
        expect_results(call);
    prepare_buffers(0xFF);
    refuse_step(call, &p);

    /* A GPU cannot refuse the layout's values, so it must stay within its tensors whatever they
     * are. */
    const int32_t *arrays[] = {p.layout.ends, p.layout.starts, p.layout.slots};
    for (int i = 0; i < COUNT_OF(arrays); i++) spoil(arrays[i], p.batch);
    spoil(p.layout.table, p.layout.table_rows * p.layout.table_width);
    if (on_gpu)
        expect_success(call);
    else
        expect_an_answer(call, true);

    for (int round = 0; round < 40; round++) {
        SCRAMBLE(&p.batch, &p.seq_q, &p.seq_new, &p.heads, &p.layout.pages, &p.layout.page_rows,
                 &p.layout.table_rows, &p.layout.table_width);
        p.kv_heads = ONE_OF(int64_t, p.heads, 1, wild());
        expect_an_answer(call, false);
    }
}
