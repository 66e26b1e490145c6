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

static tfan_adamw_tensor draw_entry(role use, int64_t *chunks) {
    const bool is_aligned = one_in(2);
    const tfan_dtype narrow = ONE_OF(tfan_dtype, TFAN_BF16, TFAN_F16);
    const tfan_gradient g = draw_gradient(INPUT, one_in(2) ? narrow : TFAN_F32, is_aligned, chunks);
    return (tfan_adamw_tensor){
        .gradient = g,
        .weight = draw_vector(use, TFAN_F32, g.elements, is_aligned).data,
        .rounded = one_in(3) ? (tfan_vector){0} : draw_vector(use, narrow, g.elements, is_aligned),
        .exp_avg = draw_vector(use, TFAN_F32, g.elements, is_aligned),
        .exp_avg_sq = draw_vector(use, TFAN_F32, g.elements, is_aligned),
        .step = dense(use, FLOATS, 1),
        .options = {0.1, ONE_OF(double, 0, 0.9), 0.99, 1e-8, 0.1, optional_number(), one_in(2)}};
}

TRIAL(adamw) {
    const float skip = ONE_OF(float, 0, 0, 0, 1, NAN);
    tfan_adamw_tensor tensors[MOST_ENTRIES];
    tfan_adamw_params p = {.tensors = {between(1, MOST_ENTRIES), tensors, tensors},
                           .skip = skip != 0 || one_in(2) ? &skip : NULL,
                           .trusts_weights = one_in(2)};
    for (int64_t i = 0, chunks = 0; i < p.tensors.count; i++)
        tensors[i] = draw_entry(skip != 0 ? INPUT : OUTPUT, &chunks);
    const api_call call = {&p, adamw, NULL};
    expect_success(call);

    tfan_adamw_tensor *t = &tensors[between(0, p.tensors.count - 1)];
    refuse_list(call, &p.tensors, &t->gradient);
    REFUSES(call, t->step, NULL);
    REFUSES(call, t->exp_avg.dtype, TFAN_BF16);
    REFUSES(call, t->exp_avg_sq.dtype, TFAN_F16);
    REFUSES(call, t->options.lr, NOT_A_FACTOR);
    REFUSES(call, t->options.eps, NOT_A_FACTOR);
    REFUSES(call, t->options.weight_decay, NOT_A_FACTOR);
    REFUSES(call, t->options.beta1, one_in(2) ? 1 : NOT_A_FACTOR);
    REFUSES(call, t->options.beta2, one_in(2) ? 1 : NOT_A_FACTOR);
    if (t->rounded.data) REFUSES(call, t->rounded.dtype, one_in(2) ? TFAN_F32 : NOT_AN_ENUM);
    if (t->gradient.elements == 0) return;
    REFUSES(call, t->weight, NULL);
    REFUSES(call, t->exp_avg.data, NULL);
    REFUSES(call, t->exp_avg_sq.data, NULL);
}
