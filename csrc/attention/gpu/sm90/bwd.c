/* Plans and launches attention's backward on sm_90. */
#include "attention/gpu/bwd_plan.h"
#include "attention/gpu/launch.h"
#include "plan.h"

/* A RANKED head's tiles should start about two steps apart, which both keeps their queries in L2
 * and is the time that an ordered addition takes. Where a tile has several heads, sections that
 * small would leave uneven work unbalanced, so it is PAIRED even at the price of a second sum. */
static tile_schedule plan_order(const tfan_attn_params *p, int blocks, bwd_plan *plan) {
    const head_division *division = &plan->division;
    const bool uneven = tiles_are_uneven(p, plan->key_tiles);
    const bool long_tiles = division->heads_per_split > 1;
    /* Without queries there is no prepare kernel to zero a counter, and no use for one. */
    const tile_order order = attn_is_packed(p)                            ? ORDER_PACKED
                             : plan->all_query_tiles == 0                 ? ORDER_EVEN
                             : uneven && (long_tiles || !plan->orders_dq) ? ORDER_PAIRED
                             : plan->orders_dq                            ? ORDER_RANKED
                                                                          : ORDER_EVEN;
    const int batch = (int)attn_tensor_batch(p) / division->serial_sequences;
    tile_schedule schedule = plan_schedule(
        order, batch, sequences_abreast(p, batch),
        division->kv_heads * division->splits / division->serial_heads, plan->key_tiles, blocks);
    /* Striding blocks drift apart, and sequences that go abreast would no longer meet in L2. */
    schedule.in_order |= (p->overlapped || schedule.abreast > 1) && plan->all_query_tiles > 0;
    schedule.in_order |= plan->main->kind == KIND_CLUSTER;
    if (order >= ORDER_RANKED)
        schedule.section_tiles =
            (int)ceil_div(p->causal ? 2 * blocks : blocks,
                          max_i64(division->heads_per_split, 1) * schedule.abreast);
    if (order != ORDER_PAIRED || !plan->orders_dq) return schedule;

    schedule.in_order = true;
    plan->sums_twice = schedule.leading_heads > 0;
    const attn_band band = attn_band_of(plan->batch.window, (int)p->seq_q, (int)p->seq_k);
    const int first_second_key = schedule.units_per_leading_head * plan->main->key_tile;
    if (!is_ragged(&plan->batch) && !p->shifts)
        plan->first_twice_summed =
            band_query_begin(band, first_second_key) / plan->main->query_tile;
    return schedule;
}

/* A dQ warp needs later units to work beside. It has blocks take their units from a counter, which
 * in short sequences costs more than it saves. */
static bool suits_dq_warp(const tfan_attn_bwd_params *bwd, const tile_schedule *schedule,
                          const bwd_plan *plan) {
    const variant_kind kind = plan->main->kind;
    const int fewest_waves = 2, fewest_key_tiles = bwd->fwd.causal        ? 16
                                                   : kind == KIND_CLUSTER ? 8
                                                                          : 2;
    return (kind == KIND_PLAIN || kind == KIND_CLUSTER) && bwd->dq.data && !plan->orders_dq &&
           !is_ragged(&plan->batch) && plan->all_query_tiles > 0 &&
           plan->key_tiles >= fewest_key_tiles &&
           schedule->units >= fewest_waves * schedule->blocks;
}

/* All blocks may take a unit at the same moment, and a dQ warp may be rounding a tile when another
 * is due for zeros. So heads are zeroed a wave of units ahead, and the time of some steps more. */
