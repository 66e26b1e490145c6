#include "matrices.h"

#include "gpu/attention/passes.h"
#include "shared/attention.h"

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
    return run_rows(attn_dropout_mask_kernel, (attn_matrix_args){.p = *p, .keep = keep}, device);
}
