/* Weighted sums of rows, and their dot products. */
#include "gpu/common/reduce.cuh"
#include "kernels.h"

DEVICE_FN int64_t thread_number() { return (int64_t)blockIdx.x * PERMUTE_THREADS + threadIdx.x; }

/* A thread's packets are `step` columns apart. Those of TERMS terms are loaded before any is used.
 */
template <tfan_dtype T, int TERMS, int ITEMS, int N>
DEVICE_FN void add_terms(float (&sums)[ITEMS][N], const tfan_terms &terms, int first, int end,
                         int column, int step) {
    int places[TERMS];
    float weights[TERMS];
    UNROLL for (int j = 0; j < TERMS; j++) {
        const int term = min(first + j, end - 1);
        places[j] = place_of_term(&terms, term);
        weights[j] = weight_of_term(&terms, term);
    }
    const char *start = (const char *)element_at(terms.table.data, T, column);
    const int64_t row_bytes = terms.table.stride * dtype_bytes(T);
    packet<T, N> packets[TERMS][ITEMS];
    UNROLL for (int j = 0; j < TERMS; j++) {
        const bool counts = first + j < end && is_row(&terms.table, (uint32_t)places[j]);
        const void *row = start + (counts ? (uint32_t)places[j] : 0) * row_bytes;
        UNROLL for (int i = 0; i < ITEMS; i++) {
            const bool is_inside = i == 0 || column + i * step < (int)terms.table.cols;
            packets[j][i] = load_packet<T, N>(row, i * step, counts && is_inside);
        }
        if (!counts) weights[j] = 0;
    }
    UNROLL for (int j = 0; j < TERMS; j++) {
        UNROLL for (int i = 0; i < ITEMS; i++) {
            float values[N];
            unpack(values, packets[j][i]);
            UNROLL for (int k = 0; k < N; k++)
                sums[i][k] = fmaf(weights[j], values[k], sums[i][k]);
        }
    }
}

/* The count is not positive for a band of no group. */
DEVICE_FN row_span terms_of_band(const sum_terms_args &a, int band) {
    const int group = group_at_band(&a.groups, (int)a.groups.count, a.group_rows, band);
    const row_span rows = rows_of_group(&a.groups, a.group_rows, group);
    const int earlier = max(band - first_band(rows, group), 0) * TFAN_BAND_ROWS;
    return {rows.first + min(earlier, rows.count), min(rows.count - earlier, (int)TFAN_BAND_ROWS)};
}

template <tfan_dtype T, int N, int ITEMS, int TERMS>
static __global__ void __launch_bounds__(PERMUTE_THREADS, 3) sum_terms(
    KERNEL_ARGS(sum_terms_args) a) {
    const tfan_combine_params &p = a.p;
    const int64_t thread = thread_number(), number = thread / a.row_threads;
    const int cols = (int)p.terms.table.cols, step = a.row_threads * N;
    const int column = (int)(thread - number * a.row_threads) * N;
    pdl_wait();
    pdl_launch_dependents();
    if (p.route_values && thread < p.tokens * p.top_k) write_route_value(&p, (int)thread);
    if (number >= p.tokens || cols == 0) return;

    row_span span = {(int)(number * p.top_k), (int)p.top_k};
    if (a.groups.count) {
        span = terms_of_band(a, (int)number);
        if (span.count <= 0) return;
    }
    const int end = span.first + span.count;
    float sums[ITEMS][N] = {};
    NO_UNROLL for (int term = span.first; term < end; term += TERMS) {
        add_terms<T, TERMS>(sums, p.terms, term, end, column, step);
        if (ITEMS > 1) break; /* so the sums need no registers while the loads are in flight */
    }

    void *y = element_at(p.y, a.y_dtype, number * cols);
    UNROLL for (int i = 0; i < ITEMS; i++)
        store_values(y, a.y_dtype == T ? T : TFAN_F32, column + i * step, column + i * step < cols,
                     sums[i]);
}

