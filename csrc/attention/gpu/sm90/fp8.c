/* Plans and launches the pass that turns attention's operands into the tiles of an FP8 variant. */
#include "plan.h"

static fp8_operand plan_operand(const tfan_attn_params *p, int index, tfan_attn_tensor tensor) {
    const bool of_keys = index == OPERAND_K || index == OPERAND_V;
    const attn_batch batch = batch_of(p);
    const batch_side side = of_keys ? batch.keys : batch.queries;
    const int64_t heads = of_keys ? p->kv_heads : p->heads,
                  in_head = scratch_tiles(&side, FP8_TILE_ROWS);
    return (fp8_operand){.tensor = tensor,
                         .side = side,
                         .dim = (int)(index >= OPERAND_V ? p->dim_v : p->dim),
                         .tiles = {.heads = (int)heads,
                                   .in_head = (int)in_head,
                                   .zeros = (int)(attn_tensor_batch(p) * heads * in_head)}};
}

static tfan_attn_tensor take_rounded(const fp8_operand *operand, int64_t batch,
                                     scratch_divider *divider) {
    const int64_t row = (int64_t)operand->tiles.heads * operand->dim,
                  sequence = operand->side.rows * row;
    return (tfan_attn_tensor){take_scratch(divider, round_up(2 * batch * sequence, 128)), sequence,
                              row, operand->dim};
}

static void take_tiles(attn_fp8_args *args, int index, int dim, scratch_divider *divider) {
    fp8_tiles *tiles = &args->operands[index].tiles;
    const int64_t count = (int64_t)tiles->zeros + 1;
    tiles->bytes = take_scratch(divider, count * FP8_TILE_ROWS * dim);
    if (index < OPERAND_V)
        tiles->scales = take_scratch(divider, round_up(count * (int64_t)sizeof(fp8_scales), 128));
    else
        tiles->scales = args->operands[index == OPERAND_V ? OPERAND_K : OPERAND_Q].tiles.scales;
}

attn_fp8_args plan_fp8_tiles(const tfan_attn_params *p, const tfan_attn_tensor *dout, int dim,
                             fp8_tiles tiles[OPERANDS], scratch_divider *divider) {
    const bool has_products = !dout || dim == FP8_BWD_DIM;
    const tfan_attn_tensor *tensors[] = {&p->q, &p->k, &p->v, has_products ? dout : NULL};
    attn_fp8_args args = {0};
    for (int i = 0; i < OPERANDS && tensors[i]; i++, args.count++) {
        fp8_operand *operand = &args.operands[i];
        *operand = plan_operand(p, i, *tensors[i]);
        operand->by_columns = i == OPERAND_V && !dout;
        if (dout && (i != OPERAND_V || !has_products))
            operand->rounded = take_rounded(operand, attn_tensor_batch(p), divider);
        if (has_products) take_tiles(&args, i, dim, divider);
        tiles[i] = operand->tiles;
    }
    return args;
}

tfan_status run_fp8_quantizer(const attn_fp8_args *args, const attn_variant *variant,
                              const tfan_device *device) {
    gpu_launch launch = {.args = args, .pdl = true};
    for (int i = 0; i < args->count; i++) launch.blocks += args->operands[i].tiles.zeros + 1;
    for (const attn_fp8_variant *v = attn_fp8_sm90_quantizers; !launch.kernel; v++)
        if (v->dtype == variant->dtype && v->dim >= variant->dim)
            launch.kernel = v->kernel, launch.threads = v->dim;
    return gpu_run(&launch, device);
}
