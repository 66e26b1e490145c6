/* A task is a chunk, which it takes in runs that stay in the nearest cache. */
#include "optim.h"

#include "cpu/common/elements.h"
#include "cpu/common/tasks.h"
#include "cpu/isa/clones.h"

enum { RUN = 2 * TFAN_STATE_GROUP };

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
TASK_CLONES(scan_chunk)

void scan_gradients_cpu(const scan_args *a, const tfan_device *device) {
    run_tasks(device, a->list.chunks, CHOSEN_CLONE(scan_chunk), a);
    double squares = 0;
    int64_t zeros = 0;
    for (int64_t number = 0; number < a->list.chunks; number++) {
        squares += a->partials[number * SCAN_SUMS + SQUARES];
        zeros += (int64_t)a->partials[number * SCAN_SUMS + ZEROS];
    }
    if (a->sum_of_squares) *a->sum_of_squares = (float)squares;
    if (a->zeros) *a->zeros = zeros;
}

static void take_edits(float *weight, const void *rounded, tfan_dtype dtype, int64_t count) {
    uint16_t rounding[RUN] = {0};
    float expected[RUN], found[RUN];
    narrow(rounding, dtype, weight, count);
    widen(expected, rounding, dtype, count);
    widen(found, rounded, dtype, count);
    for (int i = 0; i < count; i++) weight[i] = unless_edited(weight[i], expected[i], found[i]);
}

/* A run in fp32: the state itself if it can be, and else `buffer`. */
static float *load_state(float *restrict buffer, tfan_state s, const void *rounded, int64_t count) {
    if (s.format == TFAN_STATE_F32) return s.data;
    const bool is_split = s.format == TFAN_STATE_REMAINDER;
    widen(buffer, is_split ? rounded : s.data, stored_dtype(s.format), count);
    const int16_t *remainders = s.data;
    if (is_split)
        for (int i = 0; i < count; i++) buffer[i] = with_remainder(buffer[i], remainders[i]);
    if (s.format == TFAN_STATE_SCALED_F16)
        for (int i = 0; i < count; i++) buffer[i] *= s.scales[i / TFAN_STATE_GROUP];
    return buffer;
}

static void store_group(tfan_state s, const float *values, int64_t count) {
    uint32_t largest = 0;
    for (int i = 0; i < count; i++)
        largest = finite_magnitude(values[i]) > largest ? finite_magnitude(values[i]) : largest;
    const int exponent = scale_exponent(largest);
    float scaled[TFAN_STATE_GROUP];
    for (int i = 0; i < count; i++) scaled[i] = scaled_for_f16(values[i], exponent);
    narrow(s.data, TFAN_F16, scaled, count);
    *s.scales = power_of_two(exponent);
}

static void store_state(tfan_state s, const float *values, const void *rounded, int64_t count) {
    if (s.format == TFAN_STATE_REMAINDER) {
        float parameter[RUN];
        widen(parameter, rounded, TFAN_BF16, count);
        uint16_t *remainders = s.data;
        for (int i = 0; i < count; i++) remainders[i] = remainder_of(values[i], parameter[i]);
    } else if (s.format == TFAN_STATE_SCALED_F16) {
        for (int at = 0; at < count; at += TFAN_STATE_GROUP)
            store_group(state_from(s, at), values + at, min_i64(count - at, TFAN_STATE_GROUP));
    } else {
        narrow(s.data, stored_dtype(s.format), values, count);
    }
}

/* For what load_state() gave, in any format but remainders. Leaves there what it has stored. */
static void store_stochastically(tfan_state s, float *values, uint32_t key, int64_t count) {
    if (s.format == TFAN_STATE_F32) return;
    const uint32_t dropped = dropped_bits(s.format);
    for (int i = 0; i < count; i++) values[i] = rounded_stochastically(values[i], dropped, key);
    store_state(s, values, NULL, count);
}

static void update_run(const adamw_args *a, const tfan_adamw_tensor *t, adamw_terms terms,
                       random_words keys, int64_t first, int64_t count) {
    const tfan_state weights = state_from(t->weight, first), ms = state_from(t->exp_avg, first),
                     vs = state_from(t->exp_avg_sq, first);
    void *rounded = t->rounded.data ? element_at(t->rounded.data, t->rounded.dtype, first) : NULL;
    float buffers[3][RUN];
    float *restrict weight = load_state(buffers[0], weights, rounded, count);
    float *restrict m = load_state(buffers[1], ms, NULL, count);
    float *restrict v = load_state(buffers[2], vs, NULL, count);
    if (looks_for_edits(a, t)) take_edits(weight, rounded, t->rounded.dtype, count);

    const tfan_vector *values = &t->gradient.values;
    float g[RUN];
    widen(g, element_at(values->data, values->dtype, first), values->dtype, count);
    for (int i = 0; i < count; i++) move_moments(&terms, g[i], weight[i], &m[i], &v[i]);
    for (int i = 0; i < count; i++) weight[i] = moved_weight(&terms, weight[i], m[i], sqrtf(v[i]));

    store_stochastically(ms, m, keys.word[M_KEY], count);
    store_stochastically(vs, v, keys.word[V_KEY], count);
    if (weights.format == TFAN_STATE_REMAINDER) {
        float parameter[RUN];
        for (int i = 0; i < count; i++) parameter[i] = rounded_away(weight[i]);
        narrow(rounded, TFAN_BF16, parameter, count);
        store_state(weights, weight, rounded, count);
    } else {
        store_stochastically(weights, weight, keys.word[WEIGHT_KEY], count);
        if (rounded) narrow(rounded, t->rounded.dtype, weight, count);
    }
}

static void update_chunk(const void *job, int64_t number, int worker) {
    (void)worker;
    const adamw_args *a = job;
    const chunk c = find_chunk(&a->list, number);
    const tfan_adamw_tensor *t = (const tfan_adamw_tensor *)c.entry;
    const adamw_terms terms = adamw_terms_of(t);
    const random_words keys = rounding_keys(*t->step);
    for (int done = 0; done < c.count; done += RUN)
        update_run(a, t, terms, keys, c.first + done, min_i64(c.count - done, RUN));
}
TASK_CLONES(update_chunk)

void adamw_cpu(const adamw_args *a, const tfan_device *device) {
    if (is_skipped(a)) return;
    for (int index = 0; index < a->list.count; index++) count_step(a, index);
    run_tasks(device, a->list.chunks, CHOSEN_CLONE(update_chunk), a);
}

static void copy_chunk(const void *job, int64_t number, int worker) {
    (void)worker;
    const tfan_copy_state_params *p = job;
    const int64_t end = min_i64((number + 1) * TFAN_CHUNK_ELEMENTS, p->elements);
    for (int64_t first = number * TFAN_CHUNK_ELEMENTS; first < end; first += RUN) {
        const int64_t count = min_i64(end - first, RUN);
        const void *rounded = has_remainders(p) ? element_at(p->rounded, TFAN_BF16, first) : NULL;
        float buffer[RUN];
        const float *values = load_state(buffer, state_from(p->from, first), rounded, count);
        store_state(state_from(p->to, first), values, rounded, count);
    }
}

void copy_state_cpu(const tfan_copy_state_params *p, const tfan_device *device) {
    run_tasks(device, ceil_div(p->elements, TFAN_CHUNK_ELEMENTS), copy_chunk, p);
}