static __global__ void __launch_bounds__(PERMUTE_THREADS) sum_bands(KERNEL_ARGS(sum_bands_args) a) {
    enum { IN_FLIGHT = 32 }; /* for a group that has most of the rows */
    const int64_t cols = a.p.terms.table.cols, group = thread_number() / cols;
    const int column = (int)(thread_number() - group * cols);
    pdl_wait();
    pdl_launch_dependents();
    if (group >= a.p.groups.count) return;

    const row_span rows = rows_of_group(&a.p.groups, (int)a.p.rows, (int)group);
    const float *next = a.bands + first_band(rows, (int)group) * cols + column;
    float sum = 0;
    NO_UNROLL for (int left = (int)ceil_div(rows.count, TFAN_BAND_ROWS); left > 0;
                    left -= IN_FLIGHT) {
        float values[IN_FLIGHT];
        UNROLL for (int i = 0; i < IN_FLIGHT; i++, next += cols)
            values[i] = i < left ? *next : 0;
        UNROLL for (const float value : values)
            sum += value;
    }
    store_element(element_at(a.p.sums, a.p.sums_dtype, thread_number()), a.p.sums_dtype, 0, sum);
}

/* A run is the terms of one target. The slice in which it begins adds its own part of it. */
template <tfan_dtype T, tfan_dtype TOTAL>
static __global__ void __launch_bounds__(PERMUTE_THREADS, 2) add_slices(
    KERNEL_ARGS(add_rows_args) a) {
    const tfan_add_rows_params &p = a.p;
    const tfan_table &table = p.table;
    const int64_t slice = thread_number() / table.cols;
    const int column = (int)(thread_number() - slice * table.cols);
    pdl_wait();
    pdl_launch_dependents();
    if (slice * SLICE_TERMS >= p.count) return;

    const int first = (int)slice * SLICE_TERMS, earlier = target_of_term(&p, first - 1);
    int targets[SLICE_TERMS], places[SLICE_TERMS];
    UNROLL for (int i = 0; i < SLICE_TERMS; i++) {
        targets[i] = target_of_term(&p, first + i);
        places[i] = first + i < (int)p.count ? p.places[first + i] : -1;
    }
    const auto ends_run = [&](int i) {
        return targets[i] >= 0 && (i == SLICE_TERMS - 1 || targets[i + 1] != targets[i]);
    };
    const void *values_start = element_at(table.data, T, column);
    void *totals_start = element_at(p.total, TOTAL, column);
    const auto total_of = [&](int i) {
        return element_at(totals_start, TOTAL, max(targets[i], 0) * table.cols);
    };
    packet<T, 1> values[SLICE_TERMS];
    packet<TOTAL, 1> totals[SLICE_TERMS];
    UNROLL for (int i = 0; i < SLICE_TERMS; i++) {
        const bool counts = targets[i] >= 0 && is_row(&table, (uint32_t)places[i]);
        const void *row = element_at(values_start, T, (counts ? places[i] : 0) * table.stride);
        values[i] = load_packet<T, 1>(row, 0, counts);
        totals[i] = load_packet<TOTAL, 1>(total_of(i), 0, ends_run(i) && targets[i] != earlier);
    }
    float sum = 0;
    UNROLL for (int i = 0; i < SLICE_TERMS; i++) {
        float value[1], total[1];
        unpack(value, values[i]);
        unpack(total, totals[i]);
        sum += value[0];
        if (!ends_run(i)) continue;
        if (targets[i] == earlier)
            a.remainders[thread_number()] = sum;
        else
            store_element(total_of(i), TOTAL, 0, total[0] + sum);
        sum = 0;
    }
}

