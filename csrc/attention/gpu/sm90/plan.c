#include "plan.h"

/* With more than eight, the blocks that run together would share their other operands too little.
 */
int sequences_abreast(const tfan_attn_params *p, int batch) {
    const bool share_bias =
        p->bias.data && !p->bias.batch_stride && p->bias.query_stride && p->bias.key_stride;
    int abreast = share_bias && batch > 0 ? 8 : 1;
    while (batch % abreast != 0) abreast--;
    return abreast;
}

void take_schedule_scratch(tile_schedule *schedule, scratch_divider *divider) {
    if (schedule_needs_counter(schedule))
        schedule->units_taken = take_scratch(divider, sizeof(int));
    if (schedule->order == ORDER_PACKED)
        schedule->slots = take_scratch(divider, (int64_t)sizeof(packed_slot) * schedule->tiles);
}

static tfan_status encode(tensor_map *map, const tfan_attn_tensor *t, const int64_t sizes[4],
                          int box_rows, int box_heads) {
    const tensor_map_spec spec = {
        .data = t->data,
        .element_bytes = 2,
        .rank = 4,
        .sizes = {sizes[0], sizes[1], sizes[2], sizes[3]},
        /* A packed tensor's batch stride means nothing, but has to be a valid one. */
        .strides = {t->seq_stride, t->head_stride, sizes[3] > 1 ? t->batch_stride : 8},
        .box = {PANEL, box_rows, box_heads, 1},
        .swizzle_bytes = PANEL_ROW_BYTES};
    return gpu_encode_tensor_map(map, &spec);
}

tfan_status encode_queries(tensor_map *map, const tfan_attn_params *p, const tfan_attn_tensor *t,
                           int64_t dim, int box_rows, int box_heads) {
    const int64_t sizes[] = {dim, p->seq_q, p->heads, attn_tensor_batch(p)};
    return encode(map, t, sizes, box_rows, box_heads);
}

tfan_status encode_keys(tensor_map *k, tensor_map *v, const tfan_attn_params *p, int box_rows) {
    if (p->seq_k == 0) {
        /* A map cannot be empty. This one is only read past its end, which gives zeros. */
        TRY(encode(k, &p->q, (int64_t[]){p->dim, 1, 1, 1}, box_rows, 1));
        *v = *k;
        return success();
    }
    int64_t sizes[] = {p->dim, p->seq_k, p->kv_heads, attn_tensor_batch(p)};
    TRY(encode(k, &p->k, sizes, box_rows, 1));
    sizes[0] = p->dim_v;
    return encode(v, &p->v, sizes, box_rows, 1);
}

tfan_status run_listing(const attn_list_args *args, const tfan_device *device) {
    return run_pass(attn_list_kernel, args, 1, device);
}

int blocks_for_a_unit(const attn_variant *variant) { return variant->kind == KIND_CLUSTER ? 2 : 1; }

tfan_status run_persistent(const attn_variant *variant, const void *args,
                           const tile_schedule *schedule, const tfan_device *device) {
    const gpu_launch launch = {.kernel = variant->kernel,
                               .args = args,
                               .blocks = min_i64(schedule->units, schedule->blocks) *
                                         blocks_for_a_unit(variant),
                               .cluster = blocks_for_a_unit(variant),
                               .threads = variant->threads,
                               .shared_bytes = variant->shared_bytes,
                               .pdl = true};
    return gpu_run(&launch, device);
}
