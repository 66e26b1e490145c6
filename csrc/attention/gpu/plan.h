/* What the launchers of attention's forward and backward have in common. */
#pragma once

#include "core/gpu/runtime.h"
#include "core/scratch.h"
#include "gpu/attention/passes.h"

/* Whether the call needs a general variant. */
bool has_options(const tfan_attn_params *p);
variant_kind kind_of(const tfan_attn_params *p);

/* Whether `variant` is of this kind and takes the call. Tables list narrow variants first. */
bool variant_suits(const attn_variant *variant, variant_kind kind, const tfan_attn_params *p);

tfan_status check_tile_count(int64_t tiles);

attn_batch batch_of(const tfan_attn_params *p);
attn_options options_of(const tfan_attn_params *p);
float scale_in_base_2(const tfan_attn_params *p);

/* Whether some tiles cost much less than others, if a head has this many. */
bool tiles_are_uneven(const tfan_attn_params *p, int64_t tiles);

/* For estimates: the rows of the sequences that most of the work is in, and how many of those a
 * tile on the other side sees at most. */
int64_t typical_rows(const tfan_attn_params *p, int64_t rows);
int64_t rows_in_reach(const tfan_attn_params *p, int64_t rows, int64_t tile_rows);

/* Plans the marks of p->mask along the key tiles of each query tile, the other way round, or both.
 * A tile covers `tile_heads` heads. */
attn_mark_args plan_marks(const tfan_attn_params *p, const attn_variant *variant, int tile_heads,
                          bool by_query, bool by_key, scratch_divider *divider);

tfan_status run_pass(const void *kernel, const void *args, int64_t blocks,
                     const tfan_device *device);

/* Does nothing where the call has no mask. */
tfan_status run_marking(const attn_mark_args *args, const gpu_facts *facts,
                        const tfan_device *device);
