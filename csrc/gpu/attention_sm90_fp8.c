#include "attention_sm90_fp8.h"

static fp8_operand plan_operand(const tfan_attn_params *p, tfan_attn_tensor tensor, batch_side side,
                                int64_t heads, int64_t dim) {
    const int64_t in_head = scratch_tiles(&side, FP8_TILE_ROWS);
    const fp8_tiles tiles = {.heads = (int)heads,
                             .in_head = (int)in_head,
                             .zeros = (int)(attn_tensor_batch(p) * heads * in_head)};
    return (fp8_operand){tensor, side, (int)dim, tiles};
}

attn_fp8_args plan_fp8_tiles(const tfan_attn_params *p, int dim, scratch_divider *divider) {
    const attn_batch batch = batch_of(p);
    attn_fp8_args args = {{plan_operand(p, p->q, batch.queries, p->heads, p->dim),
                           plan_operand(p, p->k, batch.keys, p->kv_heads, p->dim),
                           plan_operand(p, p->v, batch.keys, p->kv_heads, p->dim_v)}};
    for (int i = 0; i < 3; i++) {
        fp8_tiles *tiles = &args.operands[i].tiles;
        tiles->bytes = take_scratch(divider, ((int64_t)tiles->zeros + 1) * FP8_TILE_ROWS * dim);
    }
    for (int i = 0; i < 2; i++) {
        fp8_tiles *tiles = &args.operands[i].tiles;
        tiles->scales = take_scratch(divider, ((int64_t)tiles->zeros + 1) * (int64_t)sizeof(fp8_scales));
    }
    args.operands[2].tiles.scales = args.operands[1].tiles.scales;
    return args;
}

tfan_status run_fp8_quantizer(const attn_fp8_args *args, const attn_variant *variant,
                              const tfan_device *device) {
    gpu_launch launch = {.args = args, .threads = variant->dim, .starts_early = true};
    for (int i = 0; i < 3; i++) launch.blocks += args->operands[i].tiles.zeros + 1;
    for (const attn_fp8_variant *v = attn_fp8_sm90_quantizers; v->kernel; v++)
        if (v->dtype == variant->dtype && v->dim == variant->dim) launch.kernel = v->kernel;
    return gpu_run(&launch, device);
}
