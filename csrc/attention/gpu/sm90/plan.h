/* The schedules, tensor maps and FP8 tiles of attention's forward and backward on sm_90. */
#pragma once

#include "attention/gpu/plan.h"
#include "gpu/attention/sm90/kernels.h"

/* A schedule's `abreast`, if it has `batch` sequences. */
int sequences_abreast(const tfan_attn_params *p, int batch);

/* Gives the schedule its counter and slots. */
void take_schedule_scratch(tile_schedule *schedule, scratch_divider *divider);

tfan_status encode_queries(tensor_map *map, const tfan_attn_params *p, const tfan_attn_tensor *t,
                           int64_t dim, int box_rows, int box_heads);
tfan_status encode_keys(tensor_map *k, tensor_map *v, const tfan_attn_params *p, int box_rows);

tfan_status run_listing(const attn_list_args *args, const tfan_device *device);

/* How many blocks of one cluster work on each of the schedule's units. */
int blocks_for_a_unit(const attn_variant *variant);

tfan_status run_persistent(const attn_variant *variant, const void *args,
                           const tile_schedule *schedule, const tfan_device *device);

/* ---- fp8.c: the pass that turns the operands into the tiles of an FP8 variant ---- */

/* Fills in `tiles` too. The backward passes `bwd`, and gets rounded copies as well. */
attn_fp8_args plan_fp8_tiles(const tfan_attn_params *p, const tfan_attn_bwd_params *bwd, int dim,
                             fp8_tiles tiles[OPERANDS], scratch_divider *divider);

/* The gate of the FP8 kernels. */
fp8_gate take_fp8_gate(const tfan_attn_params *p, scratch_divider *divider);

tfan_status run_fp8_quantizer(attn_fp8_args args, fp8_gate gate, const attn_variant *variant,
                              const tfan_device *device);
