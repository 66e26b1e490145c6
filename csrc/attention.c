/* Attention: checks a call and hands it to the device's kernels. */
#include "attention_checks.h"
#include "attention_rounding.h"
#include "cpu/attention_cpu.h"
#include "gpu/attention_matrices.h"
#include "gpu/attention_sm90.h"

bool tfan_attn_layout_ok(const tfan_attn_tensor *tensor, const tfan_device *device) {
    if (device->kind == TFAN_CPU) return true;
    /* The copy engine takes 16-byte aligned rows and byte strides below 2^40. */
    const int64_t strides[] = {tensor->batch_stride, tensor->seq_stride, tensor->head_stride};
    for (int i = 0; i < 3; i++)
        if (strides[i] <= 0 || strides[i] % 8 != 0 || strides[i] >= (int64_t)1 << 39) return false;
    return aligned_16(tensor->data);
}

int64_t tfan_attn_padded_dim(int64_t dim, const tfan_device *device) {
    return device->kind == TFAN_CPU ? dim : round_up(dim, 8);
}

#ifdef TFAN_CUDA
/* Chooses the GPU's kernels for the backward if `bwd` is given, else for the forward. */
static tfan_status attn_gpu(const tfan_attn_params *fwd, const tfan_attn_bwd_params *bwd,
                            const tfan_device *device, scratch memory) {
    gpu_facts facts = {0};
    TRY(gpu_select(device, &facts));
    REQUIRE(facts.capability == 90, TFAN_UNSUPPORTED,
            "this GPU is sm_%d; attention runs on sm_90 (H100, H200) and on the CPU",
            facts.capability);
#ifdef TFAN_SM90
    return bwd ? attn_bwd_sm90(bwd, device, &facts, memory)
               : attn_fwd_sm90(fwd, device, &facts, memory);
#else
    (void)fwd, (void)bwd, (void)memory;
    return with_code(
        TFAN_UNSUPPORTED,
        explained(
            "this build of turbofan (%.60s) has no attention kernels for sm_90. Rebuild: "
            "TORCH_CUDA_ARCH_LIST=9.0 pip install --force-reinstall --no-deps <turbofan's source>",
            TFAN_ARCHITECTURES));
#endif
}
#endif

/* Here and below, the pass is the backward if `bwd` is given, and then `fwd` is its own. */
static tfan_status attn_kernels(const tfan_attn_params *fwd, const tfan_attn_bwd_params *bwd,
                                const tfan_device *device, scratch memory) {
#ifdef TFAN_CUDA
    if (device->kind == TFAN_GPU) return attn_gpu(fwd, bwd, device, memory);
#endif
    CLAIM_SCRATCH(memory,
                  bwd ? attn_bwd_cpu_workspace(bwd, device) : attn_fwd_cpu_workspace(device));
    TRY(check_attn_sequences(fwd));
    if (bwd)
        attn_bwd_cpu(bwd, device, memory.given.data);
    else
        attn_fwd_cpu(fwd, device, memory.given.data);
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
    const size_t copies = attn_place_rounded(fwd, NULL, rounded);
    size_t rest = 0;
    TRY(attn_kernels(&ordinary.fwd, ordinary_bwd, device, (scratch){.size_query = &rest}));
    CLAIM_SCRATCH(memory, copies + rest);

    attn_place_rounded(fwd, memory.given.data, rounded);
    TRY(attn_round_fp8(fwd, rounded, device));
    ordinary.fwd.q = rounded[0];
    ordinary.fwd.k = rounded[1];
    ordinary.fwd.v = rounded[2];
    const tfan_workspace left = {rest ? (char *)memory.given.data + copies : NULL, rest};
    return attn_kernels(&ordinary.fwd, ordinary_bwd, device, (scratch){.given = left});
}

static tfan_status attn_fwd(const tfan_attn_params *p, const tfan_device *device, scratch memory) {
    TRY(check_attn_fwd(p, device));
#ifdef TFAN_SM90
    if (p->fp8 && device->kind == TFAN_GPU && attn_fwd_sm90_takes_fp8(p))
        return attn_kernels(p, NULL, device, memory);
#endif
    return (p->fp8 ? attn_on_rounded_copies : attn_kernels)(p, NULL, device, memory);
}

static tfan_status attn_bwd(const tfan_attn_bwd_params *p, const tfan_device *device,
                            scratch memory) {
    TRY(check_attn_bwd(p, device));
#ifdef TFAN_SM90
    if (p->fwd.fp8 && device->kind == TFAN_GPU && attn_bwd_sm90_takes_fp8(&p->fwd))
        return attn_kernels(&p->fwd, p, device, memory);
#endif
    return (p->fwd.fp8 ? attn_on_rounded_copies : attn_kernels)(&p->fwd, p, device, memory);
}

tfan_status tfan_attn_dropout_mask(const tfan_attn_params *p, uint8_t *keep,
                                   const tfan_device *device) {
    TRY(check_attn_dropout_mask(p, keep, device));
#ifdef TFAN_CUDA
    if (device->kind == TFAN_GPU) {
        gpu_facts facts = {0};
        TRY(gpu_select(device, &facts));
        return attn_dropout_mask_gpu(p, keep, device);
    }
#endif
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
