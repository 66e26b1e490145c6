#include "launch.h"

#include "core/gpu/runtime.h"
#include "gpu/permute/kernels.h"
#include "gpu/rows/kernels.h"

static tfan_status run_threads(const void *kernel, const void *args, int64_t threads,
                               const tfan_device *device) {
    const gpu_launch launch = {.kernel = kernel,
                               .args = args,
                               .blocks = ceil_div(threads, PERMUTE_THREADS),
                               .threads = PERMUTE_THREADS,
                               .pdl = true};
    return gpu_run(&launch, device);
}

/* ---- Sorting ---- */

tfan_status group_offsets_gpu(const tfan_group_offsets_params *p, const tfan_device *device) {
    gpu_facts facts = {0};
    TRY(gpu_select(device, &facts));
    const prefix_sum_args args = {p->sizes, p->offsets, (int)p->count, (int)p->rows};
    return run_threads(prefix_sum_kernel, &args, PERMUTE_THREADS, device);
}

tfan_status sort_routes_gpu(const tfan_sort_routes_params *p, const tfan_device *device,
                            scratch memory) {
    enum { MAX_SEGMENTS = 4096 }; /* about as many as a GPU runs at once */
    gpu_facts facts = {0};
    TRY(gpu_select(device, &facts));
    /* With a route for each expert in a segment, the counts grow no faster than the routes. */
    const int64_t routes = p->tokens * p->top_k, bins = p->expert_count + 1;
    const int64_t segment = round_up(max_i64(p->expert_count, ceil_div(routes, MAX_SEGMENTS)),
                                     SORT_ITEMS * facts.lanes);
    const int64_t segments = ceil_div(routes, segment);
    CLAIM_SCRATCH(memory, sizeof(int32_t) * (segments + 1) * bins);
    if (routes == 0) return gpu_zero(p->offsets, sizeof(int32_t) * bins, device);

    const sort_args args = {*p, memory.given.data, (int)segment};
    const prefix_sum_args sums = {
        {.data = args.counts, .stride = bins}, args.counts, (int)segments, (int)routes};
    gpu_launch launch = {.kernel = count_routes_kernel,
                         .args = &args,
                         .blocks = segments,
                         .threads = facts.lanes,
                         .shared_bytes = (int)(sizeof(int) * bins),
                         .pdl = true};
    TRY(gpu_run(&launch, device));
    TRY(run_threads(prefix_sum_kernel, &sums, bins * PERMUTE_THREADS, device));
    launch.kernel = place_routes_kernel;
    return gpu_run(&launch, device);
}

/* ---- Sums ---- */

static bool is_in_packets(const tfan_table *table) {
    return aligned_16(table->data) &&
           (table->cols | table->stride) % packet_elements(table->dtype) == 0;
}

/* The first that loads all `terms` at once, or else the last. Every dtype has both forms. */
static const permute_variant *choose_variant(const permute_variant *variant, tfan_dtype dtype,
                                             bool in_packets, int64_t terms) {
    while (variant->dtype != dtype || (variant->elements > 1) != in_packets) variant++;
    while (variant->terms < terms && variant[1].dtype == dtype &&
           variant[1].elements == variant->elements)
        variant++;
    return variant;
}

static tfan_status sum_terms(sum_terms_args args, const tfan_device *device) {
    const tfan_combine_params *p = &args.p;
    const tfan_table *table = &p->terms.table;
    const permute_variant *variant = choose_variant(
        sum_terms_variants, table->dtype, is_in_packets(table) && aligned_16(p->y), p->top_k);
    args.row_threads = (int)max_i64(ceil_div(table->cols, variant->elements * variant->items), 1);
    const int64_t token_threads = max_i64(args.row_threads, p->route_values ? p->top_k : 0);
    return run_threads(variant->kernel, &args, p->tokens * token_threads, device);
}

tfan_status combine_gpu(const tfan_combine_params *p, const tfan_device *device) {
    gpu_facts facts = {0};
    TRY(gpu_select(device, &facts));
    return sum_terms((sum_terms_args){.p = *p, .y_dtype = p->terms.table.dtype}, device);
}

tfan_status row_dots_gpu(const tfan_row_dots_params *p, const tfan_device *device) {
    gpu_facts facts = {0};
    TRY(gpu_select(device, &facts));
    const permute_variant *variant = choose_variant(
        row_dots_variants, p->x.dtype, is_in_packets(&p->x) && is_in_packets(&p->table), 1);
    return run_threads(variant->kernel, p, p->x.rows * p->top_k * facts.lanes, device);
}

/* Bands first, which spreads the work evenly whatever the groups' sizes. */
tfan_status group_sums_gpu(const tfan_group_sums_params *p, const tfan_device *device,
                           scratch memory) {
    gpu_facts facts = {0};
    TRY(gpu_select(device, &facts));
    const int64_t bands = band_count(p->rows, p->groups.count), cols = p->terms.table.cols;
    CLAIM_SCRATCH(memory, sizeof(float) * bands * cols);
    const sum_terms_args of_bands = {
        .p = {.tokens = bands, .top_k = TFAN_BAND_ROWS, .terms = p->terms, .y = memory.given.data},
        .y_dtype = TFAN_F32,
        .groups = p->groups,
        .group_rows = (int)p->rows};
    TRY(sum_terms(of_bands, device));
    const sum_bands_args of_groups = {*p, memory.given.data};
    return run_threads(sum_bands_kernel, &of_groups, p->groups.count * cols, device);
}

tfan_status add_rows_gpu(const tfan_add_rows_params *p, const tfan_device *device, scratch memory) {
    gpu_facts facts = {0};
    TRY(gpu_select(device, &facts));
    const int64_t slices = ceil_div(p->count, SLICE_TERMS), cols = p->table.cols;
    CLAIM_SCRATCH(memory, sizeof(float) * slices * cols);
    const add_rows_args args = {*p, memory.given.data};
    const add_rows_variant *variant = add_slices_variants;
    while (variant->dtype != p->table.dtype || variant->total_dtype != p->total_dtype) variant++;
    TRY(run_threads(variant->kernel, &args, slices * cols, device));
    return run_threads(add_remainders_kernel, &args, slices * cols, device);
}
