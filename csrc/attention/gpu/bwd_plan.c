#include "bwd_plan.h"

#include <math.h>

/* One block sums dk and dv over a whole group of query heads, unless that leaves the GPU short of
 * work. Then the group is split, at the price of fp32 partial sums. Times are in steps. */
static int choose_splits(const tfan_attn_params *p, const attn_variant *variant, int blocks) {
    const double tile_overhead = 2, partial_sum_cost = 0.05;
    const int64_t group = p->heads / p->kv_heads;
    if (variant->key_tile < 2 * FRAGMENT_ROWS) return 1; /* a finish kernel's least */
    const int64_t key_tiles =
        attn_tensor_batch(p) * p->kv_heads * ceil_div(p->seq_k, variant->key_tile);
    const int64_t query_tiles =
        ceil_div(rows_in_reach(p, p->seq_q, variant->key_tile), variant->query_tile);
    int best = 1;
    double best_time = INFINITY;
    for (int splits = 1; splits <= group && splits * max_i64(key_tiles, 1) <= 8 * (int64_t)blocks;
         splits++) {
        if (group % splits != 0) continue;
        const double tiles = (double)(key_tiles * splits);
        const double longest = (double)(query_tiles * group) / splits + tile_overhead;
        const double time =
            (p->causal ? fmax(longest, tiles / blocks * (longest + tile_overhead) / 2)
                       : ceil(tiles / blocks) * longest) +
            (splits > 1 ? tiles * partial_sum_cost : 0);
        if (time < best_time) best = splits, best_time = time;
    }
    return best;
}

/* Decides which heads and sequences one block takes. */
static tfan_status divide_heads(const tfan_attn_bwd_params *bwd, int blocks, bwd_plan *plan) {
    const tfan_attn_params *p = &bwd->fwd;
    head_division *division = &plan->division;
    const bool orders_dbias = p->deterministic && bwd->dbias.data;
    REQUIRE(!orders_dbias || bwd->dbias.key_stride || p->seq_k <= 1, TFAN_UNSUPPORTED,
            "deterministic is True, but a GPU sums the gradient of a bias that is broadcast along "
            "the keys in no fixed order");
    *division = (head_division){
        .kv_heads = (int)p->kv_heads, .splits = 1, .serial_sequences = 1, .serial_heads = 1};
    if (p->kv_heads == 0) return success();
    if (orders_dbias && !bwd->dbias.batch_stride)
        division->serial_sequences = (int)max_i64(p->batch, 1);
    if (orders_dbias && !bwd->dbias.head_stride)
        division->serial_heads = (int)p->kv_heads;
    else
        division->splits = choose_splits(p, plan->main, blocks);
    division->heads_per_split = (int)(p->heads / p->kv_heads / division->splits);
    return success();
}

tfan_status plan_backward(const tfan_attn_bwd_params *bwd, const attn_variant *variant, int blocks,
                          bwd_plan *plan) {
    const tfan_attn_params *p = &bwd->fwd;
    const bool sums_dq = bwd->dq.data && variant->kind != KIND_SHORT;
    *plan = (bwd_plan){.main = variant,
                       .batch = batch_of(p),
                       .sums_dq = sums_dq,
                       .orders_dq = p->deterministic && sums_dq && p->seq_k > variant->key_tile,
                       .dk = {.tensor = bwd->dk, .dim = (int)p->dim, .factor = p->scale},
                       .dv = {.tensor = bwd->dv, .dim = (int)p->dim_v, .factor = 1}};
    /* Prepare then takes the pack's rows as one sequence, with no gaps. */
    if (variant->kind == KIND_SHORT)
        plan->batch.queries = (batch_side){.count = 1, .rows = (int)p->seq_q};
    TRY(divide_heads(bwd, blocks, plan));

    const int64_t batch = attn_tensor_batch(p);
    const int64_t query_tiles = scratch_tiles(&plan->batch.queries, BWD_QUERY_TILE(variant->dim));
    const int64_t key_tiles = scratch_tiles(&plan->batch.keys, variant->key_tile);
    TRY(check_tile_count(batch * max_i64(p->heads, p->kv_heads) *
                         max_i64(max_i64(query_tiles, key_tiles), 1)));
    plan->query_tiles = (int)query_tiles;
    plan->key_tiles = (int)key_tiles;
    plan->all_query_tiles = batch * p->heads * query_tiles;
    plan->zeroed_tiles = (int)plan->all_query_tiles;
    plan->all_key_tiles = batch * p->kv_heads * key_tiles;
    return success();
}

static void take_partial_sums(attn_key_gradient *gradient, const bwd_plan *plan, int width,
                              scratch_divider *divider) {
    if (!gradient->tensor.data || plan->division.splits == 1) return;
    gradient->split_floats = plan->all_key_tiles * plan->main->key_tile * width;
    gradient->fragments = take_scratch(divider, 4 * gradient->split_floats * plan->division.splits);
}

