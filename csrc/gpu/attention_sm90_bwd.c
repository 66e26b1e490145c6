/* Plans and launches attention's backward on sm_90. */
#include <math.h>

#include "attention_sm90.h"
#include "attention_sm90_fp8.h"

typedef struct {
    const attn_variant *main;
    const attn_bwd_pass_variant *passes;
    attn_bwd_args args;
    attn_mark_args marking;
    attn_fp8_args quantizing;
    int64_t query_tiles, key_tiles; /* in the scratch of all heads */
    bool takes_turns;
    int first_twice_summed; /* the first query tile that a unit's second key tile can reach */
} bwd_plan;

/* One block sums dk and dv over a whole group of query heads, unless that leaves the GPU short of
 * work. Then the group is split, at the price of fp32 partial sums. Times are in steps. */
static int choose_splits(const tfan_attn_params *p, const attn_variant *variant, int blocks) {
    const double tile_overhead = 2, partial_sum_cost = 0.05;
    const int64_t group = p->heads / p->kv_heads;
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
    attn_bwd_args *args = &plan->args;
    const bool orders_dbias = p->deterministic && bwd->dbias.data;
    REQUIRE(!orders_dbias || bwd->dbias.key_stride || p->seq_k <= 1, TFAN_UNSUPPORTED,
            "deterministic is True, but a GPU sums the gradient of a bias that is broadcast along "
            "the keys in no fixed order");
    args->splits = args->serial_sequences = args->serial_heads = 1;
    if (p->kv_heads == 0) return success();
    if (orders_dbias && !bwd->dbias.batch_stride)
        args->serial_sequences = (int)max_i64(p->batch, 1);
    if (orders_dbias && !bwd->dbias.head_stride)
        args->serial_heads = (int)p->kv_heads;
    else
        args->splits = choose_splits(p, plan->main, blocks);
    args->heads_per_split = (int)(p->heads / p->kv_heads / args->splits);
    return success();
}

/* A RANKED head's tiles should start about two steps apart, which both keeps their queries in L2
 * and is the time that a turn takes. Where a tile has several heads, sections that small would
 * leave uneven work unbalanced, so it is PAIRED even at the price of a second sum. */
static void plan_order(const tfan_attn_params *p, int blocks, bwd_plan *plan) {
    attn_bwd_args *args = &plan->args;
    const bool uneven = tiles_are_uneven(p, args->key_tiles);
    const bool long_tiles = args->heads_per_split > 1;
    /* Without queries there is no prepare kernel to zero a counter, and no use for one. */
    const tile_order order = attn_is_packed(p)                              ? ORDER_PACKED
                             : plan->query_tiles == 0                       ? ORDER_EVEN
                             : uneven && (long_tiles || !plan->takes_turns) ? ORDER_PAIRED
                             : plan->takes_turns                            ? ORDER_RANKED
                                                                            : ORDER_EVEN;
    tile_schedule *schedule = &args->schedule;
    const int batch = (int)attn_tensor_batch(p) / args->serial_sequences;
    *schedule =
        plan_schedule(order, batch, sequences_abreast(p, batch),
                      args->kv_heads * args->splits / args->serial_heads, args->key_tiles, blocks);
    schedule->in_order |= p->overlapped && plan->query_tiles > 0;
    if (order >= ORDER_RANKED)
        schedule->section_tiles = (int)ceil_div(
            p->causal ? 2 * blocks : blocks, max_i64(args->heads_per_split, 1) * schedule->abreast);
    if (order != ORDER_PAIRED || !plan->takes_turns) return;

    schedule->in_order = true;
    if (schedule->leading_heads > 0) args->second_set = (int)plan->query_tiles;
    const attn_band band = attn_band_of(args->batch.window, (int)p->seq_q, (int)p->seq_k);
    const int first_second_key = schedule->units_per_leading_head * plan->main->key_tile;
    if (!is_ragged(&args->batch) && !p->shifts)
        plan->first_twice_summed =
            band_query_begin(band, first_second_key) / plan->main->query_tile;
}

