/* Permutations: checks a call and hands it to the device's kernels. */
#include "cpu/permute/permute.h"

#include "core/groups.h"
#include "permute/gpu/launch.h"

enum { MAX_SIZE = 1 << 30 };

static tfan_status check_range(const char *name, int64_t value, int least, int most) {
    REQUIRE(value >= least && value <= most, TFAN_INVALID,
            "the number of %s is %lld; it must be from %d to %d", name, (long long)value, least,
            most);
    return success();
}

static tfan_status check_data(const char *name, const void *data, int64_t elements) {
    REQUIRE(data || elements == 0, TFAN_INVALID, "%s must not be NULL", name);
    return success();
}

tfan_status tfan_check_routes(int64_t tokens, int64_t top_k) {
    TRY(check_range("tokens", tokens, 0, MAX_SIZE));
    TRY(check_range("routes for each token", top_k, 0, MAX_SIZE));
    return check_range("routes", tokens * top_k, 0, MAX_SIZE);
}

tfan_status tfan_check_expert_count(int64_t expert_count) {
    return check_range("experts", expert_count, 1, TFAN_MAX_EXPERTS);
}

static tfan_status check_table(const char *name, const tfan_table *table) {
    TRY(check_dtype(name, table->dtype));
    TRY(check_range("rows", table->rows, 0, MAX_SIZE));
    TRY(check_range("columns", table->cols, 0, MAX_SIZE));
    return check_data(name, table->data, table->rows * table->cols);
}

static tfan_status check_sizes(const tfan_group_offsets_params *p) {
    long long left = p->rows;
    for (int group = 0; group < p->count; group++) {
        const long long size = index_at(&p->sizes, group);
        REQUIRE(size >= 0, TFAN_INVALID, "group_sizes[%d] is %lld; it must not be negative", group,
                size);
        REQUIRE(size <= left, TFAN_INVALID,
                "group_sizes[%d] is %lld; it must be at most %lld, since earlier groups leave "
                "that many of the %lld rows",
                group, size, left, (long long)p->rows);
        left -= size;
    }
    return success();
}

tfan_status tfan_group_offsets(const tfan_group_offsets_params *p, const tfan_device *device) {
    TRY(check_call(p, device));
    TRY(check_groups(&(tfan_groups){p->offsets, p->count}));
    TRY(check_range("rows", p->rows, 0, MAX_SIZE));
    TRY(check_data("sizes", p->sizes.data, p->count));
    TRY(check_data("offsets", p->offsets, p->count));
    if (runs_on_gpu(device)) return group_offsets_gpu(p, device);
    TRY(check_sizes(p));
    group_offsets_cpu(p);
    return success();
}

static tfan_status sort_routes(const tfan_sort_routes_params *p, const tfan_device *device,
                               scratch memory) {
    TRY(check_call(p, device));
    TRY(tfan_check_routes(p->tokens, p->top_k));
    TRY(tfan_check_expert_count(p->expert_count));
    const int64_t routes = p->tokens * p->top_k;
    TRY(check_data("experts", p->experts.data, routes));
    if (p->row_weights) TRY(check_data("weights", p->weights, routes));
    TRY(check_data("offsets", p->offsets, p->expert_count));
    TRY(check_data("places", p->places, routes));
    TRY(check_data("row_tokens", p->row_tokens, routes));
    if (runs_on_gpu(device)) return sort_routes_gpu(p, device, memory);
    CLAIM_SCRATCH(memory, 0);
    sort_routes_cpu(p);
    return success();
}

tfan_status tfan_sort_routes_workspace(const tfan_sort_routes_params *p, const tfan_device *device,
                                       size_t *bytes) {
    TRY(check_data("bytes", bytes, 1));
    return sort_routes(p, device, (scratch){.size_query = bytes});
}

tfan_status tfan_sort_routes(const tfan_sort_routes_params *p, const tfan_device *device,
                             tfan_workspace workspace) {
    return sort_routes(p, device, (scratch){.given = workspace});
}

