/* Sorting tokens' routes by expert, and moving rows into that order and out of it.
 *
 * Each of `tokens` has `top_k` routes. Those two, their product and every matrix's rows and columns
 * are from 0 to 2^30. Sums are in fp32, in a fixed order. Arrays without strides are dense. */
#ifndef TURBOFAN_PERMUTE_H
#define TURBOFAN_PERMUTE_H

#include "groups.h"

enum { TFAN_MAX_EXPERTS = 1 << 13 };

/* A vector of int32_t or int64_t. */
typedef struct {
    const void *data;
    bool is_int64;
    int64_t stride;
} tfan_indices;

/* A matrix whose rows are dense. A place that is not from 0 to rows - 1 names no row. */
typedef struct {
    const void *data;
    tfan_dtype dtype;
    int64_t rows, cols, stride;
} tfan_table;

/* Term i is weights[i] * table[places[i]]. It is 0, whatever its weight, if that is no row. */
typedef struct {
    tfan_table table;
    const int32_t *places; /* NULL for places[i] = i */
    const float *weights;  /* NULL for ones */
} tfan_terms;

/* The offsets of a tfan_groups. The CPU refuses sizes that are negative or sum past the rows. A GPU
 * takes negative ones for 0, and cuts the groups off at the last row. */
typedef struct {
    tfan_indices sizes; /* [count] */
    int64_t count, rows;
    int32_t *offsets; /* result [count + 1] */
} tfan_group_offsets_params;

/* Gives each route a row: by expert, and for one expert in the routes' own order. An index that is
 * not from 0 to expert_count - 1 is no route. As many rows, the last, are in no group. */
typedef struct {
    int64_t tokens, top_k;
    int64_t expert_count; /* from 1 to TFAN_MAX_EXPERTS */
    tfan_indices experts; /* [tokens * top_k] */
    const float *weights; /* [tokens, top_k]; read only for `row_weights` */

    /* Results. */
    int32_t *offsets;    /* [expert_count + 1] */
    int32_t *places;     /* [tokens, top_k]: each route's row, or -1 */
    int32_t *row_tokens; /* [tokens * top_k]: each row's token, or -1 */
    float *row_weights;  /* optional: each row's weight, or 0 */
} tfan_sort_routes_params;

/* y[t] = the sum of the terms from t * top_k up to (t + 1) * top_k. With one each, a gather. */
typedef struct {
    int64_t tokens, top_k;
    tfan_terms terms;
    void *y; /* result [tokens, cols], in the table's dtype; the table itself only to scale it */

    const float *row_values; /* one for each row of the table; read only for `route_values` */
    float *route_values;     /* optional result [tokens, top_k]: row_values[places[i]], or 0 */
} tfan_combine_params;

/* dots[t, j] = the dot product of x[t] and table[places[t, j]], or 0 if that is no row. */
typedef struct {
    tfan_table x; /* a row for each token, with the table's dtype and columns */
    tfan_table table;
    int64_t top_k;
    tfan_indices places; /* [tokens * top_k] */
    float *dots;         /* result [tokens, top_k] */
} tfan_row_dots_params;

/* sums[g] = the sum of group g's terms, which for none is 0. */
typedef struct {
    tfan_groups groups;
    int64_t rows; /* how many terms there are */
    tfan_terms terms;
    void *sums; /* result [count, cols] */
    tfan_dtype sums_dtype;
} tfan_group_sums_params;

/* total[targets[i]] += table[places[i]], as for an embedding's gradient. Equal targets must be
 * neighbours, or their row is unspecified. A target or a place that names no row adds nothing. */
typedef struct {
    int64_t count;
    const int32_t *targets, *places; /* [count] */
    tfan_table table;
    void *total; /* [total_rows, cols]; only the targets' rows are touched */
    tfan_dtype total_dtype;
    int64_t total_rows;
} tfan_add_rows_params;

/* The limits on sizes. */
TFAN_API tfan_status tfan_check_routes(int64_t tokens, int64_t top_k);
TFAN_API tfan_status tfan_check_expert_count(int64_t expert_count);

TFAN_API tfan_status tfan_group_offsets(const tfan_group_offsets_params *p,
                                        const tfan_device *device);

TFAN_API tfan_status tfan_sort_routes_workspace(const tfan_sort_routes_params *p,
                                                const tfan_device *device, size_t *bytes);
TFAN_API tfan_status tfan_sort_routes(const tfan_sort_routes_params *p, const tfan_device *device,
                                      tfan_workspace workspace);

TFAN_API tfan_status tfan_combine(const tfan_combine_params *p, const tfan_device *device);
TFAN_API tfan_status tfan_row_dots(const tfan_row_dots_params *p, const tfan_device *device);

TFAN_API tfan_status tfan_group_sums_workspace(const tfan_group_sums_params *p,
                                               const tfan_device *device, size_t *bytes);
TFAN_API tfan_status tfan_group_sums(const tfan_group_sums_params *p, const tfan_device *device,
                                     tfan_workspace workspace);

TFAN_API tfan_status tfan_add_rows_workspace(const tfan_add_rows_params *p,
                                             const tfan_device *device, size_t *bytes);
TFAN_API tfan_status tfan_add_rows(const tfan_add_rows_params *p, const tfan_device *device,
                                   tfan_workspace workspace);

#endif
