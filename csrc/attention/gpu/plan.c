#include "plan.h"

#include <float.h>
#include <math.h>

static bool changes_scores(const tfan_attn_params *p) {
    return p->softcap > 0 || p->bias.data || p->slopes;
}

bool has_options(const tfan_attn_params *p) {
    return changes_scores(p) || p->mask.data || p->dropout > 0;
}

variant_kind kind_of(const tfan_attn_params *p) {
    return p->fp8 ? KIND_FP8 : has_options(p) ? KIND_GENERAL : KIND_PLAIN;
}

bool variant_suits(const attn_variant *variant, variant_kind kind, const tfan_attn_params *p) {
    return variant->dtype == p->dtype && variant->kind == kind && variant->dim >= p->dim &&
           VALUE_DIM(variant->dim) >= p->dim_v;
}

tfan_status check_tile_count(int64_t tiles) {
    REQUIRE(tiles < 1 << 29, TFAN_UNSUPPORTED,
            "batch * heads * tiles is %lld; a GPU takes fewer than 2^29", (long long)tiles);
    return success();
}

attn_batch batch_of(const tfan_attn_params *p) {
    return (attn_batch){{p->queries, (int)p->batch, (int)p->seq_q},
                        {p->keys, (int)p->batch, (int)p->seq_k},
                        attn_window_of(p),
                        p->shifts};
}

static bool has_aligned_rows(const tfan_attn_matrix *m, int element_bytes) {
    const int64_t strides = m->batch_stride | m->head_stride | m->query_stride;
    return m->data && m->key_stride == 1 && aligned_16(m->data) &&
           strides * element_bytes % 16 == 0;
}

attn_options options_of(const tfan_attn_params *p) {
    return (attn_options){
        .mask = p->mask,
        .bias = p->bias,
        .slopes = p->slopes,
        .slopes_batch_stride = p->slopes_batch_stride,
        .shifts = p->shifts,
        .seeds = p->dropout > 0 ? p->seeds : NULL,
        .dropout = dropout_rule_of(p->dropout),
        .heads = (int)p->heads,
        .bias_factor = p->bias_before_scale ? fmaxf(p->scale * LOG2_E, FLT_TRUE_MIN) : LOG2_E,
        .cap_in = p->softcap > 0 ? fminf(p->scale / p->softcap, FLT_MAX) : 0,
        .cap_out = fminf(p->softcap * LOG2_E, FLT_MAX),
        .changes_scores = changes_scores(p),
        .bias_is_staged = p->bias.dtype == p->dtype && has_aligned_rows(&p->bias, 2),
        .mask_is_aligned = has_aligned_rows(&p->mask, 1)};
}

/* A scale of 0 becomes the smallest normal float, which keeps masked scores at -inf. */
float scale_in_base_2(const tfan_attn_params *p) { return fmaxf(p->scale * LOG2_E, FLT_MIN); }

bool tiles_are_uneven(const tfan_attn_params *p, int64_t tiles) {
    const bool banded = p->causal || p->reach_left || p->reach_right;
    return (banded && tiles > 1) || p->mask.data || p->queries.lengths || p->keys.lengths;
}

/* Weighted by their work, exponentially distributed lengths average three times their mean. */
int64_t typical_rows(const tfan_attn_params *p, int64_t rows) {
    return attn_is_packed(p) ? min_i64(rows, 3 * rows / max_i64(p->batch, 1)) : rows;
}

int64_t rows_in_reach(const tfan_attn_params *p, int64_t rows, int64_t tile_rows) {
    const attn_window window = attn_window_of(p);
    return min_i64(typical_rows(p, rows), (int64_t)window.left + window.right + tile_rows);
}

static tile_marks take_marks(const attn_mark_args *args, int64_t batch, int64_t lines,
                             int64_t line_tiles, scratch_divider *divider) {
    const int64_t line_words = ceil_div(line_tiles, 32), head_words = lines * line_words;
    const int64_t bytes = (int64_t)sizeof(mark_word) * batch * args->head_groups * head_words;
    return (tile_marks){.words = take_scratch(divider, bytes),
                        .batch_stride =
                            args->mask.batch_stride ? args->head_groups * head_words : 0,
                        .head_stride = args->mask.head_stride ? head_words : 0,
                        .line_words = (int)line_words};
}

attn_mark_args plan_marks(const tfan_attn_params *p, const attn_variant *variant, int tile_heads,
                          bool by_query, bool by_key, scratch_divider *divider) {
    if (!p->mask.data || tile_heads == 0 || p->batch == 0) return (attn_mark_args){0};
    const int64_t batch = p->mask.batch_stride ? p->batch : 1;
    const int64_t query_tiles = ceil_div(p->seq_q, variant->query_tile);
    const int64_t key_tiles = ceil_div(p->seq_k, variant->key_tile);
    const size_t used_before = divider->used;
    attn_mark_args args = {.mask = p->mask,
                           .seq_q = (int)p->seq_q,
                           .seq_k = (int)p->seq_k,
                           .query_tile = variant->query_tile,
                           .key_tile = variant->key_tile,
                           .tile_heads = p->mask.head_stride ? tile_heads : 1,
                           .head_groups = p->mask.head_stride ? (int)(p->heads / tile_heads) : 1,
                           .reads_chunks = has_aligned_rows(&p->mask, 1)};
    args.tiles = batch * args.head_groups * query_tiles * key_tiles;
    if (by_query) args.by_query = take_marks(&args, batch, query_tiles, key_tiles, divider);
    if (by_key) args.by_key = take_marks(&args, batch, key_tiles, query_tiles, divider);
    args.bytes = divider->used - used_before;
    return args;
}

tfan_status run_pass(const void *kernel, const void *args, int64_t blocks,
                     const tfan_device *device) {
    const gpu_launch launch = {
        .kernel = kernel, .args = args, .blocks = blocks, .threads = PASS_THREADS, .pdl = true};
    return gpu_run(&launch, device);
}

tfan_status run_marking(const attn_mark_args *args, const gpu_facts *facts,
                        const tfan_device *device) {
    if (args->tiles == 0) return success();
    TRY(gpu_zero(args->by_query.words ? args->by_query.words : args->by_key.words, args->bytes,
                 device));
    return run_pass(attn_mark_kernel, args, ceil_div(args->tiles, PASS_THREADS / facts->lanes),
                    device);
}
