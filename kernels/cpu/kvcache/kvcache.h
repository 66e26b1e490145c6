/* A cache's rows on the CPU. The params have been checked, and the layout's values too. */
#pragma once

#include "shared/kvcache.h"

void kvcache_append_cpu(const tfan_kvcache_params *p, const tfan_device *device);
void kvcache_turn_queries_cpu(const tfan_kvcache_params *p, void *copies,
                              const tfan_device *device);

/* Sets k and v to a batch of 1 with the sequence's band, which has keys. Only a paged cache's are
 * copied to `memory`. */
int64_t kvcache_gather_cpu_bytes(const tfan_kvcache_params *p);
void kvcache_gather_cpu(const tfan_kvcache_params *p, const cached_sequence *s, void *memory,
                        tfan_attn_tensor *k, tfan_attn_tensor *v, const tfan_device *device);