static tfan_status plan_tiles(const tfan_attn_bwd_params *bwd, int blocks, bwd_plan *plan) {
    const tfan_attn_params *p = &bwd->fwd;
    attn_bwd_args *args = &plan->args;
    for (const attn_variant *v = p->fp8 ? attn_bwd_sm90_fp8_variants : attn_bwd_sm90_variants;
         v->kernel; v++)
        if (variant_suits(v, kind_of(p), p) && !plan->main) plan->main = v;
    for (const attn_bwd_pass_variant *v = attn_bwd_sm90_pass_variants; v->prepare; v++)
        if (plan->main && v->dtype == p->dtype && v->dim == plan->main->dim) plan->passes = v;
    REQUIRE(plan->passes, TFAN_UNSUPPORTED,
            "no sm_90 attention kernel takes this dtype and head dim");
    TRY(divide_heads(bwd, blocks, plan));

    const int64_t batch = attn_tensor_batch(p);
    const int64_t query_tiles = scratch_tiles(&args->batch.queries, plan->main->query_tile);
    const int64_t key_tiles = scratch_tiles(&args->batch.keys, plan->main->key_tile);
    TRY(check_tile_count(batch * max_i64(p->heads, p->kv_heads) *
                         max_i64(max_i64(query_tiles, key_tiles), 1)));
    args->query_tiles = (int)query_tiles;
    args->key_tiles = (int)key_tiles;
    plan->query_tiles = batch * p->heads * query_tiles;
    plan->key_tiles = batch * p->kv_heads * key_tiles;
    plan->takes_turns = p->deterministic && bwd->dq.data && p->seq_k > plan->main->key_tile;

    plan_order(p, blocks, plan);
    return success();
}

static void take_partial_sums(attn_key_gradient *gradient, const bwd_plan *plan, int width,
                              scratch_divider *divider) {
    if (!gradient->tensor.data || plan->args.splits == 1) return;
    gradient->split_floats = plan->key_tiles * plan->main->key_tile * width;
    gradient->fragments = take_scratch(divider, 4 * gradient->split_floats * plan->args.splits);
}

/* Returns how many bytes it takes. */
static size_t divide_scratch(const tfan_attn_bwd_params *bwd, void *memory, bwd_plan *plan) {
    attn_bwd_args *args = &plan->args;
    const int dim = plan->main->dim;
    const int64_t query_bytes = 4 * plan->query_tiles * plan->main->query_tile;
    scratch_divider divider = {memory, 0};
    if (bwd->fwd.fp8)
        plan->quantizing = plan_fp8_tiles(&bwd->fwd, &bwd->dout, dim, args->fp8, &divider);
    args->stats = take_scratch(&divider, 2 * query_bytes);
    const int64_t sets = args->second_set ? 2 : 1;
    if (bwd->dq.data) args->dq_fragments = take_scratch(&divider, sets * query_bytes * dim);
    take_partial_sums(&args->dk, plan, dim, &divider);
    take_partial_sums(&args->dv, plan, VALUE_DIM(dim), &divider);
    if (plan->takes_turns)
        args->dq_turns = take_scratch(&divider, 4 * sets * plan->query_tiles * DQ_ROUNDS(dim));
    take_schedule_scratch(&args->schedule, &divider);
    plan->marking =
        plan_marks(&bwd->fwd, plan->main, args->heads_per_split, plan->takes_turns, true, &divider);
    args->marks = plan->marking.by_key;
    args->marks_by_query = plan->marking.by_query;
    return divider.used;
}

static tfan_status run_prepare(const tfan_attn_bwd_params *bwd, const bwd_plan *plan,
                               const tfan_device *device) {
    const tfan_attn_params *p = &bwd->fwd;
    const float gain = p->dropout < 1 ? plan->args.options.dropout.gain : 1;
    const attn_bwd_prepare_args args = {.out = p->out,
                                        .dout = bwd->dout,
                                        .lse = p->lse,
                                        .dlse = bwd->dlse,
                                        .stats = plan->args.stats,
                                        .dq_fragments = plan->args.dq_fragments,
                                        .dq_turns = plan->args.dq_turns,
                                        .units_taken = plan->args.schedule.units_taken,
                                        .queries = plan->args.batch.queries,
                                        .heads = (int)p->heads,
                                        .query_tiles = plan->args.query_tiles,
                                        .dim_v = (int)p->dim_v,
                                        .log2_gain = log2f(gain),
                                        .inverse_gain = 1 / gain,
                                        .second_set = plan->args.second_set,
                                        .first_twice_summed = plan->first_twice_summed};
    TRY(run_pass(plan->passes->prepare, &args, plan->query_tiles, device));
    const attn_dsink_args dsink = {.sink = p->sink,
                                   .stats = args.stats,
                                   .dsink = bwd->dsink,
                                   .batch = (int)attn_tensor_batch(p),
                                   .heads = args.heads,
                                   .query_tiles = args.query_tiles,
                                   .query_tile = plan->main->query_tile};
    return run_pass(attn_dsink_kernel, &dsink, bwd->dsink ? p->heads : 0, device);
}

