/* The optimiser's lists. */
#include "harness.h"

enum { MOST_ENTRIES = 12 };

static tfan_status scan(const void *p, const tfan_device *device, tfan_workspace workspace) {
    return tfan_scan_gradients(p, device, workspace);
}

static tfan_status scan_query(const void *p, const tfan_device *device, size_t *bytes) {
    return tfan_scan_gradients_workspace(p, device, bytes);
}

static tfan_status adamw(const void *p, const tfan_device *device, tfan_workspace unused) {
    (void)unused;
    return tfan_adamw(p, device);
}

static tfan_status copy_state(const void *p, const tfan_device *device, tfan_workspace unused) {
    (void)unused;
    return tfan_copy_state(p, device);
}

static const float *optional_number(void) { return one_in(2) ? NULL : dense(INPUT, FLOATS, 1); }

static tfan_vector draw_vector(role use, tfan_dtype dtype, int64_t elements, bool is_aligned) {
    return (tfan_vector){(is_aligned ? aligned : dense)(use, dtype, elements), dtype};
}

static tfan_gradient draw_gradient(role use, tfan_dtype dtype, bool is_aligned, int64_t *chunks) {
    const int64_t elements = (one_in(8) ? TFAN_CHUNK_ELEMENTS - 1 : 0) + draw_size(1100);
    const int64_t first_chunk = *chunks;
    *chunks += ceil_div(elements, TFAN_CHUNK_ELEMENTS);
    return (tfan_gradient){.values = draw_vector(use, dtype, elements, is_aligned),
                           .elements = elements,
                           .first_chunk = first_chunk,
                           .loss_scale = optional_number(),
                           .norm = optional_number(),
                           .max_norm = ONE_OF(float, 0, 1, INFINITY)};
}

static void refuse_list(api_call call, tfan_list *list, tfan_gradient *g) {
    prepare_buffers(0x5A);
    REFUSES(call, list->count, OUTSIDE(0, INT32_MAX));
    if (list->count == 0) return;
    REFUSES(call, list->entries, NULL);
    if (on_gpu) REFUSES(call, list->device_entries, NULL);
    REFUSES(call, g->values.dtype, NOT_AN_ENUM);
    REFUSES(call, g->elements, OUTSIDE(0, (int64_t)INT32_MAX * TFAN_CHUNK_ELEMENTS));
    REFUSES(call, g->first_chunk, OUTSIDE(g->first_chunk, g->first_chunk));
    REFUSES(call, g->max_norm, ONE_OF(float, -1, NAN));
    if (g->elements > 0) REFUSES(call, g->values.data, NULL);
}

/* What is overwritten is read as well, so two such calls need not give the same bits. */
TRIAL(scan) {
    tfan_gradient gradients[MOST_ENTRIES];
    tfan_scan_gradients_params p = {.gradients = {between(0, MOST_ENTRIES), gradients, gradients},
                                    .sum_of_squares = one_in(4) ? NULL : dense(OUTPUT, FLOATS, 1),
                                    .zeros = one_in(4) ? NULL : dense(OUTPUT, LONGS, 1),
                                    .overwrite = one_in(3)};
    for (int64_t i = 0, chunks = 0; i < p.gradients.count; i++)
        gradients[i] = draw_gradient(p.overwrite ? OUTPUT : INPUT, draw_dtype(), false, &chunks);
    const api_call call = {&p, scan, scan_query};
    (p.overwrite ? expect_success : expect_results)(call);
    refuse_list(call, &p.gradients, &gradients[between(0, max_i64(p.gradients.count - 1, 0))]);
}

/* In a format up to `last`. */
static tfan_state draw_state(role use, tfan_state_format last, int64_t elements, bool is_aligned) {
    const tfan_state_format format = (tfan_state_format)between(TFAN_STATE_F32, last);
    const tfan_dtype dtype = format == TFAN_STATE_REMAINDER ? TFAN_BF16 : (tfan_dtype)format;
    const int64_t groups = ceil_div(elements, TFAN_STATE_GROUP);
    return (tfan_state){draw_vector(use, dtype, elements, is_aligned).data, format,
                        format == TFAN_STATE_SCALED_F16 ? dense(use, FLOATS, groups) : NULL};
}

static void refuse_state(api_call call, tfan_state *s, int64_t elements) {
    REFUSES(call, s->format, NOT_AN_ENUM);
    if (elements == 0) return;
    REFUSES(call, s->data, NULL);
    if (s->scales) REFUSES(call, s->scales, NULL);
}