static dq_warp_args plan_dq_warp(const tfan_attn_bwd_params *bwd, tile_schedule *schedule,
                                 bwd_plan *plan) {
    const int spare_steps = 5;
    const tfan_attn_params *p = &bwd->fwd;
    if (!suits_dq_warp(bwd, schedule, plan)) return (dq_warp_args){0};
    const int64_t unit_steps =
        plan->division.heads_per_split *
        ceil_div(rows_in_reach(p, p->seq_q, plan->main->key_tile), plan->main->query_tile);
    const int lead =
        schedule->blocks + (int)ceil_div((int64_t)spare_steps * schedule->blocks, unit_steps);
    const int heads = schedule->leading_heads + schedule->trailing_heads;
    const int first_head = lead / schedule->units_per_leading_head + 1;
    const int head_tiles = plan->division.heads_per_split * plan->query_tiles;
    schedule->in_order = true;
    plan->zeroed_tiles = (first_head <= schedule->leading_heads ? first_head : heads) * head_tiles;
    plan->dq_warps = schedule->blocks * blocks_for_a_unit(plan->main);
    return (dq_warp_args){.tiles = heads * head_tiles,
                          .head_tiles = head_tiles,
                          .first_zeroed = plan->zeroed_tiles,
                          .lead = lead,
                          .dq = bwd->dq,
                          .one_row_on = 2 * bwd->dq.seq_stride,
                          .eight_rows_on = 16 * bwd->dq.seq_stride,
                          .seven_rows_back = -14 * bwd->dq.seq_stride,
                          .heads = (int)p->heads,
                          .dim = (int)p->dim,
                          .factor = p->scale};
}

/* The arguments of the kernels that only sm_90 has. */
typedef struct {
    attn_bwd_args main;
    attn_mark_args marking;
    attn_fp8_args quantizing;
    int counter_count; /* from the schedule's on, for prepare to zero */
} kernel_args;

static void take_counters(kernel_args *all, bwd_plan *plan, scratch_divider *divider) {
    tile_schedule *schedule = &all->main.schedule;
    dq_warp_args *dq_warp = &all->main.dq_warp;
    if (dq_warp->tiles == 0) {
        take_schedule_scratch(schedule, divider);
        all->counter_count = schedule_needs_counter(schedule);
        return;
    }
    const int heads = dq_warp->tiles / dq_warp->head_tiles;
    all->counter_count = 2 + 2 * heads;
    int *counters = take_scratch(divider, 4 * ((int64_t)all->counter_count + plan->dq_warps));
    if (!counters) return;
    schedule->units_taken = counters;
    dq_warp->tiles_taken = counters + 1;
    dq_warp->zeroed = counters + 2;
    dq_warp->summed = dq_warp->zeroed + heads;
    plan->first_unrounded = dq_warp->first_unrounded = dq_warp->summed + heads;
}

/* Returns how many bytes it takes. */
static size_t divide_scratch(const tfan_attn_bwd_params *bwd, void *memory, bwd_plan *plan,
                             kernel_args *all) {
    attn_bwd_args *args = &all->main;
    scratch_divider divider = {memory, 0};
    if (bwd->fwd.fp8) {
        all->quantizing = plan_fp8_tiles(&bwd->fwd, bwd, plan->main->dim, args->fp8, &divider);
        args->gate = take_fp8_gate(&bwd->fwd, &divider);
    }
    take_backward_scratch(plan, &divider);
    args->stats = plan->stats;
    args->dq_fragments = plan->dq_fragments;
    args->dk = plan->dk;
    args->dv = plan->dv;
    if (plan->orders_dq)
        args->dq_semaphores = take_scratch(
            &divider, 4 * plan->all_query_tiles * (1 + plan->sums_twice) * SEMAPHORES_PER_TILE);
    take_counters(all, plan, &divider);
    all->marking = plan_marks(&bwd->fwd, plan->main, plan->division.heads_per_split,
                              plan->orders_dq, true, &divider);
    args->marks = all->marking.by_key;
    args->marks_by_query = all->marking.by_query;
    return divider.used;
}

static const attn_variant *find_variant(const tfan_attn_params *p, variant_kind kind) {
    const attn_variant *variant =
        kind == KIND_FP8 ? attn_bwd_sm90_fp8_variants : attn_bwd_sm90_variants;
    while (variant->kernel && !variant_suits(variant, kind, p)) variant++;
    return variant;
}

static tfan_status run_main(const tfan_attn_bwd_params *bwd, const attn_variant *variant,
                            kernel_args *all, const gpu_facts *facts, const tfan_device *device) {
    const tfan_attn_params *p = &bwd->fwd;
    attn_bwd_args *args = &all->main;
    if (!needs_main_kernel(bwd) || args->schedule.units == 0) return success();
    if (p->heads > 0 && p->seq_q > 0) {
        TRY(encode_queries(&args->q, p, &p->q, p->dim, variant->query_tile, 1));
        TRY(encode_queries(&args->dout, p, &bwd->dout, p->dim_v, variant->query_tile, 1));
        TRY(encode_keys(&args->k, &args->v, p, BWD_KEY_TILE(variant->dim)));
    }
    TRY(run_marking(&all->marking, facts, device));
    if (attn_is_packed(p))
        TRY(run_listing(&(attn_list_args){args->batch, args->schedule, variant->key_tile, true},
                        device));
    TRY(run_persistent(variant, args, &args->schedule, device));
    if (!args->gate.heads) return success();
    /* The plain variant has the same tiles and scratch, and the operands are rounded copies. */
    args->gate.is_fallback = true;
    return run_persistent(find_variant(p, KIND_PLAIN), args, &args->schedule, device);
}

