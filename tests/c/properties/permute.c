/* Sorting routes, and sums of rows. */
#include "harness.h"

static tfan_status offsets(const void *p, const tfan_device *device, tfan_workspace workspace) {
    (void)workspace;
    return tfan_group_offsets(p, device);
}

static tfan_status sort(const void *p, const tfan_device *device, tfan_workspace workspace) {
    return tfan_sort_routes(p, device, workspace);
}

static tfan_status sort_query(const void *p, const tfan_device *device, size_t *bytes) {
    return tfan_sort_routes_workspace(p, device, bytes);
}

static tfan_status combine(const void *p, const tfan_device *device, tfan_workspace workspace) {
    (void)workspace;
    return tfan_combine(p, device);
}

static tfan_status dots(const void *p, const tfan_device *device, tfan_workspace workspace) {
    (void)workspace;
    return tfan_row_dots(p, device);
}

static tfan_status sums(const void *p, const tfan_device *device, tfan_workspace workspace) {
    return tfan_group_sums(p, device, workspace);
}

static tfan_status sums_query(const void *p, const tfan_device *device, size_t *bytes) {
    return tfan_group_sums_workspace(p, device, bytes);
}

static tfan_status add(const void *p, const tfan_device *device, tfan_workspace workspace) {
    return tfan_add_rows(p, device, workspace);
}

static tfan_status add_query(const void *p, const tfan_device *device, size_t *bytes) {
    return tfan_add_rows_workspace(p, device, bytes);
}

/* Mostly below `limit`. */
static int64_t draw_index(int64_t limit) { return one_in(8) ? wild() : between(-1, limit); }

static void set_index(const tfan_indices *indices, int64_t number, int64_t value) {
    if (indices->is_int64)
        ((int64_t *)indices->data)[number * indices->stride] = value;
    else
        ((int32_t *)indices->data)[number * indices->stride] = (int32_t)value;
}

static tfan_indices draw_indices(int64_t count, int64_t limit) {
    tfan_indices indices = {.is_int64 = one_in(2)};
    indices.data = strided(INPUT, indices.is_int64 ? LONGS : INTS, (extents){1, {count}, 1, false},
                           &indices.stride);
    for (int64_t i = 0; i < count; i++) set_index(&indices, i, draw_index(limit));
    return indices;
}

static int32_t *draw_places(int64_t count, int64_t limit) {
    int32_t *places = dense(INPUT, INTS, count);
    for (int64_t i = 0; i < count; i++) places[i] = (int32_t)draw_index(limit);
    return places;
}

static int64_t draw_width(void) { return round_up(draw_size(70), ONE_OF(int, 1, 8)); }

static tfan_table draw_table(tfan_dtype dtype, int64_t rows, int64_t cols) {
    tfan_table table = {.dtype = dtype, .rows = rows, .cols = cols};
    table.data = strided(INPUT, dtype, (extents){1, {rows}, cols, !one_in(3)}, &table.stride);
    return table;
}

static tfan_terms draw_terms(int64_t count) {
    tfan_terms terms = {.table = draw_table(draw_dtype(), draw_size(40), draw_width())};
    if (!one_in(3)) terms.places = draw_places(count, terms.table.rows);
    if (one_in(2)) terms.weights = dense(INPUT, FLOATS, count);
    return terms;
}

static void refuse_table(api_call call, tfan_table *table) {
    REFUSES(call, table->dtype, NOT_AN_ENUM);
    REFUSES(call, table->rows, OUTSIDE(0, 1 << 30));
    REFUSES(call, table->cols, OUTSIDE(0, 1 << 30));
    if (table->rows * table->cols > 0) REFUSES(call, table->data, NULL);
}

TRIAL(group_offsets) {
    tfan_group_offsets_params p = {.count = 1 + draw_size(1100)};
    const api_call call = {&p, offsets, NULL};
    p.sizes = draw_indices(p.count, 9);
    p.offsets = dense(OUTPUT, INTS, p.count + 1);
    p.rows = 9 * p.count;
    set_index(&p.sizes, between(0, p.count - 1), one_in(2) ? -1 : p.rows + 1);
    if (on_gpu) {
        expect_success(call);
        for (int64_t i = 0; i < p.count; i++) EXPECT(p.offsets[i] <= p.offsets[i + 1]);
        EXPECT(p.offsets[0] == 0 && p.offsets[p.count] <= p.rows);
    } else {
        prepare_buffers(0);
        expect_refusal(call, "a bad size");
    }
    for (int64_t i = 0; i < p.count; i++) set_index(&p.sizes, i, between(0, 9));
    expect_results(call);
    REFUSES(call, p.count, OUTSIDE(1, TFAN_MAX_GROUPS));
    REFUSES(call, p.rows, OUTSIDE(0, 1 << 30));
    REFUSES(call, p.sizes.data, NULL);
    REFUSES(call, p.offsets, NULL);
}

