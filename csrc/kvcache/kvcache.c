/* Attention over a cache: checks a call and hands it to the device's kernels. Messages use the
 * names of the Python arguments. */
#include "kvcache.h"

#include "attention/checks.h"
#include "cpu/attention/attention.h"
#include "cpu/kvcache/kvcache.h"

/* As in attention, an emulated GPU leaves fp32 to the CPU. */
#define caches_on_gpu(p, device) (runs_on_gpu(device) && (p)->dtype != TFAN_F32)

static int64_t query_rows(const tfan_kvcache_params *p) { return p->batch * p->seq_q * p->heads; }

static tfan_status check_sizes(const tfan_kvcache_params *p) {
    const tfan_kvcache_layout *layout = &p->layout;
    TRY(check_attn_size("the batch size", p->batch, 0, ATTN_MAX_SEQ));
    TRY(check_attn_size("q's sequence length", p->seq_q, 0, ATTN_MAX_SEQ));
    TRY(check_attn_size("k's sequence length", p->seq_new, 0, ATTN_MAX_SEQ));
    TRY(check_attn_size("k_cache's first dimension", layout->pages, 0, INT32_MAX));
    TRY(check_attn_size("k_cache's second dimension", layout->page_rows, 0, ATTN_MAX_SEQ));
    TRY(check_attn_size("block_table's height", layout->table_rows, 0, INT32_MAX));
    TRY(check_attn_size("block_table's width", layout->table_width, 0, ATTN_MAX_SEQ));
    TRY(check_attn_size("the room for one sequence", slot_positions(layout), 0, ATTN_MAX_SEQ));
    TRY(check_attn_size("rotary_cos's height", p->rotation.rows, 0, INT32_MAX));
    REQUIRE(p->seq_new == 0 || layout->ends || p->batch == 0, TFAN_INVALID,
            "cache_seqlens is None; with k and v it must say where they go");
    REQUIRE(layout->slots || p->batch <= slot_count(layout), TFAN_INVALID,
            "%s has room for %lld sequences; without cache_batch_idx it needs one for each of q's "
            "%lld",
            layout->is_paged ? "block_table" : "k_cache", (long long)slot_count(layout),
            (long long)p->batch);
    REQUIRE(layout->is_paged ? layout->table || layout->table_rows * layout->table_width == 0
                             : !layout->table,
            TFAN_INVALID, "the table must be given if and only if is_paged is set");
    return check_attn_reaches(p->reach_left, p->reach_right);
}

static tfan_status check_rotation(const tfan_kvcache_params *p) {
    const tfan_kvcache_rotation *rotation = &p->rotation;
    TRY(check_attn_size("rotary_cos's width", rotation->pairs, 0, p->dim / 2));
    if (rotation->pairs * rotation->rows == 0) return success();
    REQUIRE(rotation->cos && rotation->sin, TFAN_INVALID, "cos and sin must not be NULL");
    return check_dtype("rotary_cos", rotation->dtype);
}

static tfan_status check_step(const tfan_kvcache_params *p, const tfan_device *device) {
    TRY(check_call(p, device));
    TRY(check_sizes(p));
    TRY(check_attn_size("q's head dim", p->dim, 1, TFAN_KVCACHE_MAX_DIM));
    TRY(check_attn_size("v's head dim", p->dim_v, 1, TFAN_KVCACHE_MAX_DIM));
    const tfan_attn_params attention = as_attention(p);
    TRY(check_attn_options(&attention, device));
    REQUIRE((double)p->batch * (double)p->seq_new * (double)p->kv_heads < 0x1p48, TFAN_INVALID,
            "batch * heads * k's sequence length must be below 2^48");
    TRY(check_rotation(p));
    TRY(check_attn_size("num_splits", p->max_splits, 0, INT64_MAX));
    const bool has_cache = p->layout.pages > 0 && p->layout.page_rows > 0 && p->kv_heads > 0;
    TRY(check_attn_tensor("q", &p->q, query_rows(p), device));
    TRY(check_attn_tensor("k", &p->k, new_rows(p), device));
    TRY(check_attn_tensor("v", &p->v, new_rows(p), device));
    TRY(check_attn_tensor("out", &p->out, query_rows(p), device));
    REQUIRE(p->lse || query_rows(p) == 0, TFAN_INVALID, "lse must not be NULL");
    TRY(check_attn_tensor("k_cache", &p->k_cache, has_cache, device));
    return check_attn_tensor("v_cache", &p->v_cache, has_cache, device);
}

