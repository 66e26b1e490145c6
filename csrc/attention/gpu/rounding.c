#include "rounding.h"

#include "gpu/attention/passes.h"

tfan_status attn_round_fp8_gpu(const tfan_attn_params *p, const tfan_attn_tensor rounded[3],
                               const tfan_device *device) {
    const attn_rounding_variant *variant = attn_rounding_variants;
    while (variant->kernel &&
           (variant->dtype != p->dtype || variant->dim < max_i64(p->dim, p->dim_v)))
        variant++;
    REQUIRE(variant->kernel, TFAN_UNSUPPORTED, "no kernel rounds this dtype and head dim to FP8");

    attn_rounding_args args;
    int64_t blocks = 0;
    for (int i = 0; i < 3; i++) {
        const attn_fp8_operand x = attn_fp8_operand_of(p, rounded, i);
        const batch_side side = {x.sequences, (int)p->batch, x.rows};
        const int64_t tiles = x.rows > 0 ? scratch_tiles(&side, ATTN_FP8_BLOCK_ROWS) : 0;
        args.parts[i] =
            (attn_rounding_part){x.from, x.to, side, x.heads, x.dim, (int)tiles, (int)blocks};
        blocks += attn_tensor_batch(p) * tiles * x.heads;
    }
    const gpu_launch launch = {.kernel = variant->kernel,
                               .args = &args,
                               .blocks = blocks,
                               .threads = ROUNDING_THREADS,
                               .pdl = true};
    return gpu_run(&launch, device);
}
