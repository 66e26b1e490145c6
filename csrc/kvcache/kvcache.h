/* What the parts of attention over a cache offer each other. The params have been checked. */
#pragma once

#include "core/scratch.h"
#include "shared/kvcache.h"

/* The call as if the cache had no table, and all of slot b were sequence b's. */
static inline tfan_attn_params as_attention(const tfan_kvcache_params *p) {
    return (tfan_attn_params){.q = p->q,
                              .k = p->k_cache,
                              .v = p->v_cache,
                              .out = p->out,
                              .lse = p->lse,
                              .batch = p->batch,
                              .seq_q = p->seq_q,
                              .seq_k = slot_positions(&p->layout),
                              .heads = p->heads,
                              .kv_heads = p->kv_heads,
                              .dim = p->dim,
                              .dim_v = p->dim_v,
                              .dtype = p->dtype,
                              .scale = p->scale,
                              .causal = p->causal,
                              .reach_left = p->reach_left,
                              .reach_right = p->reach_right,
                              .softcap = p->softcap,
                              .slopes = p->slopes,
                              .slopes_batch_stride = p->slopes_batch_stride,
                              .sink = p->sink};
}

static inline int64_t turned_query_bytes(const tfan_kvcache_params *p) {
    return turned_queries(p) * p->dim * dtype_bytes(p->dtype);
}

/* gpu/launch.c. It has queries or new keys. */
tfan_status kvcache_attend_gpu(const tfan_kvcache_params *p, const tfan_device *device,
                               scratch memory);