/* A run's second slice adds all the rest of it. */
static __global__ void __launch_bounds__(PERMUTE_THREADS) add_remainders(
    KERNEL_ARGS(add_rows_args) a) {
    enum { IN_FLIGHT = 16 }; /* for a run that has most of the terms, as padding does */
    const tfan_add_rows_params &p = a.p;
    const int64_t cols = p.table.cols, slice = thread_number() / cols;
    pdl_wait();
    pdl_launch_dependents();
    if (slice * SLICE_TERMS >= p.count) return;

    int term = (int)slice * SLICE_TERMS;
    const int target = target_of_term(&p, term);
    if (target < 0 || target_of_term(&p, term - 1) != target ||
        target_of_term(&p, term - 1 - SLICE_TERMS) == target)
        return;
    int64_t next = thread_number();
    float sum = 0;
    NO_UNROLL while (target_of_term(&p, term) == target) {
        float values[IN_FLIGHT];
        UNROLL for (int i = 0; i < IN_FLIGHT; i++, term += SLICE_TERMS, next += cols)
            values[i] = target_of_term(&p, term) == target ? a.remainders[next] : 0;
        UNROLL for (const float value : values)
            sum += value;
    }
    void *total = total_at(&p, target, thread_number() - slice * cols);
    store_element(total, p.total_dtype, 0, load_element(total, p.total_dtype, 0) + sum);
}

enum { DOT_ITEMS = 4 };

/* A token's routes are neighbours, so they mostly find its row of x in L1. */
template <tfan_dtype T, int N>
static __global__ void __launch_bounds__(PERMUTE_THREADS, 3) row_dots(
    KERNEL_ARGS(tfan_row_dots_params) p) {
    const int route = (int)(thread_number() / LANES), token = token_of_route(route, p.top_k);
    pdl_wait();
    pdl_launch_dependents();
    if (token >= p.x.rows) return;

    const int64_t place = index_at(&p.places, route);
    const int cols = is_row(&p.table, place) ? (int)p.x.cols : 0;
    float sum = 0;
    NO_UNROLL for (int first = lane_index() * N; first < cols; first += DOT_ITEMS * LANES * N) {
        packet<T, N> xs[DOT_ITEMS], rows[DOT_ITEMS];
        UNROLL for (int i = 0; i < DOT_ITEMS; i++) {
            const int column = first + i * LANES * N;
            xs[i] = load_packet<T, N>(table_row(&p.x, token), column, column < cols);
            rows[i] = load_packet<T, N>(table_row(&p.table, place), column, column < cols);
        }
        UNROLL for (int i = 0; i < DOT_ITEMS; i++) {
            float x[N], row[N];
            unpack(x, xs[i]);
            unpack(row, rows[i]);
            UNROLL for (int k = 0; k < N; k++)
                sum = fmaf(x[k], row[k], sum);
        }
    }
    sum = lane_reduction<SUM>(sum);
    if (lane_index() == 0) p.dots[route] = sum;
}

#define VARIANT(T, N, ITEMS, TERMS)                                                                \
    {T, N, ITEMS, TERMS, (const void *)sum_terms<T, N, ITEMS, TERMS>}
#define SUMS(T) VARIANT(T, PACKET<T>, 4, 2), VARIANT(T, PACKET<T>, 1, 8), VARIANT(T, 1, 1, 8)
#define DOT(T, N) {T, N, DOT_ITEMS, 1, (const void *)row_dots<T, N>}
#define DOTS(T) DOT(T, PACKET<T>), DOT(T, 1)
#define ADD(T, TOTAL) {T, TOTAL, (const void *)add_slices<T, TOTAL>}
#define ADDS(T) ADD(T, TFAN_F32), ADD(T, TFAN_BF16), ADD(T, TFAN_F16)

const permute_variant sum_terms_variants[] = {SUMS(TFAN_BF16), SUMS(TFAN_F16), SUMS(TFAN_F32), {}};
const permute_variant row_dots_variants[] = {DOTS(TFAN_BF16), DOTS(TFAN_F16), DOTS(TFAN_F32), {}};
const void *const sum_bands_kernel = (const void *)sum_bands;
const add_rows_variant add_slices_variants[] = {ADDS(TFAN_BF16), ADDS(TFAN_F16), ADDS(TFAN_F32)};
const void *const add_remainders_kernel = (const void *)add_remainders;
