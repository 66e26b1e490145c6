#include "attention_sm90_fp8.h"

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

attn_fp8_args plan_fp8_tiles(const tfan_attn_params *p, const tfan_attn_tensor *dout, int dim,
                             fp8_tiles tiles[OPERANDS], scratch_divider *divider) {
    const tfan_attn_tensor *tensors[] = {&p->q, &p->k, &p->v, dout};
    attn_fp8_args args = {0};
    for (int i = 0; i < OPERANDS && tensors[i]; i++) {
        fp8_operand *operand = &args.operands[i];
        *operand = plan_operand(p, i, *tensors[i]);
        operand->by_columns = i == OPERAND_V && !dout;
        if (i != OPERAND_V && dout)
            operand->rounded = take_rounded(operand, attn_tensor_batch(p), divider);
        const int64_t count = (int64_t)operand->tiles.zeros + 1;
        operand->tiles.bytes = take_scratch(divider, count * FP8_TILE_ROWS * dim);
        operand->tiles.scales =
            i == OPERAND_V ? tiles[OPERAND_K].scales
            : i == OPERAND_DOUT
                ? tiles[OPERAND_Q].scales
                : take_scratch(divider, round_up(count * (int64_t)sizeof(fp8_scales), 128));
        tiles[i] = operand->tiles;
    }
    return args;
}

tfan_status run_fp8_quantizer(const attn_fp8_args *args, const attn_variant *variant,
                              const tfan_device *device) {
    gpu_launch launch = {.args = args, .threads = variant->dim, .starts_early = true};
    for (int i = 0; i < OPERANDS && args->operands[i].tiles.bytes; i++)
        launch.blocks += args->operands[i].tiles.zeros + 1;
    for (const attn_fp8_variant *v = attn_fp8_sm90_quantizers; v->kernel; v++)
        if (v->dtype == variant->dtype && v->dim == variant->dim) launch.kernel = v->kernel;
    return gpu_run(&launch, device);
}
