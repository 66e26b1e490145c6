/* Chooses the kernels for a pass of attention, and launches those that need no plan. */
#include "launch.h"

#include "plan.h"

static bool suits_sm90(const tfan_attn_params *p) {
    return !p->portable && max_i64(p->dim, p->dim_v) <= 256;
}

tfan_status attn_gpu_takes_fp8(const tfan_attn_params *fwd, const tfan_attn_bwd_params *bwd,
                               const tfan_device *device, bool *takes) {
    gpu_facts facts = {0};
    TRY(gpu_select(device, &facts));
    *takes = runs_on_sm90(&facts) && suits_sm90(fwd) && !attn_is_short_pack(fwd) &&
             (bwd ? attn_bwd_sm90_takes_fp8(fwd) : attn_fwd_sm90_takes_fp8(fwd));
    return success();
}

tfan_status attn_gpu(const tfan_attn_params *fwd, const tfan_attn_bwd_params *bwd,
                     const tfan_device *device, scratch memory) {
    gpu_facts facts = {0};
    TRY(gpu_select(device, &facts));
    if (runs_on_sm90(&facts) && suits_sm90(fwd))
        return bwd        ? attn_bwd_sm90(bwd, device, &facts, memory)
               : fwd->fp8 ? attn_fwd_sm90_fp8(fwd, device, &facts, memory)
                          : attn_fwd_sm90(fwd, (fp8_gate){0}, device, &facts, memory);
    return bwd ? attn_bwd_portable(bwd, kind_of(fwd), device, &facts, memory)
               : attn_fwd_portable(fwd, kind_of(fwd), device, &facts, memory);
}

tfan_status attn_round_fp8_gpu(const tfan_attn_params *p, const tfan_attn_tensor rounded[3],
                               fp8_gate gate, const tfan_device *device) {
    gpu_facts facts = {0};
    TRY(gpu_select(device, &facts));
    const attn_rounding_variant *variant = attn_rounding_variants;
    while (variant->kernel &&
           (variant->dtype != p->dtype || variant->dim < max_i64(p->dim, p->dim_v)))
        variant++;
    REQUIRE(variant->kernel, TFAN_UNSUPPORTED, "no kernel rounds this dtype and head dim to FP8");

    attn_rounding_args args = {.gate = gate};
    int64_t blocks = 0;
    for (int i = 0; i < 3; i++) {
        const attn_fp8_operand x = attn_fp8_operand_of(p, rounded, i);
        const batch_side side = {x.sequences, (int)p->batch, x.rows};
        const int64_t tiles = x.rows > 0 ? scratch_tiles(&side, ATTN_FP8_BLOCK_ROWS) : 0;
        args.parts[i] =
            (attn_rounding_part){x.from, x.to, side, x.heads, x.dim, (int)tiles, (int)blocks};
        blocks += attn_tensor_batch(p) * tiles * x.heads;
    }
    REQUIRE(blocks <= INT32_MAX, TFAN_UNSUPPORTED,
            "q, k and v have %lld blocks of rows; a GPU rounds fewer than 2^31", (long long)blocks);
    args.blocks = (int)blocks;
    /* Behind a gate that is mostly closed, a single wave of blocks has to leave. */
    const int64_t wave = 4 * (int64_t)facts.sms;
    const gpu_launch launch = {.kernel = variant->kernel,
                               .args = &args,
                               .blocks = gate.heads ? min_i64(blocks, wave) : blocks,
                               .threads = ROUNDING_THREADS,
                               .pdl = true};
    return gpu_run(&launch, device);
}

static tfan_status run_rows(const void *kernel, attn_matrix_args args, const tfan_device *device) {
    args.dropout = dropout_rule_of(args.p.dropout);
    args.rows = args.p.seq_k > 0 ? attn_tensor_batch(&args.p) * args.p.heads * args.p.seq_q : 0;
    const gpu_launch launch = {.kernel = kernel,
                               .args = &args,
                               .blocks = min_i64(args.rows, 1 << 20),
                               .threads = MATRIX_THREADS};
    return gpu_run(&launch, device);
}

tfan_status attn_probs_gpu(const tfan_attn_params *p, const tfan_device *device) {
    return run_rows(p->dtype == TFAN_F16 ? attn_probs_f16_kernel : attn_probs_bf16_kernel,
                    (attn_matrix_args){.p = *p}, device);
}

tfan_status attn_dropout_mask_gpu(const tfan_attn_params *p, uint8_t *keep,
                                  const tfan_device *device) {
    gpu_facts facts = {0};
    TRY(gpu_select(device, &facts));
    return run_rows(attn_dropout_mask_kernel, (attn_matrix_args){.p = *p, .keep = keep}, device);
}
