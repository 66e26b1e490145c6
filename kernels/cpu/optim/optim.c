/* A task is a chunk, which it takes in runs that stay in the nearest cache. */
#include "optim.h"

#include "cpu/common/elements.h"
#include "cpu/common/tasks.h"

#ifdef __SSE__
#include <xmmintrin.h>
#endif

enum { RUN = 256 };

static chunk find_chunk(const chunked_list *list, int64_t number) {
    int index = 0;
    for (int end = list->count; end - index > 1;) {
        const int middle = index + (end - index) / 2;
        *(entry_at(list, middle)->first_chunk <= number ? &index : &end) = middle;
    }
    return chunk_of(list, index, (int)number);
}

static void scan_chunk(const void *job, int64_t number, int worker) {
    (void)worker;
    const scan_args *a = job;
    const chunk c = find_chunk(&a->list, number);
    const tfan_dtype dtype = c.entry->values.dtype;
    const float factor = gradient_factor(c.entry);
    double squares = 0;
    int zeros = 0;
    for (int done = 0; done < c.count; done += RUN) {
        const int64_t count = min_i64(c.count - done, RUN);
        void *stored = element_at(c.entry->values.data, dtype, c.first + done);
        float g[RUN];
        widen(g, stored, dtype, count);
        for (int i = 0; i < count; i++) {
            g[i] *= factor;
            zeros += g[i] == 0.0f;
        }
        squares += dot(g, g, count);
        if (a->overwrite) narrow(stored, dtype, g, count);
    }
    a->partials[number * SCAN_SUMS + SQUARES] = (float)squares;
    a->partials[number * SCAN_SUMS + ZEROS] = (float)zeros;
}

void scan_gradients_cpu(const scan_args *a, const tfan_device *device) {
    run_tasks(device, a->list.chunks, scan_chunk, a);
    double squares = 0;
    int64_t zeros = 0;
    for (int64_t number = 0; number < a->list.chunks; number++) {
        squares += a->partials[number * SCAN_SUMS + SQUARES];
        zeros += (int64_t)a->partials[number * SCAN_SUMS + ZEROS];
    }
    if (a->sum_of_squares) *a->sum_of_squares = (float)squares;
    if (a->zeros) *a->zeros = zeros;
}

/* sqrtf may set errno, so compilers leave a loop over it scalar. */
static void take_roots(float *roots, const float *squares, int64_t count) {
    int64_t i = 0;
#ifdef __SSE__
    for (; i + 4 <= count; i += 4) _mm_storeu_ps(roots + i, _mm_sqrt_ps(_mm_loadu_ps(squares + i)));
#endif
    for (; i < count; i++) roots[i] = sqrtf(squares[i]);
}

static void take_edits(float *weight, const void *rounded, tfan_dtype dtype, int64_t count) {
    uint16_t rounding[RUN] = {0};
    float expected[RUN], found[RUN];
    narrow(rounding, dtype, weight, count);
    widen(expected, rounding, dtype, count);
    widen(found, rounded, dtype, count);
    for (int i = 0; i < count; i++) weight[i] = unless_edited(weight[i], expected[i], found[i]);
}

static void update_run(const tfan_adamw_tensor *t, adamw_terms terms, bool trusts_weights,
                       int64_t first, int64_t count) {
    float *restrict weight = t->weight + first;
    float *restrict m = (float *)t->exp_avg.data + first;
    float *restrict v = (float *)t->exp_avg_sq.data + first;
    void *rounded = t->rounded.data ? element_at(t->rounded.data, t->rounded.dtype, first) : NULL;
    if (rounded && !trusts_weights) take_edits(weight, rounded, t->rounded.dtype, count);

    const tfan_vector *values = &t->gradient.values;
    float g[RUN], roots[RUN];
    widen(g, element_at(values->data, values->dtype, first), values->dtype, count);
    for (int i = 0; i < count; i++) move_moments(&terms, g[i], weight[i], &m[i], &v[i]);
    take_roots(roots, v, count);
    for (int i = 0; i < count; i++) weight[i] = moved_weight(&terms, weight[i], m[i], roots[i]);
    if (rounded) narrow(rounded, t->rounded.dtype, weight, count);
}

static void update_chunk(const void *job, int64_t number, int worker) {
    (void)worker;
    const adamw_args *a = job;
    const chunk c = find_chunk(&a->list, number);
    const tfan_adamw_tensor *t = (const tfan_adamw_tensor *)c.entry;
    const adamw_terms terms = adamw_terms_of(t);
    for (int done = 0; done < c.count; done += RUN)
        update_run(t, terms, a->trusts_weights, c.first + done, min_i64(c.count - done, RUN));
}

void adamw_cpu(const adamw_args *a, const tfan_device *device) {
    if (is_skipped(a)) return;
    for (int index = 0; index < a->list.count; index++) count_step(a, index);
    run_tasks(device, a->list.chunks, update_chunk, a);
}
