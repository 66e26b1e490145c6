/* Which indices name something, and what a sorted route writes. */
#pragma once

#include "groups.h"
#include "turbofan/permute.h"

/* Reads either width in little-endian halves. Without a branch, a thread's loads overlap. */
SHARED_FN int64_t index_at(const tfan_indices *indices, int number) {
    const int wide = indices->is_int64;
    const int32_t *halves =
        (const int32_t *)indices->data + number * (indices->stride * (1 + wide));
    const int32_t low = halves[0], last = halves[wide];
    return (int64_t)(wide ? last : -(low < 0)) * 0x100000000 + (uint32_t)low;
}

SHARED_FN bool is_row(const tfan_table *table, int64_t place) {
    return (uint64_t)place < (uint32_t)table->rows;
}

SHARED_FN const void *table_row(const tfan_table *table, int64_t place) {
    return element_at(table->data, table->dtype, place * table->stride);
}

SHARED_FN int place_of_term(const tfan_terms *terms, int term) {
    return terms->places ? terms->places[term] : term;
}

SHARED_FN float weight_of_term(const tfan_terms *terms, int term) {
    return terms->weights ? terms->weights[term] : 1;
}

SHARED_FN void write_route_value(const tfan_combine_params *p, int route) {
    const int place = place_of_term(&p->terms, route);
    p->route_values[route] = is_row(&p->terms.table, place) ? p->row_values[place] : 0;
}

/* -1 if there is no such term, or if it names no row. */
SHARED_FN int target_of_term(const tfan_add_rows_params *p, int term) {
    const int target = (uint32_t)term < (uint32_t)p->count ? p->targets[term] : -1;
    return (uint32_t)target < (uint32_t)p->total_rows ? target : -1;
}

SHARED_FN void *total_at(const tfan_add_rows_params *p, int target, int64_t column) {
    return element_at(p->total, p->total_dtype, target * p->table.cols + column);
}

/* ---- Sorting. A route's bin is its expert, or expert_count for no route. ---- */

SHARED_FN int token_of_route(int route, int64_t top_k) {
    return (int)((uint32_t)route / (uint32_t)top_k);
}

SHARED_FN int bin_of_route(const tfan_sort_routes_params *p, int route) {
    const int64_t expert = index_at(&p->experts, route);
    return (int)((uint64_t)expert < (uint32_t)p->expert_count ? expert : p->expert_count);
}

SHARED_FN float weight_of_route(const tfan_sort_routes_params *p, int route) {
    return p->row_weights ? p->weights[route] : 0;
}

SHARED_FN void place_route(const tfan_sort_routes_params *p, int route, int bin, float weight,
                           int row) {
    const bool is_routed = bin < p->expert_count;
    p->places[route] = is_routed ? row : -1;
    p->row_tokens[row] = is_routed ? token_of_route(route, p->top_k) : -1;
    if (p->row_weights) p->row_weights[row] = is_routed ? weight : 0;
}