/* From then on, rounded copies stand in for their tensors. */
static tfan_status quantize(tfan_attn_bwd_params *bwd, const kernel_args *all,
                            const attn_variant *variant, const tfan_device *device) {
    tfan_attn_tensor *tensors[OPERANDS] = {&bwd->fwd.q, &bwd->fwd.k, &bwd->fwd.v, &bwd->dout};
    const fp8_operand *operands = all->quantizing.operands;
    for (int i = 0; i < OPERANDS; i++)
        if (operands[i].rounded.data) *tensors[i] = operands[i].rounded;
    return run_fp8_quantizer(all->quantizing, all->main.gate, variant, device);
}

bool attn_bwd_sm90_takes_fp8(const tfan_attn_params *p) {
    const int64_t dim = max_i64(p->dim, p->dim_v);
    return !has_options(p) && dim > FP8_BWD_DIM / 2 && dim <= FP8_BWD_DIM;
}

/* A cluster computes all three gradients, and adds to dq in no fixed order. */
static bool suits_clusters(const tfan_attn_bwd_params *bwd, const gpu_facts *facts) {
    const tfan_attn_params *p = &bwd->fwd;
    return !has_options(p) && !p->deterministic && bwd->dq.data && bwd->dk.data && bwd->dv.data &&
           facts->max_cluster > 1 && facts->sms > 1 && attn_tensor_batch(p) > 0 && p->heads > 0 &&
           p->seq_q > 0;
}

tfan_status attn_bwd_sm90(const tfan_attn_bwd_params *bwd, const tfan_device *device,
                          const gpu_facts *facts, scratch memory) {
    const tfan_attn_params *p = &bwd->fwd;
    const attn_variant *variant = find_variant(p, kind_of(p));
    REQUIRE(variant->kernel, TFAN_UNSUPPORTED,
            "no sm_90 attention kernel takes this dtype and head dim");
    if (variant->dim == 256 && suits_clusters(bwd, facts)) variant = find_variant(p, KIND_CLUSTER);
    const int takers = facts->sms / blocks_for_a_unit(variant);
    bwd_plan plan;
    TRY(plan_backward(bwd, variant, takers, &plan));
    tile_schedule schedule = plan_order(p, takers, &plan);
    const dq_warp_args dq_warp = plan_dq_warp(bwd, &schedule, &plan);
    kernel_args args = {.main = {.second_set = plan.sums_twice ? (int)plan.all_query_tiles : 0,
                                 .dq_warp = dq_warp,
                                 .batch = plan.batch,
                                 .schedule = schedule,
                                 .division = plan.division,
                                 .query_tiles = plan.query_tiles,
                                 .key_tiles = plan.key_tiles,
                                 .scale_log2 = scale_in_base_2(p),
                                 .options = options_of(p),
                                 .dbias = bwd->dbias,
                                 .dbias_factor = p->bias_before_scale ? p->scale : 1}};
    CLAIM_SCRATCH(memory, divide_scratch(bwd, NULL, &plan, &args));
    divide_scratch(bwd, memory.given.data, &plan, &args);

    tfan_attn_bwd_params call = *bwd;
    if (p->fp8) TRY(quantize(&call, &args, variant, device));
    TRY(run_prepare(&call, &plan, args.main.dq_semaphores, args.main.schedule.units_taken,
                    args.counter_count, device));
    TRY(run_main(&call, variant, &args, facts, device));
    const void *finish =
        p->dtype == TFAN_F16 ? attn_finish_sm90_f16_kernel : attn_finish_sm90_bf16_kernel;
    return run_finish(bwd, &plan, (finisher){finish, PASS_THREADS, PASS_WARPS}, device);
}
