/* Launches the kernels that write a whole [batch, heads, seq_q, seq_k] matrix, on any GPU. */
#pragma once

#include "core/gpu/runtime.h"

/* Writes p->probs from the lse that the forward has left. */
tfan_status attn_probs_gpu(const tfan_attn_params *p, const tfan_device *device);

tfan_status attn_dropout_mask_gpu(const tfan_attn_params *p, uint8_t *keep,
                                  const tfan_device *device);