/* Of the positions from `first` up to `end`. */
static tfan_status check_pages(const tfan_kvcache_layout *layout, int slot, int first, int end) {
    for (int position = first; layout->is_paged && position < end;) {
        const cache_place place = place_of(layout, slot, position);
        REQUIRE(page_exists(layout, place), TFAN_INVALID,
                "block_table[%d, %lld] is %d; it must be one of k_cache's %lld pages", slot,
                (long long)(position / layout->page_rows), place.page, (long long)layout->pages);
        position += (int)layout->page_rows - place.row;
    }
    return success();
}

static tfan_status check_sequence(const tfan_kvcache_params *p, int b) {
    const cached_sequence s = cached_sequence_of(p, b);
    const long long positions = slot_positions(&p->layout);
    REQUIRE(s.fault != SLOT_IS_WRONG, TFAN_INVALID,
            "cache_batch_idx[%d] is %d; it must be one of the cache's %lld sequences", b, s.slot,
            (long long)slot_count(&p->layout));
    REQUIRE(s.fault != END_IS_WRONG, TFAN_INVALID,
            "cache_seqlens[%d] is %d; it must not be negative, and with the %lld new keys must fit "
            "in the %lld that a sequence has room for",
            b, s.end, (long long)p->seq_new, positions);
    REQUIRE(s.fault != START_IS_WRONG, TFAN_INVALID,
            "cache_leftpad[%d] is %d; it must be from 0 to the %lld that a sequence has room for",
            b, s.start, positions);
    REQUIRE(s.fault != ROTATION_IS_SHORT, TFAN_INVALID,
            "rotary_cos has %lld rows; with cache_seqlens[%d] at %d it needs %lld",
            (long long)p->rotation.rows, b, s.end, (long long)(s.end + turned_positions(p)));
    return check_pages(&p->layout, s.slot, (int)min_i64(s.first, s.end), s.end + (int)p->seq_new);
}

tfan_status tfan_kvcache_check_layout(const tfan_kvcache_params *p) {
    REQUIRE(p, TFAN_INVALID, "params must not be NULL");
    TRY(check_sizes(p));
    const bool has_work = p->kv_heads > 0 && (p->seq_q > 0 || p->seq_new > 0);
    for (int b = 0; has_work && b < p->batch; b++) TRY(check_sequence(p, b));
    return success();
}

/* Sequence by sequence, each as an ordinary call. One whose pages are scattered is gathered first.
 */
static tfan_status attend_on_cpu(const tfan_kvcache_params *p, const tfan_device *device,
                                 scratch memory) {
    tfan_attn_params one = as_attention(p);
    one.batch = 1;
    scratch_divider divider = {memory.given.data, 0};
    const bool attends = query_rows(p) > 0;
    void *for_attention =
        take_scratch(&divider, attends ? (int64_t)attn_fwd_cpu_workspace(&one, device) : 0);
    void *turned = take_scratch(&divider, turned_query_bytes(p));
    void *gathered = take_scratch(&divider, attends ? kvcache_gather_cpu_bytes(p) : 0);
    CLAIM_SCRATCH(memory, divider.used);
    TRY(tfan_kvcache_check_layout(p));

    kvcache_append_cpu(p, device);
    kvcache_turn_queries_cpu(p, turned, device);
    const tfan_attn_tensor queries = one.q = queries_of(p, turned);
    for (int b = 0; attends && b < p->batch; b++) {
        const cached_sequence s = cached_sequence_of(p, b);
        one.seq_k = s.band.seq_k;
        if (one.seq_k > 0) kvcache_gather_cpu(p, &s, gathered, &one.k, &one.v, device);
        one.q.data = head_row(&queries, p->dtype, b, 0, 0);
        one.out.data = head_row(&p->out, p->dtype, b, 0, 0);
        one.lse = p->lse + b * p->heads * p->seq_q;
        if (p->slopes) one.slopes = p->slopes + b * p->slopes_batch_stride;
        attn_fwd_cpu(&one, device, for_attention);
    }
    return success();
}

static tfan_status attend(const tfan_kvcache_params *p, const tfan_device *device, scratch memory) {
    TRY(check_step(p, device));
    if (query_rows(p) == 0 && new_rows(p) == 0) {
        CLAIM_SCRATCH(memory, 0);
        return success();
    }
    if (caches_on_gpu(p, device)) return kvcache_attend_gpu(p, device, memory);
    return attend_on_cpu(p, device, memory);
}

tfan_status tfan_kvcache_attend_workspace(const tfan_kvcache_params *p, const tfan_device *device,
                                          size_t *bytes) {
    REQUIRE(bytes, TFAN_INVALID, "bytes must not be NULL");
    return attend(p, device, (scratch){.size_query = bytes});
}

tfan_status tfan_kvcache_attend(const tfan_kvcache_params *p, const tfan_device *device,
                                tfan_workspace workspace) {
    return attend(p, device, (scratch){.given = workspace});
}
