#include "attention_sm90.h"

#include <float.h>
#include <math.h>

#include "gpu/attention/sm90/kernels.h"

enum { COUNTER_BYTES = 16 };

static int padded_dim(const tfan_attn_params *p) {
    return (int)round_up(max_i64(p->dim, p->dim_v), PANEL);
}

/* A scale of 0 becomes the smallest normal float, which keeps masked scores at -inf. */
static float scale_in_base_2(const tfan_attn_params *p) {
    return fmaxf(p->scale * LOG2_E, FLT_MIN);
}

static tfan_status check_tile_count(int64_t tiles) {
    REQUIRE(tiles < 1 << 30, TFAN_UNSUPPORTED,
            "batch * heads * tiles is %lld; a GPU takes fewer than 2^30", (long long)tiles);
    return success();
}

static tfan_status encode(tile_map *map, const tfan_attn_tensor *t, int64_t batch, int64_t seq,
                          int64_t heads, int64_t dim, int tile_rows) {
    const int64_t sizes[] = {dim, seq, heads, batch};
    const int64_t strides[] = {t->seq_stride, t->head_stride, t->batch_stride};
    return gpu_encode_tile_map(map, t->data, sizes, strides, tile_rows, 1);
}

static tfan_status encode_inputs(const tfan_attn_params *p, const attn_variant *variant,
                                 tile_map *q, tile_map *k, tile_map *v) {
    TRY(encode(q, &p->q, p->batch, p->seq_q, p->heads, p->dim, variant->query_tile));
    if (p->seq_k == 0) {
        /* A map cannot be empty. This one is only read past its end, which gives zeros. */
        TRY(encode(k, &p->q, 1, 1, 1, p->dim, variant->key_tile));
        *v = *k;
        return success();
    }
    TRY(encode(k, &p->k, p->batch, p->seq_k, p->kv_heads, p->dim, variant->key_tile));
    return encode(v, &p->v, p->batch, p->seq_k, p->kv_heads, p->dim_v, variant->key_tile);
}

static tfan_status run_persistent(const attn_variant *variant, const void *args, int units,
                                  const tfan_device *device, const gpu_facts *facts) {
    const gpu_launch launch = {.kernel = variant->kernel,
                               .args = args,
                               .blocks = min_i64(units, facts->processors),
                               .threads = variant->threads,
                               .shared_bytes = variant->shared_bytes,
                               .starts_early = true};
    return gpu_run(&launch, device);
}

/* In steps of one query against one key tile. A third warpgroup hides more of the softmax, which
 * makes its steps cheaper, but its taller tiles waste more at the edge and on the diagonal. */
static double estimate_fwd_time(const tfan_attn_params *p, const attn_variant *variant,
                                int blocks) {
    const int64_t tiles = ceil_div(p->seq_q, variant->query_tile);
    const double all_tiles = (double)(p->batch * p->heads * tiles);
    const double most_steps = (double)ceil_div(p->seq_k, variant->key_tile);
    const double step_cost = variant->query_tile * (variant->query_tile > 128 ? 0.89 : 1.0);
    if (!p->causal) return ceil(all_tiles / blocks) * most_steps * step_cost;
    const double mean_tile_end = (double)((tiles + 1) * variant->query_tile) / 2;
    const double mean_keys =
        fmax((double)(p->seq_k - p->seq_q) + mean_tile_end, (double)p->seq_k / 2);
    return fmax(all_tiles / blocks * mean_keys / variant->key_tile, most_steps) * step_cost;
}

static const attn_variant *choose_fwd_variant(const tfan_attn_params *p, int blocks) {
    const attn_variant *best = NULL;
    for (const attn_variant *v = attn_fwd_sm90_variants; v->kernel; v++)
        if (v->dtype == p->dtype && v->dim == padded_dim(p) &&
            (!best || estimate_fwd_time(p, v, blocks) < estimate_fwd_time(p, best, blocks)))
            best = v;
    return best;
}

