/* Plans and launches attention on a GPU. The params have been checked. */
#pragma once

#include "core/gpu/runtime.h"
#include "gpu/attention/fp8_gate.h"
#include "gpu/attention/variants.h"

/* ---- launch.c. The pass is the backward if `bwd` is given, and then `fwd` is its own. ---- */

/* Whether the device has FP8 kernels for the pass. If not, attn_gpu needs `fp8` cleared. */
tfan_status attn_gpu_takes_fp8(const tfan_attn_params *fwd, const tfan_attn_bwd_params *bwd,
                               const tfan_device *device, bool *takes);

tfan_status attn_gpu(const tfan_attn_params *fwd, const tfan_attn_bwd_params *bwd,
                     const tfan_device *device, scratch memory);

tfan_status attn_round_fp8_gpu(const tfan_attn_params *p, const tfan_attn_tensor rounded[3],
                               fp8_gate gate, const tfan_device *device);

tfan_status attn_dropout_mask_gpu(const tfan_attn_params *p, uint8_t *keep,
                                  const tfan_device *device);

/* Writes p->probs from the lse that the forward has left. Its GPU is current. */
tfan_status attn_probs_gpu(const tfan_attn_params *p, const tfan_device *device);

/* ---- short_pack.c, which stands in for attn_gpu where a pack's sequences are mostly short ---- */

bool attn_is_short_pack(const tfan_attn_params *p);
tfan_status attn_short_pack_gpu(const tfan_attn_params *fwd, const tfan_attn_bwd_params *bwd,
                                const tfan_device *device, scratch memory);

/* ---- portable.c, for any GPU with tensor cores ---- */

tfan_status attn_fwd_portable(const tfan_attn_params *p, variant_kind kind,
                              const tfan_device *device, const gpu_facts *facts, scratch memory);
tfan_status attn_bwd_portable(const tfan_attn_bwd_params *p, variant_kind kind,
                              const tfan_device *device, const gpu_facts *facts, scratch memory);

/* ---- sm90/ ---- */

/* Whether the pass takes this call with `fp8` set. */
bool attn_fwd_sm90_takes_fp8(const tfan_attn_params *p);
bool attn_bwd_sm90_takes_fp8(const tfan_attn_params *p);

/* With `fp8` set, this fills in the gate's extremes. attn_fwd_sm90_fp8 runs it for both routes. */
tfan_status attn_fwd_sm90(const tfan_attn_params *p, fp8_gate gate, const tfan_device *device,
                          const gpu_facts *facts, scratch memory);
tfan_status attn_fwd_sm90_fp8(const tfan_attn_params *p, const tfan_device *device,
                              const gpu_facts *facts, scratch memory);
tfan_status attn_bwd_sm90(const tfan_attn_bwd_params *p, const tfan_device *device,
                          const gpu_facts *facts, scratch memory);