static tfan_adamw_tensor draw_entry(role use, tfan_state_format last, int64_t *chunks) {
    const bool is_aligned = one_in(2), has_master = !one_in(3);
    const tfan_dtype narrow = ONE_OF(tfan_dtype, TFAN_BF16, TFAN_F16);
    const tfan_gradient g = draw_gradient(INPUT, one_in(2) ? narrow : TFAN_F32, is_aligned, chunks);
    const bool may_split = has_master && narrow == TFAN_BF16 && last != TFAN_STATE_F32;
    return (tfan_adamw_tensor){
        .gradient = g,
        .weight = draw_state(use, may_split ? TFAN_STATE_REMAINDER : last, g.elements, is_aligned),
        .rounded = has_master ? draw_vector(use, narrow, g.elements, is_aligned) : (tfan_vector){0},
        .exp_avg = draw_state(use, last, g.elements, is_aligned),
        .exp_avg_sq = draw_state(use, last, g.elements, is_aligned),
        .step = dense(use, FLOATS, 1),
        .options = {0.1, ONE_OF(double, 0, 0.9), 0.99, 1e-8, 0.1, optional_number(), one_in(2)}};
}

TRIAL(adamw) {
    const float skip = ONE_OF(float, 0, 0, 0, 1, NAN);
    const tfan_state_format last = one_in(3) ? TFAN_STATE_F32 : TFAN_STATE_SCALED_F16;
    tfan_adamw_tensor tensors[MOST_ENTRIES];
    tfan_adamw_params p = {.tensors = {between(1, MOST_ENTRIES), tensors, tensors},
                           .skip = skip != 0 || one_in(2) ? &skip : NULL,
                           .trusts_weights = one_in(2)};
    for (int64_t i = 0, chunks = 0; i < p.tensors.count; i++)
        tensors[i] = draw_entry(skip != 0 ? INPUT : OUTPUT, last, &chunks);
    const api_call call = {&p, adamw, NULL};
    expect_success(call);

    tfan_adamw_tensor *t = &tensors[between(0, p.tensors.count - 1)];
    refuse_list(call, &p.tensors, &t->gradient);
    REFUSES(call, t->step, NULL);
    REFUSES(call, t->exp_avg.format, TFAN_STATE_REMAINDER);
    REFUSES(call, t->exp_avg_sq.format, TFAN_STATE_REMAINDER);
    REFUSES(call, t->options.lr, NOT_A_FACTOR);
    REFUSES(call, t->options.eps, NOT_A_FACTOR);
    REFUSES(call, t->options.weight_decay, NOT_A_FACTOR);
    REFUSES(call, t->options.beta1, one_in(2) ? 1 : NOT_A_FACTOR);
    REFUSES(call, t->options.beta2, one_in(2) ? 1 : NOT_A_FACTOR);
    if (t->rounded.data) REFUSES(call, t->rounded.dtype, one_in(2) ? TFAN_F32 : NOT_AN_ENUM);
    if (t->rounded.dtype != TFAN_BF16) REFUSES(call, t->weight.format, TFAN_STATE_REMAINDER);
    refuse_state(call, &t->weight, t->gradient.elements);
    refuse_state(call, &t->exp_avg, t->gradient.elements);
    refuse_state(call, &t->exp_avg_sq, t->gradient.elements);
}

TRIAL(copy_state) {
    const int64_t elements = (one_in(8) ? TFAN_CHUNK_ELEMENTS - 1 : 0) + draw_size(2100);
    tfan_copy_state_params p = {.to = draw_state(OUTPUT, TFAN_STATE_REMAINDER, elements, false),
                                .from = draw_state(INPUT, TFAN_STATE_REMAINDER, elements, false),
                                .elements = elements};
    const bool is_split =
        p.to.format == TFAN_STATE_REMAINDER || p.from.format == TFAN_STATE_REMAINDER;
    if (is_split) p.rounded = dense(INPUT, TFAN_BF16, elements);
    const api_call call = {&p, copy_state, NULL};
    expect_results(call);

    prepare_buffers(0x5A);
    REFUSES(call, p.elements, OUTSIDE(0, INT64_C(1) << 40));
    refuse_state(call, &p.to, elements);
    refuse_state(call, &p.from, elements);
    if (is_split && elements > 0) REFUSES(call, p.rounded, NULL);
}
