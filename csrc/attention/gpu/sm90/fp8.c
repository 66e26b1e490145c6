/* Plans and launches the pass that turns attention's operands into the tiles of an FP8 variant,
 * and the forward's two routes (fp8_gate.h). */
#include "attention/gpu/launch.h"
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

attn_fp8_args plan_fp8_tiles(const tfan_attn_params *p, const tfan_attn_bwd_params *bwd, int dim,
                             fp8_tiles tiles[OPERANDS], scratch_divider *divider) {
    const tfan_attn_tensor *tensors[] = {&p->q, &p->k, &p->v, bwd ? &bwd->dout : NULL};
    attn_fp8_args args = {0};
    for (int i = 0; i < OPERANDS && tensors[i]; i++, args.count++) {
        fp8_operand *operand = &args.operands[i];
        *operand = plan_operand(p, i, *tensors[i]);
        operand->by_columns = i == OPERAND_V && !bwd;
        /* A block has loaded its tile of v before any gradient of those rows is written. */
        if (bwd)
            operand->rounded = i == OPERAND_V && bwd->dv.data
                                   ? bwd->dv
                                   : take_rounded(operand, attn_tensor_batch(p), divider);
        take_tiles(&args, i, dim, divider);
        tiles[i] = operand->tiles;
    }
    return args;
}

fp8_gate take_fp8_gate(const tfan_attn_params *p, scratch_divider *divider) {
    const int64_t bytes = round_up(p->kv_heads * (int64_t)sizeof(fp8_extremes), 256);
    return (fp8_gate){take_scratch(divider, bytes), (int)p->kv_heads, p->scale, false};
}

tfan_status run_fp8_quantizer(attn_fp8_args args, fp8_gate gate, const attn_variant *variant,
                              const tfan_device *device) {
    if (gate.heads) TRY(gpu_zero(gate.heads, gate.count * sizeof *gate.heads, device));
    args.extremes = gate.heads;
    gpu_launch launch = {.args = &args, .pdl = true};
    for (int i = 0; i < args.count; i++) launch.blocks += args.operands[i].tiles.zeros + 1;
    for (const attn_fp8_variant *v = attn_fp8_sm90_quantizers; !launch.kernel; v++)
        if (v->dtype == variant->dtype && v->dim >= variant->dim)
            launch.kernel = v->kernel, launch.threads = v->dim;
    return gpu_run(&launch, device);
}

/* The same call on rounded copies. q's lies in `out` if it fits, since a block has loaded its
 * queries before any result of those rows is written. */
static tfan_attn_params plan_fallback(const tfan_attn_params *p, scratch_divider *divider) {
    tfan_attn_params ordinary = *p;
    tfan_attn_tensor *tensors[] = {&ordinary.q, &ordinary.k, &ordinary.v};
    ordinary.fp8 = false;
    for (int i = OPERAND_Q; i <= OPERAND_V; i++) {
        const fp8_operand operand = plan_operand(p, i, *tensors[i]);
        *tensors[i] = i == OPERAND_Q && p->dim <= p->dim_v
                          ? p->out
                          : take_rounded(&operand, attn_tensor_batch(p), divider);
    }
    return ordinary;
}

/* The two routes take turns in the workspace, after the gate. */
tfan_status attn_fwd_sm90_fp8(const tfan_attn_params *p, const tfan_device *device,
                              const gpu_facts *facts, scratch memory) {
    if (attn_tensor_batch(p) * p->heads * p->seq_q == 0)
        return attn_fwd_sm90(p, (fp8_gate){0}, device, facts, memory);
    scratch_divider divider = {NULL, 0};
    fp8_gate gate = take_fp8_gate(p, &divider);
    size_t for_fp8 = 0, for_ordinary = 0;
    TRY(attn_fwd_sm90(p, gate, device, facts, (scratch){.size_query = &for_fp8}));
    const size_t after_gate = divider.used;
    tfan_attn_params ordinary = plan_fallback(p, &divider);
    const size_t after_copies = divider.used;
    TRY(attn_fwd_sm90(&ordinary, gate, device, facts, (scratch){.size_query = &for_ordinary}));
    const size_t ends[] = {after_gate + for_fp8, after_copies + for_ordinary};
    CLAIM_SCRATCH(memory, ends[ends[1] > ends[0]]);

    char *start = memory.given.data;
    divider = (scratch_divider){start, 0};
    gate = take_fp8_gate(p, &divider);
    ordinary = plan_fallback(p, &divider);
    TRY(attn_fwd_sm90(p, gate, device, facts, (scratch){.given = {start + after_gate, for_fp8}}));
    gate.is_fallback = true;
    TRY(attn_round_fp8_gpu(p, (tfan_attn_tensor[]){ordinary.q, ordinary.k, ordinary.v}, gate,
                           device));
    const tfan_workspace rest = {for_ordinary ? start + after_copies : NULL, for_ordinary};
    return attn_fwd_sm90(&ordinary, gate, device, facts, (scratch){.given = rest});
}
