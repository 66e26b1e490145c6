/* A pack of mostly short sequences, whose cost must follow its rows and not their number.
 *
 * The ordinary kernels get a pack of the long sequences alone, in which the short ones are padding.
 * The short variants then write their results over that padding's zeros. */
#include "launch.h"
#include "plan.h"

/* From a mean length of 96 on, whole tiles of 64 rows make dq's scratch at most 5/3 of its size.
 * A few more tiles than that cost less than this file's launches. */
bool attn_is_short_pack(const tfan_attn_params *p) {
    const int64_t least_mean = 96, spare_sequences = 16;
    return attn_is_packed(p) && p->heads > 0 &&
           p->batch > spare_sequences + (p->seq_q + p->seq_k) / (2 * least_mean);
}

static attn_long_args plan_list(const tfan_attn_params *p, scratch_divider *divider) {
    const int64_t count = (p->seq_q + p->seq_k) / (SHORT_ROWS + 1);
    attn_long_args list = {.batch = batch_of(p),
                           .all_seeds = p->seeds,
                           .all_slopes = p->slopes,
                           .slopes_batch_stride = p->slopes_batch_stride,
                           .heads = (int)p->heads,
                           .count = (int)count};
    int32_t **arrays[] = {&list.origins,     &list.query_offsets, &list.query_lengths,
                          &list.key_offsets, &list.key_lengths,   &list.shifts};
    for (size_t i = 0; i < sizeof arrays / sizeof *arrays; i++)
        *arrays[i] = take_scratch(divider, 4 * (count + 1));
    if (p->dropout > 0) list.seeds = take_scratch(divider, 8 * count * p->heads);
    if (p->slopes) list.slopes = take_scratch(divider, 4 * count * p->heads);
    return list;
}

static void use_list(tfan_attn_params *p, const attn_long_args *list) {
    p->queries = (tfan_attn_sequences){list->query_offsets, list->query_lengths};
    p->keys = (tfan_attn_sequences){list->key_offsets, list->key_lengths};
    if (p->shifts) p->shifts = list->shifts;
    if (list->seeds) p->seeds = list->seeds;
    if (list->slopes) p->slopes = list->slopes, p->slopes_batch_stride = p->heads;
}

static tfan_status run_short(const tfan_attn_params *fwd, const tfan_attn_bwd_params *bwd,
                             const tfan_device *device, scratch memory) {
    gpu_facts facts = {0};
    TRY(gpu_select(device, &facts));
    return bwd ? attn_bwd_portable(bwd, KIND_SHORT, device, &facts, memory)
               : attn_fwd_portable(fwd, KIND_SHORT, device, &facts, memory);
}

/* The two parts take turns in the start of the workspace, and the list follows. */
tfan_status attn_short_pack_gpu(const tfan_attn_params *fwd, const tfan_attn_bwd_params *bwd,
                                const tfan_device *device, scratch memory) {
    scratch_divider divider = {NULL, 0};
    tfan_attn_bwd_params longer = bwd ? *bwd : (tfan_attn_bwd_params){.fwd = *fwd};
    const tfan_attn_bwd_params *longer_bwd = bwd ? &longer : NULL;
    longer.fwd.batch = plan_list(fwd, &divider).count;
    longer.dsink = NULL; /* the short part sums it over all sequences */
    size_t for_long = 0, for_short = 0;
    TRY(attn_gpu(&longer.fwd, longer_bwd, device, (scratch){.size_query = &for_long}));
    TRY(run_short(fwd, bwd, device, (scratch){.size_query = &for_short}));
    const size_t for_parts = for_long > for_short ? for_long : for_short;
    CLAIM_SCRATCH(memory, for_parts + divider.used);

    divider = (scratch_divider){memory.given.data, for_parts};
    const attn_long_args list = plan_list(fwd, &divider);
    use_list(&longer.fwd, &list);
    const scratch start = {.given = {for_parts ? memory.given.data : NULL, for_parts}};
    TRY(run_pass(attn_list_long_kernel, &list, 1, device));
    TRY(attn_gpu(&longer.fwd, longer_bwd, device, start));
    return run_short(fwd, bwd, device, start);
}
