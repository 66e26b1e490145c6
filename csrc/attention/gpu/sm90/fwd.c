/* Plans and launches attention's forward on sm_90. */
#include <math.h>

#include "attention/gpu/launch.h"
#include "plan.h"

/* As a head_shift: all of a tile's rows are one head's. */
enum { UNFOLDED = 30 };

/* A decoding step, or a short chunk of a long prompt. */
static bool has_few_queries(const tfan_attn_params *p) {
    return !attn_is_packed(p) && p->seq_q > 0 && p->seq_k > 128 && p->seq_k >= 4 * p->seq_q;
}

/* In steps of one query against one key tile. A third warpgroup hides more of the softmax, which
 * makes its steps cheaper, but its taller tiles waste more at the edge and on the diagonal. */
static double estimate_time(const tfan_attn_params *p, const attn_variant *variant, int blocks) {
    const int64_t seq_q = typical_rows(p, p->seq_q), seq_k = typical_rows(p, p->seq_k);
    const int64_t tiles = ceil_div(seq_q, variant->query_tile);
    const double all_tiles = (double)p->batch * (double)p->heads * (double)tiles;
    const int64_t most_keys = rows_in_reach(p, p->seq_k, variant->query_tile);
    const double most_steps = (double)ceil_div(most_keys, variant->key_tile);
    const double step_cost = variant->query_tile * (variant->query_tile > 128 ? 0.89 : 1.0);
    if (!p->causal || most_keys < seq_k) return ceil(all_tiles / blocks) * most_steps * step_cost;
    const double mean_tile_end = (double)((tiles + 1) * variant->query_tile) / 2;
    const double mean_keys = fmax((double)(seq_k - seq_q) + mean_tile_end, (double)seq_k / 2);
    return fmax(all_tiles / blocks * mean_keys / variant->key_tile, most_steps) * step_cost;
}

static const attn_variant *choose_variant(const tfan_attn_params *p, bool for_partials,
                                          int blocks) {
    const variant_kind kind = for_partials && !p->fp8 ? KIND_GENERAL : kind_of(p);
    const attn_variant *best = NULL;
    for (const attn_variant *v = p->fp8 ? attn_fwd_sm90_fp8_variants : attn_fwd_sm90_variants;
         v->kernel; v++)
        if (variant_suits(v, kind, p) && (v->query_tile == 128 || !for_partials) &&
            (!best ||
             (v->dim == best->dim && estimate_time(p, v, blocks) < estimate_time(p, best, blocks))))
            best = v;
    return best;
}

/* Heads that share a tile read their keys once. Options tell heads apart, and padded queries would
 * have to be trimmed in each head, so neither is folded; nor are FP8 tiles, which have one head. */
static void choose_fold(const tfan_attn_params *p, const attn_variant *variant,
                        attn_partials *partials) {
    if (kind_of(p) != KIND_PLAIN || p->queries.lengths) return;
    int shift = 0;
    while (1 << shift < p->seq_q) shift++;
    for (int fold = 2; fold <= variant->query_tile >> shift; fold++)
        if (p->heads / p->kv_heads % fold == 0) partials->fold = fold, partials->head_shift = shift;
}

/* Times are in steps. Writing and merging a full tile of partial results takes about three. */
static int choose_splits(const tfan_attn_params *p, const attn_variant *variant, int64_t tiles,
                         int fold, int blocks) {
    const int64_t rows = min_i64(p->seq_q, variant->query_tile);
    const int64_t steps = ceil_div(rows_in_reach(p, p->seq_k, rows), variant->key_tile);
    const double tile_cost = 1, merge_cost = 3.0 * (double)(rows * fold) / variant->query_tile;
    int best = 1;
    double best_time = INFINITY;
    for (int splits = 1; splits <= steps && splits * tiles <= 4 * (int64_t)blocks; splits++) {
        const double time =
            (double)ceil_div(splits * tiles, blocks) *
            ((double)ceil_div(steps, splits) + tile_cost + (splits > 1 ? merge_cost : 0));
        if (time < 0.97 * best_time) best = splits, best_time = time;
    }
    return best;
}

static bool has_partials(const attn_partials *partials) {
    return partials->splits > 1 || partials->fold > 1;
}

/* Returns the variant. */
static const attn_variant *plan_partials(const tfan_attn_params *p, int blocks,
                                         attn_partials *partials) {
    *partials = (attn_partials){.splits = 1, .fold = 1, .head_shift = UNFOLDED};
    const attn_variant *variant =
        has_few_queries(p) && p->batch * p->heads > 0 ? choose_variant(p, true, blocks) : NULL;
    if (variant) {
        choose_fold(p, variant, partials);
        const int64_t tiles =
            p->batch * p->heads / partials->fold * ceil_div(p->seq_q, variant->query_tile);
        partials->splits = choose_splits(p, variant, tiles, partials->fold, blocks);
    }
    return has_partials(partials) ? variant : choose_variant(p, false, blocks);
}

