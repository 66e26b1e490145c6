/* Attention: checks a call and hands it to the device's kernels. */
#include "shared/attention.h"

#include "attention/gpu/matrices.h"
#include "attention/gpu/portable.h"
#include "attention/gpu/sm90/launch.h"
#include "checks.h"
#include "cpu/attention/attention.h"
#include "rounding.h"

#ifdef TFAN_SM90
static bool suits_sm90(const tfan_attn_params *p, const gpu_facts *facts) {
    return facts->capability == 90 && !p->portable;
}
#endif

#ifdef TFAN_CUDA
/* Chooses the GPU's kernels for the backward if `bwd` is given, else for the forward. */
static tfan_status attn_gpu(const tfan_attn_params *fwd, const tfan_attn_bwd_params *bwd,
                            const tfan_device *device, scratch memory) {
    gpu_facts facts = {0};
    TRY(gpu_select(device, &facts));
#ifdef TFAN_SM90
    if (suits_sm90(fwd, &facts))
        return bwd ? attn_bwd_sm90(bwd, device, &facts, memory)
                   : attn_fwd_sm90(fwd, device, &facts, memory);
#endif
    return bwd ? attn_bwd_portable(bwd, device, &facts, memory)
               : attn_fwd_portable(fwd, device, &facts, memory);
}
#endif

/* Here and below, the pass is the backward if `bwd` is given, and then `fwd` is its own. */
static tfan_status attn_kernels(const tfan_attn_params *fwd, const tfan_attn_bwd_params *bwd,
                                const tfan_device *device, scratch memory) {
#ifdef TFAN_CUDA
    if (device->kind == TFAN_GPU) return attn_gpu(fwd, bwd, device, memory);
#endif
    CLAIM_SCRATCH(memory,
                  bwd ? attn_bwd_cpu_workspace(bwd, device) : attn_fwd_cpu_workspace(fwd, device));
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

static tfan_status attn_pass(const tfan_attn_params *fwd, const tfan_attn_bwd_params *bwd,
                             const tfan_device *device, scratch memory) {
    REQUIRE(!fwd->portable || device->kind == TFAN_GPU, TFAN_UNSUPPORTED,
            "the portable back end is for GPUs; the CPU has the native one");
    if (!fwd->fp8) return attn_kernels(fwd, bwd, device, memory);
#ifdef TFAN_SM90
    if (device->kind == TFAN_GPU &&
        (bwd ? attn_bwd_sm90_takes_fp8 : attn_fwd_sm90_takes_fp8)(fwd)) {
        gpu_facts facts = {0};
        TRY(gpu_select(device, &facts));
        if (suits_sm90(fwd, &facts)) return attn_kernels(fwd, bwd, device, memory);
    }
#endif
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