static tfan_status run_main(const tfan_attn_bwd_params *bwd, bwd_plan *plan,
                            const tfan_device *device) {
    const tfan_attn_params *p = &bwd->fwd;
    attn_bwd_args *args = &plan->args;
    const bool wanted = bwd->dq.data || bwd->dk.data || bwd->dv.data || bwd->dbias.data;
    if (!wanted || args->schedule.units == 0 || p->seq_k == 0) return success();
    if (p->heads > 0 && p->seq_q > 0) {
        TRY(encode_queries(&args->q, p, &p->q, p->dim, plan->main->query_tile, 1));
        TRY(encode_queries(&args->dout, p, &bwd->dout, p->dim_v, plan->main->query_tile, 1));
        TRY(encode_keys(&args->k, &args->v, p, plan->main->key_tile));
    }
    TRY(run_marking(&plan->marking, device));
    TRY(run_listing(&(attn_list_args){args->batch, args->schedule, plan->main->key_tile, true},
                    device));
    return run_persistent(plan->main, args, &args->schedule, device);
}

static tfan_status run_finish(const bwd_plan *plan, attn_bwd_finish_args args, int64_t tiles,
                              const tfan_device *device) {
    if (!args.fragments) return success();
    args.fragment_count = tiles * (args.tile_rows / FRAGMENT_ROWS) * args.panels;
    return run_pass(plan->passes->finish, &args, ceil_div(args.fragment_count, PASS_WARPS), device);
}

static tfan_status finish_key_gradient(const bwd_plan *plan, const attn_key_gradient *gradient,
                                       int width, const tfan_device *device) {
    const attn_bwd_finish_args args = {.tensor = gradient->tensor,
                                       .fragments = gradient->fragments,
                                       .side = plan->args.batch.keys,
                                       .splits = plan->args.splits,
                                       .heads = plan->args.kv_heads,
                                       .tiles = plan->args.key_tiles,
                                       .tile_rows = plan->main->key_tile,
                                       .dim = gradient->dim,
                                       .panels = width / PANEL,
                                       .factor = gradient->factor};
    return run_finish(plan, args, plan->key_tiles, device);
}

static tfan_status finish_gradients(const tfan_attn_bwd_params *bwd, const bwd_plan *plan,
                                    const tfan_device *device) {
    const int dim = plan->main->dim;
    const attn_bwd_finish_args dq = {.tensor = bwd->dq,
                                     .fragments = plan->args.dq_fragments,
                                     .side = plan->args.batch.queries,
                                     .splits = plan->args.second_set ? 2 : 1,
                                     .first_split_tile = plan->first_twice_summed,
                                     .heads = (int)bwd->fwd.heads,
                                     .tiles = plan->args.query_tiles,
                                     .tile_rows = plan->main->query_tile,
                                     .dim = (int)bwd->fwd.dim,
                                     .panels = dim / PANEL,
                                     .factor = bwd->fwd.scale};
    TRY(run_finish(plan, dq, plan->query_tiles, device));
    TRY(finish_key_gradient(plan, &plan->args.dk, dim, device));
    return finish_key_gradient(plan, &plan->args.dv, VALUE_DIM(dim), device);
}

/* From then on, rounded copies stand in for their tensors. */
static tfan_status quantize(tfan_attn_bwd_params *bwd, const bwd_plan *plan,
                            const tfan_device *device) {
    tfan_attn_tensor *tensors[OPERANDS] = {&bwd->fwd.q, &bwd->fwd.k, &bwd->fwd.v, &bwd->dout};
    for (int i = 0; i < OPERANDS; i++)
        if (plan->quantizing.operands[i].rounded.data)
            *tensors[i] = plan->quantizing.operands[i].rounded;
    return run_fp8_quantizer(&plan->quantizing, plan->main, device);
}

bool attn_bwd_sm90_takes_fp8(const tfan_attn_params *p) { return !has_options(p); }

tfan_status attn_bwd_sm90(const tfan_attn_bwd_params *bwd, const tfan_device *device,
                          const gpu_facts *facts, scratch memory) {
    const tfan_attn_params *p = &bwd->fwd;
    bwd_plan plan = {.args = {.dk = {.tensor = bwd->dk, .dim = (int)p->dim, .factor = p->scale},
                              .dv = {.tensor = bwd->dv, .dim = (int)p->dim_v, .factor = 1},
                              .batch = batch_of(p),
                              .kv_heads = (int)p->kv_heads,
                              .scale_log2 = scale_in_base_2(p),
                              .options = options_of(p),
                              .dbias = bwd->dbias,
                              .dbias_factor = p->bias_before_scale ? p->scale : 1}};
    TRY(plan_tiles(bwd, facts->processors, &plan));
    CLAIM_SCRATCH(memory, divide_scratch(bwd, NULL, &plan));
    divide_scratch(bwd, memory.given.data, &plan);

    if (bwd->dbias.data) TRY(gpu_zero(bwd->dbias.data, 4 * attn_dbias_count(bwd), device));
    tfan_attn_bwd_params call = *bwd;
    if (p->fp8) TRY(quantize(&call, &plan, device));
    TRY(run_prepare(&call, &plan, device));
    TRY(run_main(&call, &plan, device));
    return finish_gradients(bwd, &plan, device);
}
