/* Picks the router's kernels by the number of experts, and deals tokens out to their warps. */
#include "launch.h"

#include "gpu/router/kernels.h"
#include "rows/gpu/plan.h"

enum {
    /* Blocks stay for many tokens, which leaves few rows of sums to add up. */
    BLOCKS_PER_SM = 4,
    SUMS_BYTES = 48 << 10, /* a larger size would be a setting that other threads share */
};

static const route_variant *variant_for(const tfan_row_shape *shape, const gpu_facts *facts) {
    const route_variant *variant = route_variants;
    while ((int64_t)variant->items * facts->lanes < shape->cols) variant++;
    return variant;
}

static tfan_status run(const void *kernel, const void *args, int64_t blocks,
                       const tfan_device *device) {
    return gpu_run(&(gpu_launch){.kernel = kernel,
                                 .args = args,
                                 .blocks = blocks,
                                 .threads = ROUTE_THREADS,
                                 .pdl = true},
                   device);
}

/* For each sequence. */
static int64_t blocks_for(int64_t tokens, int64_t sequences, int warps, const gpu_facts *facts) {
    const int64_t most = (int64_t)BLOCKS_PER_SM * facts->sms / sequences;
    return max_i64(min_i64(ceil_div(tokens, sequences * warps), most), 1);
}

tfan_status route_fwd_gpu(const tfan_route_fwd_params *p, const tfan_device *device,
                          scratch memory) {
    gpu_facts facts;
    TRY(gpu_select(device, &facts));
    const int64_t sequences = max_i64(p->batch.sequences, 1);
    const int width = p->batch.sequences ? TFAN_SUMS_WIDTH((int)p->shape.cols) : 0;
    const int warp_bytes = width * (int)sizeof(float);
    int warps = ROUTE_THREADS / facts.lanes;
    while (warps * warp_bytes > SUMS_BYTES) warps--;
    const int64_t parts = blocks_for(p->shape.rows, sequences, warps, &facts);
    const route_fwd_args args = {*p, memory.given.data, partial_row_stride(sequences * width)};
    CLAIM_SCRATCH(memory, sizeof(float) * (size_t)(parts * args.partial_stride));
    TRY(gpu_run(&(gpu_launch){.kernel = variant_for(&p->shape, &facts)->fwd,
                              .args = &args,
                              .blocks = parts * sequences,
                              .threads = warps * facts.lanes,
                              .shared_bytes = warps * warp_bytes,
                              .pdl = true},
                device));
    if (width == 0) return success();
    return add_up_partials((partial_sum_args){{{.result = {p->sums, TFAN_F32},
                                                .partials = args.partials,
                                                .rows = (int)parts,
                                                .cols = (int)(sequences * width)}}},
                           device);
}

tfan_status route_bwd_gpu(const tfan_route_bwd_params *p, const tfan_device *device) {
    gpu_facts facts;
    TRY(gpu_select(device, &facts));
    return run(variant_for(&p->shape, &facts)->bwd, p,
               blocks_for(p->shape.rows, 1, ROUTE_THREADS / facts.lanes, &facts), device);
}

tfan_status balance_loss_gpu(const tfan_balance_params *p, const tfan_device *device) {
    gpu_facts facts;
    TRY(gpu_select(device, &facts));
    return run(balance_loss_kernel, p, 1, device);
}

tfan_status gating_factors_gpu(const tfan_gating_factors_params *p, const tfan_device *device) {
    gpu_facts facts;
    TRY(gpu_select(device, &facts));
    const int64_t elements = p->experts * max_i64(p->tokens, p->doubled ? p->features : 0);
    return run(gating_factors_kernel, p, ceil_div(elements, (int64_t)FACTORS_BATCH * ROUTE_THREADS),
               device);
}
