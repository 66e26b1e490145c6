/* Sorting routes and summing rows on the CPU. */
#include "permute.h"

#include "cpu/common/row_chunks.h"

void group_offsets_cpu(const tfan_group_offsets_params *p) {
    p->offsets[0] = 0;
    for (int group = 0; group < p->count; group++)
        p->offsets[group + 1] = p->offsets[group] + (int32_t)index_at(&p->sizes, group);
}

/* The offsets begin as the bins' ends. Routes are placed last first, which leaves their starts. */
void sort_routes_cpu(const tfan_sort_routes_params *p) {
    const int routes = (int)(p->tokens * p->top_k);
    memset(p->offsets, 0, (size_t)(p->expert_count + 1) * sizeof *p->offsets);
    for (int route = 0; route < routes; route++) p->offsets[bin_of_route(p, route)]++;
    for (int bin = 0; bin < p->expert_count; bin++) p->offsets[bin + 1] += p->offsets[bin];
    for (int route = routes - 1; route >= 0; route--) {
        const int bin = bin_of_route(p, route);
        place_route(p, route, bin, weight_of_route(p, route), --p->offsets[bin]);
    }
}

/* Summing each band apart keeps the error down. */
static void add_terms(float *restrict sums, const tfan_terms *terms, row_span span, chunk part) {
    const tfan_table *table = &terms->table;
    const int end = span.first + span.count;
    float buffer[CHUNK];
    for (int first = span.first; first < end; first += TFAN_BAND_ROWS) {
        float band[CHUNK] = {0};
        for (int term = first; term < min_i64(end, first + TFAN_BAND_ROWS); term++) {
            const int place = place_of_term(terms, term);
            if (!is_row(table, place)) continue;
            const float weight = weight_of_term(terms, term);
            const float *values = view_chunk(buffer, table_row(table, place), table->dtype, part);
            for (int i = 0; i < part.count; i++) band[i] += weight * values[i];
        }
        for (int i = 0; i < part.count; i++) sums[i] += band[i];
    }
}

/* Writes a chunk of the terms' sum to `row`. */
static void sum_terms(void *row, tfan_dtype dtype, const tfan_terms *terms, row_span span,
                      chunk part) {
    float sums[CHUNK] = {0};
    add_terms(sums, terms, span, part);
    narrow(element_at(row, dtype, part.first), dtype, sums, part.count);
}

static void combine_token(const void *job, int64_t token) {
    const tfan_combine_params *p = job;
    const tfan_dtype dtype = p->terms.table.dtype;
    const int64_t cols = p->terms.table.cols;
    const row_span routes = {(int)(token * p->top_k), (int)p->top_k};
    for (chunk part = first_chunk(cols); part.count; part = next_chunk(part, cols))
        sum_terms(element_at(p->y, dtype, token * cols), dtype, &p->terms, routes, part);
}

void combine_cpu(const tfan_combine_params *p, const tfan_device *device) {
    const tfan_row_shape shape = {.rows = p->tokens, .cols = p->terms.table.cols};
    run_rows(device, &shape, combine_token, p);
    if (!p->route_values) return;
    for (int route = 0; route < p->tokens * p->top_k; route++) write_route_value(p, route);
}

static void dot_route(const void *job, int64_t route) {
    const tfan_row_dots_params *p = job;
    const int64_t token = route / p->top_k, place = index_at(&p->places, (int)route);
    const int64_t cols = is_row(&p->table, place) ? p->x.cols : 0;
    float x[CHUNK], row[CHUNK];
    double sum = 0;
    for (chunk part = first_chunk(cols); part.count; part = next_chunk(part, cols))
        sum += dot(view_chunk(x, table_row(&p->x, token), p->x.dtype, part),
                   view_chunk(row, table_row(&p->table, place), p->x.dtype, part), part.count);
    p->dots[route] = (float)sum;
}

void row_dots_cpu(const tfan_row_dots_params *p, const tfan_device *device) {
    const tfan_row_shape shape = {.rows = p->x.rows * p->top_k, .cols = max_i64(p->x.cols, 1)};
    run_rows(device, &shape, dot_route, p);
}

static void sum_chunk_of_group(const void *job, int64_t task, int worker) {
    (void)worker;
    const tfan_group_sums_params *p = job;
    const int64_t cols = p->terms.table.cols, chunks = ceil_div(cols, CHUNK), group = task / chunks;
    sum_terms(element_at(p->sums, p->sums_dtype, group * cols), p->sums_dtype, &p->terms,
              rows_of_group(&p->groups, (int)p->rows, (int)group),
              next_chunk((chunk){task % chunks * CHUNK, 0}, cols));
}

void group_sums_cpu(const tfan_group_sums_params *p, const tfan_device *device) {
    const int64_t chunks = ceil_div(p->terms.table.cols, CHUNK);
    run_tasks(device, p->groups.count * chunks, sum_chunk_of_group, p);
}

static void add_chunk_of_rows(const void *job, int64_t task, int worker) {
    (void)worker;
    const tfan_add_rows_params *p = job;
    const tfan_terms terms = {.table = p->table, .places = p->places};
    const chunk part = next_chunk((chunk){task * CHUNK, 0}, p->table.cols);
    for (int first = 0, end = 1; first < p->count; first = end++) {
        const int target = target_of_term(p, first);
        if (target < 0) continue;
        while (target_of_term(p, end) == target) end++;
        float sums[CHUNK] = {0};
        void *total = total_at(p, target, part.first);
        widen(sums, total, p->total_dtype, part.count);
        add_terms(sums, &terms, (row_span){first, end - first}, part);
        narrow(total, p->total_dtype, sums, part.count);
    }
}

void add_rows_cpu(const tfan_add_rows_params *p, const tfan_device *device) {
    run_tasks(device, ceil_div(p->table.cols, CHUNK), add_chunk_of_rows, p);
}
