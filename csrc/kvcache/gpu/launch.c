/* Plans and launches attention over a cache on a GPU. */
#include "attention/gpu/launch.h"

#include "attention/gpu/plan.h"
#include "gpu/kvcache/kernels.h"
#include "kvcache/kvcache.h"

/* Up to so many rows share a block's keys. */
enum { TALL_TILE = 64 };

static tfan_status run_warps(const void *kernel, const void *args, int64_t warps, int more_blocks,
                             const gpu_facts *facts, const tfan_device *device) {
    const gpu_launch launch = {.kernel = kernel,
                               .args = args,
                               .blocks =
                                   ceil_div(warps * facts->lanes, CACHE_PASS_THREADS) + more_blocks,
                               .threads = CACHE_PASS_THREADS,
                               .pdl = true};
    return gpu_run(&launch, device);
}

static int64_t rows_of_key_head(const tfan_kvcache_params *p) {
    return p->seq_q * (p->heads / p->kv_heads);
}

/* A prompt is limited by its products, in which attention's own kernels are faster. They read a
 * cache in which sequence b starts slot b. */
static bool suits_attention(const tfan_kvcache_params *p) {
    const tfan_kvcache_layout *layout = &p->layout;
    return p->seq_q > TALL_TILE / 4 && rows_of_key_head(p) > TALL_TILE && p->max_splits == 0 &&
           !layout->is_paged && !layout->slots && !layout->starts;
}

static const attn_variant *choose_variant(const tfan_kvcache_params *p, const gpu_facts *facts) {
    const attn_variant *v = kvcache_variants;
    while (v->kernel && (v->dtype != p->dtype || v->dim < max_i64(p->dim, p->dim_v) ||
                         v->shared_bytes > facts->shared_bytes ||
                         (v->query_tile > 16 && 2 * rows_of_key_head(p) <= v->query_tile)))
        v++;
    return v;
}

/* One block alone reads slowly, so all should end together. If the splits can be made to fit in one
 * wave, they are; otherwise they are made short enough that the last wave matters little. */
static int spare_splits(const tfan_kvcache_params *p, int key_tile, int64_t split_blocks,
                        int resident) {
    const int64_t wave = resident / split_blocks;
    const int64_t wanted =
        2 * p->batch <= wave ? wave - p->batch : 3 * (int64_t)resident / split_blocks;
    const int64_t keys = min_i64(slot_positions(&p->layout), window_side(p->reach_left) + p->seq_q);
    return p->max_splits == 1 ? 0 : (int)min_i64(wanted, p->batch * (keys / key_tile / 2));
}

static tfan_status plan_main(kvcache_args *args, const gpu_facts *facts, const tfan_device *device,
                             gpu_launch *launch) {
    const tfan_kvcache_params *p = &args->p;
    const attn_variant *variant = choose_variant(p, facts);
    REQUIRE(
        variant->kernel, TFAN_UNSUPPORTED,
        "no kernel for a cache of this dtype and head dim fits in this GPU's %d bytes of shared "
        "memory",
        facts->shared_bytes);
    const int64_t row_tiles = ceil_div(rows_of_key_head(p), variant->query_tile);
    const int64_t split_blocks = row_tiles * p->kv_heads;
    TRY(check_tile_count(max_i64(p->batch * split_blocks, rows_of_key_head(p))));
    *launch = (gpu_launch){.kernel = variant->kernel,
                           .args = args,
                           .threads = variant->threads,
                           .shared_bytes = variant->shared_bytes,
                           .pdl = true};
    int resident = 0;
    TRY(gpu_resident_blocks(launch, device, &resident));
    args->key_tile = variant->key_tile;
    args->row_tiles = (int)row_tiles;
    args->spare_splits = spare_splits(p, variant->key_tile, split_blocks, resident);
    launch->blocks = (p->batch + args->spare_splits) * split_blocks;
    return success();
}

tfan_status kvcache_attend_gpu(const tfan_kvcache_params *p, const tfan_device *device,
                               scratch memory) {
    gpu_facts facts = {0};
    TRY(gpu_select(device, &facts));
    const int64_t moves = new_rows(p) + turned_queries(p);
    if (p->seq_q * p->heads == 0) {
        CLAIM_SCRATCH(memory, 0);
        return run_warps(kvcache_prepare_kernel, &(kvcache_args){.p = *p}, moves, 1, &facts,
                         device);
    }
    tfan_attn_params attention = as_attention(p);
    kvcache_args args = {.p = *p,
                         .key_tile = 1,
                         .options = options_of(&attention),
                         .scale_log2 = scale_in_base_2(&attention),
                         .group = (int)(p->heads / p->kv_heads)};
    gpu_launch main = {0};
    size_t attention_bytes = 0;
    const bool is_attentions = suits_attention(p);
    if (is_attentions) {
        static const int32_t any_lengths;
        attention.keys.lengths = &any_lengths;
        TRY(attn_gpu(&attention, NULL, device, (scratch){.size_query = &attention_bytes}));
    } else {
        TRY(plan_main(&args, &facts, device, &main));
    }

    const int64_t sequence_rows = p->seq_q * p->heads;
    const int64_t partial_rows =
        args.spare_splits ? (p->batch + args.spare_splits) * sequence_rows : 0;
    scratch_divider divider = {memory.given.data, 0};
    const tfan_workspace for_attention = {take_scratch(&divider, (int64_t)attention_bytes),
                                          attention_bytes};
    args.queries = attention.q = queries_of(p, take_scratch(&divider, turned_query_bytes(p)));
    args.partial_out = take_scratch(&divider, 4 * partial_rows * p->dim_v);
    args.partial_lse = take_scratch(&divider, 4 * partial_rows);
    args.first_splits = take_scratch(&divider, 4 * (p->batch + 1));
    attention.keys.lengths = args.lengths = take_scratch(&divider, 4 * p->batch);
    CLAIM_SCRATCH(memory, divider.used);

    TRY(run_warps(kvcache_prepare_kernel, &args, moves, 1, &facts, device));
    TRY(is_attentions ? attn_gpu(&attention, NULL, device, (scratch){.given = for_attention})
                      : gpu_run(&main, device));
    if (!is_attentions && !args.spare_splits) return success();
    return run_warps(kvcache_merge_kernel, &args,
                     p->batch * sequence_rows * ceil_div(p->dim_v, MERGE_COLUMNS), 0, &facts,
                     device);
}