TRIAL(sort_routes) {
    tfan_sort_routes_params p = {.tokens = draw_size(200), .top_k = draw_size(6)};
    p.expert_count = 1 + draw_size(one_in(30) ? 300 : 9);
    const api_call call = {&p, sort, sort_query};
    const int64_t routes = p.tokens * p.top_k;
    p.experts = draw_indices(routes, p.expert_count);
    p.weights = dense(INPUT, FLOATS, routes);
    p.offsets = dense(OUTPUT, INTS, p.expert_count + 1);
    p.places = dense(OUTPUT, INTS, routes);
    p.row_tokens = dense(OUTPUT, INTS, routes);
    if (one_in(2)) p.row_weights = dense(OUTPUT, FLOATS, routes);
    expect_results(call);
    REFUSES(call, p.tokens, OUTSIDE(0, 1 << 30));
    REFUSES(call, p.top_k, OUTSIDE(0, 1 << 30));
    REFUSES(call, p.expert_count, OUTSIDE(1, TFAN_MAX_EXPERTS));
    REFUSES(call, p.offsets, NULL);
    if (routes == 0) return;
    REFUSES(call, p.experts.data, NULL);
    REFUSES(call, p.places, NULL);
    REFUSES(call, p.row_tokens, NULL);
    if (p.row_weights) REFUSES(call, p.weights, NULL);
    for (int round = 0; round < 20; round++) {
        SCRAMBLE(&p.tokens, &p.top_k, &p.expert_count);
        expect_an_answer(call, false);
    }
}

TRIAL(combine) {
    tfan_combine_params p = {.tokens = draw_size(20), .top_k = draw_size(10)};
    const api_call call = {&p, combine, NULL};
    tfan_table *table = &p.terms.table;
    p.terms = draw_terms(p.tokens * p.top_k);
    p.y = (one_in(3) ? dense : aligned)(OUTPUT, table->dtype, p.tokens * table->cols);
    p.row_values = dense(INPUT, FLOATS, table->rows);
    if (one_in(2)) p.route_values = dense(OUTPUT, FLOATS, p.tokens * p.top_k);
    expect_results(call);
    REFUSES(call, p.tokens, OUTSIDE(0, 1 << 30));
    REFUSES(call, p.top_k, OUTSIDE(0, 1 << 30));
    if (p.tokens * table->cols > 0) REFUSES(call, p.y, NULL);
    if (p.route_values && table->rows > 0) REFUSES(call, p.row_values, NULL);
    refuse_table(call, table);
}

TRIAL(row_dots) {
    tfan_row_dots_params p = {.x = draw_table(draw_dtype(), draw_size(9), draw_width())};
    const api_call call = {&p, dots, NULL};
    p.table = draw_table(p.x.dtype, draw_size(9), p.x.cols);
    p.top_k = draw_size(4);
    p.places = draw_indices(p.x.rows * p.top_k, p.table.rows);
    p.dots = dense(OUTPUT, FLOATS, p.x.rows * p.top_k);
    expect_results(call);
    REFUSES(call, p.table.dtype, (p.x.dtype + 1) % 3);
    REFUSES(call, p.table.cols, p.x.cols + 1);
    if (p.x.rows * p.top_k > 0) REFUSES(call, p.dots, NULL);
    refuse_table(call, &p.x);
    refuse_table(call, &p.table);
}

TRIAL(group_sums) {
    tfan_group_sums_params p = {.groups.count = between(1, 5), .rows = draw_size(400)};
    const api_call call = {&p, sums, sums_query};
    int32_t *ends = draw_places(p.groups.count + 1, p.rows);
    p.groups.offsets = ends;
    p.terms = draw_terms(p.rows);
    p.sums_dtype = draw_dtype();
    p.sums = dense(OUTPUT, p.sums_dtype, p.groups.count * p.terms.table.cols);
    expect_success(call); /* with offsets in no order */
    for (int i = 0; i <= p.groups.count; i++) ends[i] = i ? (int)between(ends[i - 1], p.rows) : 0;
    if (p.groups.count == 1 && one_in(2)) p.groups.offsets = NULL;
    expect_results(call);
    REFUSES(call, p.groups.count, OUTSIDE(1, TFAN_MAX_GROUPS));
    REFUSES(call, p.rows, OUTSIDE(0, 1 << 30));
    REFUSES(call, p.sums_dtype, NOT_AN_ENUM);
    if (p.terms.table.cols > 0) REFUSES(call, p.sums, NULL);
    refuse_table(call, &p.terms.table);
}

TRIAL(add_rows) {
    tfan_add_rows_params p = {.count = draw_size(400), .total_rows = draw_size(40)};
    const api_call call = {&p, add, add_query};
    int32_t *targets = draw_places(p.count, p.total_rows);
    p.targets = targets;
    p.table = draw_table(draw_dtype(), draw_size(40), draw_width());
    p.places = draw_places(p.count, p.table.rows);
    p.total_dtype = draw_dtype();
    p.total = dense(OUTPUT, p.total_dtype, p.total_rows * p.table.cols);
    expect_success(call); /* with targets in no order */
    const int run = ONE_OF(int, 2, 20, 400);
    for (int i = 0; i < p.count; i++) targets[i] = (i ? targets[i - 1] : -1) + one_in(run);
    expect_success(call);
    prepare_buffers(0);
    REFUSES(call, p.count, OUTSIDE(0, 1 << 30));
    REFUSES(call, p.total_rows, OUTSIDE(0, 1 << 30));
    REFUSES(call, p.total_dtype, NOT_AN_ENUM);
    if (p.count > 0) REFUSES(call, p.targets, NULL);
    if (p.count > 0) REFUSES(call, p.places, NULL);
    if (p.total_rows * p.table.cols > 0) REFUSES(call, p.total, NULL);
    refuse_table(call, &p.table);
}
