/* Plans and launches attention on any GPU with tensor cores. */
#include "bwd_plan.h"
#include "gpu/attention/portable/kernels.h"
#include "launch.h"

/* An estimate. Registers allow eight warps on an SM. */
static int resident_blocks(const attn_variant *variant, const gpu_facts *facts) {
    return facts->sms * (int)min_i64(8 * facts->lanes / variant->threads,
                                     facts->shared_bytes / variant->shared_bytes);
}

/* Of neighbours that differ only in their tiles, the first that keeps the most threads resident. A
 * general variant also serves a plain call whose own do not fit. */
static tfan_status choose_variant(const attn_variant **variant, variant_kind kind,
                                  const tfan_attn_params *p, const gpu_facts *facts) {
    for (const attn_variant *v = *variant; v->kernel; v++) {
        const int threads = resident_blocks(v, facts) * v->threads;
        const bool next_is_better =
            v[1].dim == v->dim && resident_blocks(v + 1, facts) * v[1].threads > threads;
        const bool suits =
            variant_suits(v, kind, p) || (kind == KIND_PLAIN && variant_suits(v, KIND_GENERAL, p));
        if (suits && threads > 0 && !next_is_better) return *variant = v, success();
    }
    return with_code(TFAN_UNSUPPORTED, explained("no attention kernel for this dtype and head dim "
                                                 "fits in this GPU's %d bytes of shared memory",
                                                 facts->shared_bytes));
}

/* Blocks take the `tiles` tiles of each of `block_heads` heads. */
static portable_problem problem_of(const tfan_attn_params *p, int64_t block_heads, int64_t tiles,
                                   int resident) {
    return (portable_problem){
        .q = p->q,
        .k = p->k,
        .v = p->v,
        .batch = batch_of(p),
        .options = options_of(p),
        .heads = (int)p->heads,
        .dim = (int)p->dim,
        .dim_v = (int)p->dim_v,
        .scale_log2 = scale_in_base_2(p),
        .block_heads = (int)block_heads,
        .tiles = (int)tiles,
        .section_tiles = tiles_are_uneven(p, tiles) || attn_is_packed(p) ? 2 * resident : 1};
}

static tfan_status run_main(const attn_variant *variant, const void *args,
                            const portable_problem *problem, const tfan_device *device) {
    const gpu_launch launch = {.kernel = variant->kernel,
                               .args = args,
                               .blocks = (int64_t)problem->block_heads * problem->tiles,
                               .threads = variant->threads,
                               .shared_bytes = variant->shared_bytes};
    return gpu_run(&launch, device);
}

tfan_status attn_fwd_portable(const tfan_attn_params *p, variant_kind kind,
                              const tfan_device *device, const gpu_facts *facts, scratch memory) {
    const attn_variant *variant = attn_fwd_portable_variants;
    TRY(choose_variant(&variant, kind, p, facts));
    const attn_batch batch = batch_of(p);
    const int64_t heads = attn_tensor_batch(p) * p->heads;
    const int64_t tiles = p->seq_q ? scratch_tiles(&batch.queries, variant->query_tile) : 0;
    TRY(check_tile_count(heads * max_i64(tiles, 1)));
    scratch_divider divider = {memory.given.data, 0};
    const attn_mark_args marking = plan_marks(p, variant, 1, true, false, &divider);
    CLAIM_SCRATCH(memory, divider.used);
    if (heads * tiles == 0) return success();

    portable_fwd_args args = {.problem =
                                  problem_of(p, heads, tiles, resident_blocks(variant, facts)),
                              .out = p->out,
                              .lse = p->lse,
                              .remainder = p->remainder,
                              .sink = p->sink,
                              .group = (int)(p->heads / p->kv_heads)};
    args.problem.marks = marking.by_query;
    TRY(run_marking(&marking, facts, device));
    TRY(run_main(variant, &args, &args.problem, device));
    return p->probs ? attn_probs_gpu(p, device) : success();
}

/* The count of started blocks, and then dq's semaphores. */
static int64_t counter_bytes(const bwd_plan *plan) {
    const int steps = BWD_QUERY_TILE(plan->main->dim) / plan->main->query_tile;
    return plan->orders_dq ? 4 * (1 + plan->all_query_tiles * steps) : 0;
}

/* Returns how many bytes it takes. */
static size_t divide_scratch(const tfan_attn_bwd_params *bwd, void *memory, bwd_plan *plan,
                             int **counters, attn_mark_args *marking) {
    scratch_divider divider = {memory, 0};
    take_backward_scratch(plan, &divider);
    *counters = take_scratch(&divider, counter_bytes(plan));
    *marking =
        plan_marks(&bwd->fwd, plan->main, plan->division.heads_per_split, false, true, &divider);
    return divider.used;
}

tfan_status attn_bwd_portable(const tfan_attn_bwd_params *bwd, variant_kind kind,
                              const tfan_device *device, const gpu_facts *facts, scratch memory) {
    const tfan_attn_params *p = &bwd->fwd;
    const attn_variant *variant = attn_bwd_portable_variants;
    TRY(choose_variant(&variant, kind, p, facts));
    const int resident = resident_blocks(variant, facts);
    bwd_plan plan;
    TRY(plan_backward(bwd, variant, resident, &plan));
    int *counters;
    attn_mark_args marking;
    CLAIM_SCRATCH(memory, divide_scratch(bwd, NULL, &plan, &counters, &marking));
    divide_scratch(bwd, memory.given.data, &plan, &counters, &marking);

    const head_division division = plan.division;
    const int64_t heads = attn_tensor_batch(p) / division.serial_sequences * division.kv_heads *
                          division.splits / division.serial_heads;
    portable_bwd_args args = {.problem = problem_of(p, heads, plan.key_tiles, resident),
                              .dout = bwd->dout,
                              .stats = plan.stats,
                              .dq_fragments = plan.dq_fragments,
                              .blocks_started = counters,
                              .dq_semaphores = counters ? counters + 1 : NULL,
                              .dk = plan.dk,
                              .dv = plan.dv,
                              .division = division,
                              .query_tiles = plan.query_tiles,
                              .dbias = bwd->dbias,
                              .dbias_factor = p->bias_before_scale ? p->scale : 1,
                              .deterministic = p->deterministic};
    args.problem.marks = marking.by_key;
    if (counters) TRY(gpu_zero(counters, counter_bytes(&plan), device));
    TRY(run_prepare(bwd, &plan, NULL, NULL, 0, device));
    if (kind == KIND_SHORT ? bwd->dk.data || bwd->dv.data : needs_main_kernel(bwd)) {
        TRY(run_marking(&marking, facts, device));
        TRY(run_main(variant, &args, &args.problem, device));
    }
    if (kind == KIND_SHORT && bwd->dq.data) {
        const int64_t tiles = scratch_tiles(&args.problem.batch.queries, variant->query_tile);
        TRY(check_tile_count(p->heads * tiles));
        args.problem = problem_of(p, p->heads, tiles, resident);
        args.dq = bwd->dq;
        TRY(run_main(variant, &args, &args.problem, device));
    }
    const void *finish =
        p->dtype == TFAN_F16 ? attn_finish_portable_f16_kernel : attn_finish_portable_bf16_kernel;
    return run_finish(bwd, &plan, (finisher){finish, FINISH_THREADS, FINISH_STRIPS}, device);
}
