/* Attention: checks a call and hands it to the device's kernels. */
#include "shared/attention.h"

#include "attention/gpu/launch.h"
#include "checks.h"
#include "core/scratch.h"
#include "cpu/attention/attention.h"
#include "shared/attention_fp8.h"

/* No GPU kernel takes fp32. The checks refuse it for a real GPU, and an emulated one leaves it to
 * the CPU. */
#define attends_on_gpu(p, device) (runs_on_gpu(device) && (p)->dtype != TFAN_F32)

/* Here and below, the pass is the backward if `bwd` is given, and then `fwd` is its own. */
static tfan_status attn_kernels(const tfan_attn_params *fwd, const tfan_attn_bwd_params *bwd,
                                const tfan_device *device, scratch memory) {
    if (attends_on_gpu(fwd, device))
        return attn_is_short_pack(fwd) ? attn_short_pack_gpu(fwd, bwd, device, memory)
                                       : attn_gpu(fwd, bwd, device, memory);
    CLAIM_SCRATCH(memory,
                  bwd ? attn_bwd_cpu_workspace(bwd, device) : attn_fwd_cpu_workspace(fwd, device));
    TRY(check_attn_sequences(fwd));
    if (bwd)
        attn_bwd_cpu(bwd, device, memory.given.data);
    else
        attn_fwd_cpu(fwd, device, memory.given.data);
    return success();
}

/* Keeps what follows a copy as well aligned to cache lines as the workspace is. */
enum { COPY_ALIGNMENT = 256 };

/* Lays rounded copies of q, k and v out in `memory`, which may be NULL, and returns how many bytes
 * they take. Each is [batch, heads, seq, dim], so that a tile is one run of memory. */
static size_t place_rounded(const tfan_attn_params *p, void *memory, tfan_attn_tensor rounded[3]) {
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

static tfan_status attn_round_fp8(const tfan_attn_params *p, const tfan_attn_tensor rounded[3],
                                  const tfan_device *device) {
    if (runs_on_gpu(device)) return attn_round_fp8_gpu(p, rounded, (fp8_gate){0}, device);
    TRY(check_attn_sequences(p));
    attn_round_fp8_cpu(p, rounded, device);
    return success();
}

/* An FP8 call as an ordinary one on rounded copies, which lie at the start of the workspace. */
static tfan_status attn_on_rounded_copies(const tfan_attn_params *fwd,
                                          const tfan_attn_bwd_params *bwd,
                                          const tfan_device *device, scratch memory) {
    tfan_attn_bwd_params ordinary = bwd ? *bwd : (tfan_attn_bwd_params){.fwd = *fwd};
    const tfan_attn_bwd_params *ordinary_bwd = bwd ? &ordinary : NULL;
    ordinary.fwd.fp8 = false;
    tfan_attn_tensor rounded[3];
    const size_t copies = place_rounded(fwd, NULL, rounded);
    size_t rest = 0;
    TRY(attn_kernels(&ordinary.fwd, ordinary_bwd, device, (scratch){.size_query = &rest}));
    CLAIM_SCRATCH(memory, copies + rest);

    place_rounded(fwd, memory.given.data, rounded);
    TRY(attn_round_fp8(fwd, rounded, device));
    ordinary.fwd.q = rounded[0];
    ordinary.fwd.k = rounded[1];
    ordinary.fwd.v = rounded[2];
    const tfan_workspace left = {rest ? (char *)memory.given.data + copies : NULL, rest};
    return attn_kernels(&ordinary.fwd, ordinary_bwd, device, (scratch){.given = left});
}

static tfan_status attn_pass(const tfan_attn_params *fwd, const tfan_attn_bwd_params *bwd,
                             const tfan_device *device, scratch memory) {
    REQUIRE(!fwd->portable || attends_on_gpu(fwd, device), TFAN_UNSUPPORTED,
            "the portable back end is for GPUs; the CPU has the native one");
    bool takes_fp8 = false;
    if (attends_on_gpu(fwd, device) && fwd->fp8)
        TRY(attn_gpu_takes_fp8(fwd, bwd, device, &takes_fp8));
    if (!fwd->fp8 || takes_fp8) return attn_kernels(fwd, bwd, device, memory);
    return attn_on_rounded_copies(fwd, bwd, device, memory);
}

static tfan_status attn_fwd(const tfan_attn_params *p, const tfan_device *device, scratch memory) {
    TRY(check_attn_fwd(p, device));
    return attn_pass(p, NULL, device, memory);
}

static tfan_status attn_bwd(const tfan_attn_bwd_params *p, const tfan_device *device,
                            scratch memory) {
    TRY(check_attn_bwd(p, device));
    return attn_pass(&p->fwd, p, device, memory);
}

tfan_status tfan_attn_round_fp8(const tfan_attn_params *p, const tfan_attn_tensor rounded[3],
                                const tfan_device *device) {
    TRY(check_attn_round_fp8(p, rounded, device));
    return attn_round_fp8(p, rounded, device);
}

tfan_status tfan_attn_dropout_mask(const tfan_attn_params *p, uint8_t *keep,
                                   const tfan_device *device) {
    TRY(check_attn_dropout_mask(p, keep, device));
    if (runs_on_gpu(device)) return attn_dropout_mask_gpu(p, keep, device);
    TRY(check_attn_sequences(p));
    attn_dropout_mask_cpu(p, keep, device);
    return success();
}

tfan_status tfan_attn_fwd_workspace(const tfan_attn_params *p, const tfan_device *device,
                                    size_t *bytes) {
    REQUIRE(bytes, TFAN_INVALID, "bytes must not be NULL");
    return attn_fwd(p, device, (scratch){.size_query = bytes});
}

tfan_status tfan_attn_fwd(const tfan_attn_params *p, const tfan_device *device,
                          tfan_workspace workspace) {
    return attn_fwd(p, device, (scratch){.given = workspace});
}

tfan_status tfan_attn_bwd_workspace(const tfan_attn_bwd_params *p, const tfan_device *device,
                                    size_t *bytes) {
    REQUIRE(bytes, TFAN_INVALID, "bytes must not be NULL");
    return attn_bwd(p, device, (scratch){.size_query = bytes});
}

tfan_status tfan_attn_bwd(const tfan_attn_bwd_params *p, const tfan_device *device,
                          tfan_workspace workspace) {
    return attn_bwd(p, device, (scratch){.given = workspace});
}