tfan_status attn_fwd_sm90(const tfan_attn_params *p, const tfan_device *device,
                          const gpu_facts *facts, scratch memory) {
    const attn_variant *variant = choose_fwd_variant(p, facts->processors);
    REQUIRE(variant, TFAN_UNSUPPORTED, "no sm_90 attention kernel takes this dtype and head dim");
    const int64_t tiles = ceil_div(p->seq_q, variant->query_tile);
    TRY(check_tile_count(p->batch * p->heads * max_i64(tiles, 1)));
    const tile_schedule schedule =
        plan_schedule((int)(p->batch * p->heads), (int)tiles, p->causal, facts->processors);
    const bool counted = schedule_needs_counter(&schedule, facts->processors);
    CLAIM_SCRATCH(memory, counted ? COUNTER_BYTES : 0);
    if (schedule.units == 0) return success();

    attn_fwd_args args = {.out = p->out,
                          .lse = p->lse,
                          .schedule = schedule,
                          .band = attn_band_of(attn_window_of(p), (int)p->seq_q, (int)p->seq_k),
                          .heads = (int)p->heads,
                          .group = (int)(p->heads / p->kv_heads),
                          .dim_v = (int)p->dim_v,
                          .scale_log2 = scale_in_base_2(p)};
    TRY(encode_inputs(p, variant, &args.q, &args.k, &args.v));
    if (counted) {
        args.schedule.units_taken = memory.given.data;
        TRY(gpu_zero(args.schedule.units_taken, sizeof(int), device));
    }
    return run_persistent(variant, &args, schedule.units, device, facts);
}

/* One block sums dk and dv over a whole group of query heads, unless that leaves the GPU short of
 * work. Then the group is split, at the price of fp32 partial sums. Times are in steps. */
