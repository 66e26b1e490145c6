#include "rounding.h"

#include "attention/gpu/rounding.h"
#include "checks.h"
#include "cpu/attention/attention.h"
#include "shared/attention.h"
#include "shared/attention_fp8.h"

/* Keeps what follows a copy as well aligned to cache lines as the workspace is. */
enum { COPY_ALIGNMENT = 256 };

/* Each is [batch, heads, seq, dim], so that a tile is one run of memory. */
size_t attn_place_rounded(const tfan_attn_params *p, void *memory, tfan_attn_tensor rounded[3]) {
    size_t used = 0;
    for (int i = 0; i < 3; i++) {
        rounded[i] = (tfan_attn_tensor){.data = memory ? (char *)memory + used : NULL};
        const attn_fp8_operand x = attn_fp8_operand_of(p, rounded, i);
        const int64_t batch = attn_tensor_batch(p), head_size = (int64_t)x.rows * x.dim;
        rounded[i].seq_stride = x.dim;
        rounded[i].head_stride = head_size;
        rounded[i].batch_stride = batch > 0 ? x.heads * head_size : 0;
        used += round_up(batch * rounded[i].batch_stride * dtype_bytes(p->dtype), COPY_ALIGNMENT);
    }
    return used;
}

tfan_status attn_round_fp8(const tfan_attn_params *p, const tfan_attn_tensor rounded[3],
                           const tfan_device *device) {
#ifdef TFAN_CUDA
    if (device->kind == TFAN_GPU) {
        gpu_facts facts = {0};
        TRY(gpu_select(device, &facts));
        return attn_round_fp8_gpu(p, rounded, device);
    }
#endif
    TRY(check_attn_sequences(p));
    attn_round_fp8_cpu(p, rounded, device);
    return success();
}

tfan_status tfan_attn_round_fp8(const tfan_attn_params *p, const tfan_attn_tensor rounded[3],
                                const tfan_device *device) {
    TRY(check_attn_round_fp8(p, rounded, device));
    return attn_round_fp8(p, rounded, device);
}