tfan_status tfan_combine(const tfan_combine_params *p, const tfan_device *device) {
    TRY(check_call(p, device));
    TRY(tfan_check_routes(p->tokens, p->top_k));
    TRY(check_table("table", &p->terms.table));
    TRY(check_data("y", p->y, p->tokens * p->terms.table.cols));
    if (p->route_values) TRY(check_data("row_values", p->row_values, p->terms.table.rows));
    if (runs_on_gpu(device)) return combine_gpu(p, device);
    combine_cpu(p, device);
    return success();
}

tfan_status tfan_row_dots(const tfan_row_dots_params *p, const tfan_device *device) {
    TRY(check_call(p, device));
    TRY(tfan_check_routes(p->x.rows, p->top_k));
    TRY(check_table("x", &p->x));
    TRY(check_table("table", &p->table));
    REQUIRE(p->table.dtype == p->x.dtype, TFAN_INVALID_DTYPE, "table is %s; it must be %s, like x",
            dtype_name(p->table.dtype), dtype_name(p->x.dtype));
    REQUIRE(p->table.cols == p->x.cols, TFAN_INVALID,
            "table has %lld columns; it must have %lld, like x", (long long)p->table.cols,
            (long long)p->x.cols);
    TRY(check_data("places", p->places.data, p->x.rows * p->top_k));
    TRY(check_data("dots", p->dots, p->x.rows * p->top_k));
    if (runs_on_gpu(device)) return row_dots_gpu(p, device);
    row_dots_cpu(p, device);
    return success();
}

static tfan_status group_sums(const tfan_group_sums_params *p, const tfan_device *device,
                              scratch memory) {
    TRY(check_call(p, device));
    TRY(check_groups(&p->groups));
    TRY(check_range("terms", p->rows, 0, MAX_SIZE));
    TRY(check_table("table", &p->terms.table));
    TRY(check_dtype("sums", p->sums_dtype));
    TRY(check_data("sums", p->sums, p->terms.table.cols));
    if (runs_on_gpu(device)) return group_sums_gpu(p, device, memory);
    CLAIM_SCRATCH(memory, 0);
    group_sums_cpu(p, device);
    return success();
}

tfan_status tfan_group_sums_workspace(const tfan_group_sums_params *p, const tfan_device *device,
                                      size_t *bytes) {
    TRY(check_data("bytes", bytes, 1));
    return group_sums(p, device, (scratch){.size_query = bytes});
}

tfan_status tfan_group_sums(const tfan_group_sums_params *p, const tfan_device *device,
                            tfan_workspace workspace) {
    return group_sums(p, device, (scratch){.given = workspace});
}

static tfan_status add_rows(const tfan_add_rows_params *p, const tfan_device *device,
                            scratch memory) {
    TRY(check_call(p, device));
    TRY(check_range("terms", p->count, 0, MAX_SIZE));
    TRY(check_data("targets", p->targets, p->count));
    TRY(check_data("places", p->places, p->count));
    TRY(check_table("table", &p->table));
    TRY(check_table("total", &(tfan_table){.data = p->total,
                                           .dtype = p->total_dtype,
                                           .rows = p->total_rows,
                                           .cols = p->table.cols}));
    if (runs_on_gpu(device)) return add_rows_gpu(p, device, memory);
    CLAIM_SCRATCH(memory, 0);
    add_rows_cpu(p, device);
    return success();
}

tfan_status tfan_add_rows_workspace(const tfan_add_rows_params *p, const tfan_device *device,
                                    size_t *bytes) {
    TRY(check_data("bytes", bytes, 1));
    return add_rows(p, device, (scratch){.size_query = bytes});
}

tfan_status tfan_add_rows(const tfan_add_rows_params *p, const tfan_device *device,
                          tfan_workspace workspace) {
    return add_rows(p, device, (scratch){.given = workspace});
}