static tfan_status plan_tiles(const tfan_attn_params *p, const attn_variant *variant, int blocks,
                              attn_fwd_args *args) {
    const int64_t batch = attn_tensor_batch(p);
    const int64_t tiles = p->seq_q ? scratch_tiles(&args->batch.queries, variant->query_tile) : 0;
    TRY(check_tile_count(batch * p->heads * max_i64(tiles, 1)));
    if (p->fp8)
        TRY(check_tile_count(batch * p->kv_heads *
                             scratch_tiles(&args->batch.keys, FP8_TILE_ROWS)));
    const attn_partials *partials = &args->partials;
    const tile_order order = attn_is_packed(p)            ? ORDER_PACKED
                             : tiles_are_uneven(p, tiles) ? ORDER_PAIRED
                                                          : ORDER_EVEN;
    args->schedule =
        plan_schedule(order, (int)batch, sequences_abreast(p, (int)batch),
                      args->heads / partials->fold * partials->splits, (int)tiles, blocks);
    args->schedule.in_order |= p->overlapped;
    /* Under a window only a head's first tiles are short, so it takes more heads to level the end.
     * Eight neighbouring tiles still run together, and share their keys in L2. */
    if (order == ORDER_PAIRED && p->reach_left && args->schedule.trailing_heads < blocks / 8)
        set_trailing_heads(&args->schedule, blocks / 8);
    return success();
}

/* Returns how many bytes it takes. */
static size_t divide_scratch(const tfan_attn_params *p, const attn_variant *variant, void *memory,
                             attn_fwd_args *args, attn_mark_args *marking,
                             attn_fp8_args *quantizing) {
    scratch_divider divider = {memory, 0};
    if (p->fp8) *quantizing = plan_fp8_tiles(p, NULL, variant->dim, args->fp8, &divider);
    if (has_partials(&args->partials)) {
        const int64_t row_bytes = 4 * p->batch * p->heads * p->seq_q * args->partials.splits;
        args->partials.out = take_scratch(&divider, row_bytes * VALUE_DIM(variant->dim));
        args->partials.lse = take_scratch(&divider, row_bytes);
    }
    take_schedule_scratch(&args->schedule, &divider);
    *marking = plan_marks(p, variant, 1, true, false, &divider);
    args->marks = marking->by_query;
    return divider.used;
}

static tfan_status encode_operands(const tfan_attn_params *p, const attn_variant *variant,
                                   attn_fwd_args *args) {
    const int box_rows = (int)min_i64(variant->query_tile, 1 << args->partials.head_shift);
    TRY(encode_queries(&args->q, p, &p->q, p->dim, box_rows, variant->query_tile / box_rows));
    return encode_keys(&args->k, &args->v, p, variant->key_tile);
}

static tfan_status run_combine(const tfan_attn_params *p, const attn_variant *variant,
                               const attn_fwd_args *fwd, const tfan_device *device) {
    const attn_combine_args args = {.partials = fwd->partials,
                                    .out = p->out,
                                    .lse = p->lse,
                                    .remainder = p->remainder,
                                    .sink = p->sink,
                                    .queries = fwd->batch.queries,
                                    .heads = fwd->heads,
                                    .dim_v = fwd->dim_v,
                                    .partial_dim = VALUE_DIM(variant->dim),
                                    .gate = fwd->gate};
    return run_pass(p->dtype == TFAN_F16 ? attn_combine_f16_kernel : attn_combine_bf16_kernel,
                    &args, ceil_div(p->batch * p->heads * p->seq_q, PASS_WARPS), device);
}

bool attn_fwd_sm90_takes_fp8(const tfan_attn_params *p) { return !has_options(p) && !p->probs; }

tfan_status attn_fwd_sm90(const tfan_attn_params *p, fp8_gate gate, const tfan_device *device,
                          const gpu_facts *facts, scratch memory) {
    const int blocks = facts->sms;
    attn_partials partials;
    const attn_variant *variant = plan_partials(p, blocks, &partials);
    REQUIRE(variant, TFAN_UNSUPPORTED, "no sm_90 attention kernel takes this dtype and head dim");
    attn_fwd_args args = {.out = p->out,
                          .lse = p->lse,
                          .remainder = p->remainder,
                          .batch = batch_of(p),
                          .partials = partials,
                          .heads = (int)p->heads,
                          .dim_v = (int)p->dim_v,
                          .scale_log2 = scale_in_base_2(p),
                          .options = options_of(p),
                          .gate = gate};
    attn_mark_args marking;
    attn_fp8_args quantizing;
    TRY(plan_tiles(p, variant, blocks, &args));
    CLAIM_SCRATCH(memory, divide_scratch(p, variant, NULL, &args, &marking, &quantizing));
    if (args.schedule.units == 0) return success();
    divide_scratch(p, variant, memory.given.data, &args, &marking, &quantizing);
    args.group = (int)(p->heads / p->kv_heads);
    args.sink = args.partials.out ? NULL : p->sink;

    if (!p->fp8) TRY(encode_operands(p, variant, &args));
    if (p->fp8) TRY(run_fp8_quantizer(quantizing, gate, variant, device));
    TRY(run_marking(&marking, facts, device));
    if (args.schedule.units_taken)
        TRY(run_listing(&(attn_list_args){args.batch, args.schedule, variant->query_tile, false},
                        device));
    TRY(run_persistent(variant, &args, &args.schedule, device));
    if (args.partials.out) TRY(run_combine(p, variant, &args, device));
    return p->probs ? attn_probs_gpu(p, device) : success();
}