static int choose_splits(const tfan_attn_params *p, int64_t query_tiles, int blocks) {
    const double tile_overhead = 2, partial_sum_cost = 0.05;
    const int64_t group = p->heads / p->kv_heads;
    const int64_t key_tiles = p->batch * p->kv_heads * ceil_div(p->seq_k, BWD_KEY_TILE);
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

typedef struct {
    const attn_variant *main;
    const attn_bwd_pass_variant *passes;
    int64_t query_tiles, key_tiles; /* in one head */
    int splits;
    /* Scratch holds these, in this order, and then the counter. */
    int64_t stat_floats, dq_floats, dk_floats, dv_floats;
} bwd_plan;

static tfan_status plan_bwd(const tfan_attn_bwd_params *bwd, int blocks, bwd_plan *plan) {
    const tfan_attn_params *p = &bwd->fwd;
    const int dim = padded_dim(p);
    for (const attn_variant *v = attn_bwd_sm90_variants; v->kernel; v++)
        if (v->dtype == p->dtype && v->dim == dim) plan->main = v;
    for (const attn_bwd_pass_variant *v = attn_bwd_sm90_pass_variants; v->prepare; v++)
        if (v->dtype == p->dtype && v->dim == dim) plan->passes = v;
    REQUIRE(plan->main && plan->passes, TFAN_UNSUPPORTED,
            "no sm_90 attention kernel takes this dtype and head dim");

    plan->query_tiles = ceil_div(p->seq_q, plan->main->query_tile);
    plan->key_tiles = ceil_div(p->seq_k, BWD_KEY_TILE);
    if (p->kv_heads > 0) plan->splits = choose_splits(p, plan->query_tiles, blocks);
    TRY(check_tile_count(p->batch * max_i64(p->heads, p->kv_heads) *
                         max_i64(max_i64(plan->query_tiles, plan->key_tiles), 1)));

    const int64_t queries = p->batch * p->heads * plan->query_tiles * plan->main->query_tile;
    const int64_t keys = p->batch * p->kv_heads * plan->key_tiles * BWD_KEY_TILE;
    const int64_t partial_floats = plan->splits > 1 ? plan->splits * keys * dim : 0;
    plan->stat_floats = 2 * queries;
    plan->dq_floats = bwd->dq.data ? queries * dim : 0;
    plan->dk_floats = bwd->dk.data ? partial_floats : 0;
    plan->dv_floats = bwd->dv.data ? partial_floats : 0;
    return success();
}

static float *take_floats(float **next, int64_t count) {
    *next += count;
    return count > 0 ? *next - count : NULL;
}

static tfan_status run_pass(const void *kernel, const void *args, int64_t blocks,
                            const tfan_device *device) {
    const gpu_launch launch = {.kernel = kernel,
                               .args = args,
                               .blocks = blocks,
                               .threads = BWD_PASS_THREADS,
                               .starts_early = true};
    return gpu_run(&launch, device);
}

static tfan_status run_finish(const bwd_plan *plan, attn_bwd_finish_args args, int64_t floats,
                              const tfan_device *device) {
    args.fragment_count = floats / args.splits / FRAGMENT_FLOATS;
    args.panels = plan->main->dim / PANEL;
    return run_pass(plan->passes->finish, &args,
                    ceil_div(args.fragment_count, BWD_PASS_THREADS / 32), device);
}

static tfan_status finish_key_gradient(const tfan_attn_params *p, const bwd_plan *plan,
                                       const attn_key_gradient *gradient, int64_t floats,
                                       const tfan_device *device) {
    const attn_bwd_finish_args args = {.tensor = gradient->tensor,
                                       .fragments = gradient->fragments,
                                       .splits = plan->splits,
                                       .heads = (int)p->kv_heads,
                                       .seq = (int)p->seq_k,
                                       .padded_seq = (int)plan->key_tiles * BWD_KEY_TILE,
                                       .dim = gradient->dim,
                                       .factor = gradient->factor};
    return run_finish(plan, args, floats, device);
}

tfan_status attn_bwd_sm90(const tfan_attn_bwd_params *bwd, const tfan_device *device,
                          const gpu_facts *facts, scratch memory) {
    const tfan_attn_params *p = &bwd->fwd;
    bwd_plan plan = {.splits = 1};
    TRY(plan_bwd(bwd, facts->processors, &plan));
    const int64_t floats = plan.stat_floats + plan.dq_floats + plan.dk_floats + plan.dv_floats;
    CLAIM_SCRATCH(memory, sizeof(float) * floats + COUNTER_BYTES);
    if (p->batch == 0 || p->kv_heads <= 0) return success();

    float *next = memory.given.data;
    float *stats = take_floats(&next, plan.stat_floats);
    attn_bwd_args args = {.stats = stats,
                          .dk = {bwd->dk, NULL, (int)p->dim, p->scale},
                          .dv = {bwd->dv, NULL, (int)p->dim_v, 1},
                          .split_floats = max_i64(plan.dk_floats, plan.dv_floats) / plan.splits,
                          .schedule = plan_schedule((int)(p->batch * p->kv_heads * plan.splits),
                                                    (int)plan.key_tiles, p->causal && stats,
                                                    facts->processors),
                          .band = attn_band_of(attn_window_of(p), (int)p->seq_q, (int)p->seq_k),
                          .kv_heads = (int)p->kv_heads,
                          .splits = plan.splits,
                          .heads_per_split = (int)(p->heads / p->kv_heads / plan.splits),
                          .query_tiles = (int)plan.query_tiles,
                          .scale_log2 = scale_in_base_2(p)};
    args.dq_fragments = take_floats(&next, plan.dq_floats);
    args.dk.fragments = take_floats(&next, plan.dk_floats);
    args.dv.fragments = take_floats(&next, plan.dv_floats);
    if (schedule_needs_counter(&args.schedule, facts->processors))
        args.schedule.units_taken = (int *)next;
    if (stats) {
        TRY(encode_inputs(p, plan.main, &args.q, &args.k, &args.v));
        TRY(encode(&args.dout, &bwd->dout, p->batch, p->seq_q, p->heads, p->dim_v,
                   plan.main->query_tile));
    }

    const attn_bwd_prepare_args prepare = {.out = p->out,
                                           .dout = bwd->dout,
                                           .lse = p->lse,
                                           .dlse = bwd->dlse,
                                           .stats = stats,
                                           .dq_fragments = args.dq_fragments,
                                           .units_taken = args.schedule.units_taken,
                                           .heads = (int)p->heads,
                                           .seq_q = (int)p->seq_q,
                                           .query_tiles = args.query_tiles,
                                           .dim_v = (int)p->dim_v};
    const attn_bwd_finish_args finish_dq = {.tensor = bwd->dq,
                                            .fragments = args.dq_fragments,
                                            .splits = 1,
                                            .heads = (int)p->heads,
                                            .seq = (int)p->seq_q,
                                            .padded_seq = args.query_tiles * plan.main->query_tile,
                                            .dim = (int)p->dim,
                                            .factor = p->scale};
    TRY(run_pass(plan.passes->prepare, &prepare, p->batch * p->heads * plan.query_tiles, device));
    TRY(run_persistent(plan.main, &args, args.schedule.units, device, facts));
    TRY(run_finish(&plan, finish_dq, plan.dq_floats, device));
    TRY(finish_key_gradient(p, &plan, &args.dk, plan.dk_floats, device));
    return finish_key_gradient(p, &plan, &args.dv, plan.dv_floats, device);
}
