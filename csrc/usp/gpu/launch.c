#include "launch.h"

static tfan_status run_threads(const void *kernel, const void *args, int64_t threads,
                               const tfan_device *device) {
    gpu_facts facts = {0};
    TRY(gpu_select(device, &facts));
    const gpu_launch launch = {.kernel = kernel,
                               .args = args,
                               .blocks = ceil_div(threads, USP_THREADS),
                               .threads = USP_THREADS,
                               .pdl = true};
    return gpu_run(&launch, device);
}

static bool has_aligned_rows(const tfan_attn_tensor *t) {
    return aligned_16(t->data) && (t->batch_stride | t->seq_stride | t->head_stride) % 8 == 0;
}

tfan_status attn_merge_gpu(const tfan_attn_merge_params *p, const tfan_device *device) {
    bool is_aligned = p->dim % 8 == 0 && has_aligned_rows(&p->out);
    for (int i = 0; i < MERGE_TERMS; i++) is_aligned &= has_aligned_rows(&merge_term(p, i)->values);
    const attn_merge_variant *variant = attn_merge_variants;
    while (variant->kernel && (variant->dtype != p->dtype || (variant->columns > 1) != is_aligned))
        variant++;
    REQUIRE(variant->kernel, TFAN_UNSUPPORTED, "no kernel merges parts of this dtype");
    return run_threads(variant->kernel, p,
                       p->batch * p->seq * p->heads * (p->dim / variant->columns), device);
}

tfan_status usp_describe_gpu(const usp_describe_args *args, const tfan_device *device) {
    return run_threads(usp_describe_kernel, args, usp_table_entries(args), device);
}

/* Offsets that cannot be sharded would leave entries unwritten. */
tfan_status usp_order_gpu(const usp_order_args *args, const tfan_device *device) {
    gpu_facts facts = {0};
    TRY(gpu_select(device, &facts));
    if (args->side.sequences.offsets)
        TRY(gpu_zero(args->order, sizeof(int32_t) * args->held_rows, device));
    return run_threads(usp_order_kernel, args, args->held_rows, device);
}