void take_backward_scratch(bwd_plan *plan, scratch_divider *divider) {
    const int dim = plan->main->dim;
    const int64_t query_bytes = 4 * plan->all_query_tiles * BWD_QUERY_TILE(dim);
    plan->stats = take_scratch(divider, 2 * query_bytes);
    if (plan->sums_dq)
        plan->dq_fragments = take_scratch(divider, (1 + plan->sums_twice) * query_bytes * dim);
    take_partial_sums(&plan->dk, plan, dim, divider);
    take_partial_sums(&plan->dv, plan, VALUE_DIM(dim), divider);
}

bool needs_main_kernel(const tfan_attn_bwd_params *bwd) {
    return (bwd->dq.data || bwd->dk.data || bwd->dv.data || bwd->dbias.data) && bwd->fwd.seq_k > 0;
}

tfan_status run_prepare(const tfan_attn_bwd_params *bwd, const bwd_plan *plan, int *dq_semaphores,
                        int *counters, int counter_count, const tfan_device *device) {
    const tfan_attn_params *p = &bwd->fwd;
    const attn_prepare_variant *variant = attn_prepare_variants;
    while (variant->kernel && (variant->dtype != p->dtype || variant->dim != plan->main->dim))
        variant++;
    const float gain = p->dropout < 1 ? dropout_rule_of(p->dropout).gain : 1;
    const attn_bwd_prepare_args args = {.out = p->out,
                                        .dout = bwd->dout,
                                        .remainder = p->remainder,
                                        .lse = p->lse,
                                        .dlse = bwd->dlse,
                                        .stats = plan->stats,
                                        .dq_fragments = plan->dq_fragments,
                                        .zeroed_tiles = plan->zeroed_tiles,
                                        .dq_semaphores = dq_semaphores,
                                        .counters = counters,
                                        .counter_count = counter_count,
                                        .queries = plan->batch.queries,
                                        .heads = (int)p->heads,
                                        .query_tiles = plan->query_tiles,
                                        .dim_v = (int)p->dim_v,
                                        .log2_gain = log2f(gain),
                                        .inverse_gain = 1 / gain,
                                        .second_set =
                                            plan->sums_twice ? (int)plan->all_query_tiles : 0,
                                        .first_twice_summed = plan->first_twice_summed};
    if (bwd->dbias.data) TRY(gpu_zero(bwd->dbias.data, 4 * attn_dbias_count(bwd), device));
    TRY(run_pass(variant->kernel, &args, plan->all_query_tiles, device));
    const attn_dsink_args dsink = {.sink = p->sink,
                                   .stats = args.stats,
                                   .dsink = bwd->dsink,
                                   .batch = (int)attn_tensor_batch(p),
                                   .heads = args.heads,
                                   .query_tiles = args.query_tiles,
                                   .query_tile = BWD_QUERY_TILE(variant->dim),
                                   .queries = batch_of(p).queries};
    return run_pass(plan->main->kind == KIND_SHORT ? attn_dsink_by_rows_kernel : attn_dsink_kernel,
                    &dsink, bwd->dsink ? p->heads : 0, device);
}

static tfan_status finish_tiles(attn_bwd_finish_args args, int64_t tiles, finisher how,
                                const tfan_device *device) {
    if (!args.fragments) return success();
    args.fragment_count = tiles * (args.tile_rows / FRAGMENT_ROWS) * args.panels;
    const gpu_launch launch = {.kernel = how.kernel,
                               .args = &args,
                               .blocks = ceil_div(args.fragment_count, how.fragments),
                               .threads = how.threads,
                               .pdl = true};
    return gpu_run(&launch, device);
}

static attn_bwd_finish_args key_sums(const bwd_plan *plan, const attn_key_gradient *gradient,
                                     int width) {
    return (attn_bwd_finish_args){.tensor = gradient->tensor,
                                  .fragments = gradient->fragments,
                                  .side = plan->batch.keys,
                                  .splits = plan->division.splits,
                                  .heads = plan->division.kv_heads,
                                  .tiles = plan->key_tiles,
                                  .tile_rows = plan->main->key_tile,
                                  .dim = gradient->dim,
                                  .panels = width / PANEL,
                                  .factor = gradient->factor};
}

tfan_status run_finish(const tfan_attn_bwd_params *bwd, const bwd_plan *plan, finisher how,
                       const tfan_device *device) {
    const int dim = plan->main->dim;
    const attn_bwd_finish_args dq = {.tensor = bwd->dq,
                                     .fragments = plan->dq_fragments,
                                     .side = plan->batch.queries,
                                     .splits = 1 + plan->sums_twice,
                                     .first_split_tile = plan->first_twice_summed,
                                     .first_unrounded = plan->first_unrounded,
                                     .dq_warps = plan->dq_warps,
                                     .heads = (int)bwd->fwd.heads,
                                     .tiles = plan->query_tiles,
                                     .tile_rows = BWD_QUERY_TILE(dim),
                                     .dim = (int)bwd->fwd.dim,
                                     .panels = dim / PANEL,
                                     .factor = bwd->fwd.scale};
    TRY(finish_tiles(dq, plan->all_query_tiles, how, device));
    TRY(finish_tiles(key_sums(plan, &plan->dk, dim), plan->all_key_tiles, how, device));
    return finish_tiles(key_sums(plan, &plan->dv, VALUE_DIM(dim)), plan->all_key_tiles, how,
                        device);
}
