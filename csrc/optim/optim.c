/* The optimiser: checks a call and hands it to the device's kernels. */
#include "cpu/optim/optim.h"

#include "optim/gpu/launch.h"

static tfan_status check_size(const char *name, double value) {
    REQUIRE(isfinite((float)value) && value >= 0, TFAN_INVALID,
            "%s is %g; it must be finite and not negative", name, value);
    return success();
}

tfan_status tfan_check_adamw_options(const tfan_adamw_options *o) {
    REQUIRE(o, TFAN_INVALID, "options must not be NULL");
    REQUIRE(o->beta1 >= 0 && o->beta1 < 1 && o->beta2 >= 0 && o->beta2 < 1, TFAN_INVALID,
            "betas are (%g, %g); each must be at least 0 and below 1", o->beta1, o->beta2);
    TRY(check_size("lr", o->lr));
    TRY(check_size("eps", o->eps));
    return check_size("weight_decay", o->weight_decay);
}

static tfan_status check_gradient(const tfan_gradient *g, int64_t earlier_chunks) {
    TRY(check_dtype("a gradient", g->values.dtype));
    REQUIRE(g->first_chunk == earlier_chunks, TFAN_INVALID,
            "first_chunk is %lld; it must be %lld, the chunks of the earlier entries",
            (long long)g->first_chunk, (long long)earlier_chunks);
    REQUIRE(g->elements >= 0 && g->elements <= (INT32_MAX - earlier_chunks) * TFAN_CHUNK_ELEMENTS,
            TFAN_INVALID,
            "a gradient has %lld elements; a list must have from 0 to 2^31 - 1 chunks",
            (long long)g->elements);
    REQUIRE(g->values.data || g->elements == 0, TFAN_INVALID, "a gradient's data must not be NULL");
    REQUIRE(g->max_norm >= 0, TFAN_INVALID, "max_norm is %g; it must not be negative",
            (double)g->max_norm);
    return success();
}

static tfan_status check_list(const tfan_list *given, int entry_bytes, const tfan_device *device,
                              chunked_list *list) {
    REQUIRE(given->count >= 0 && given->count <= INT32_MAX, TFAN_INVALID,
            "a list has %lld entries; it must have from 0 to 2^31 - 1", (long long)given->count);
    const void *entries = is_gpu(device) ? given->device_entries : given->entries;
    REQUIRE(given->count == 0 || (given->entries && entries), TFAN_INVALID,
            "entries must not be NULL, nor device_entries on a GPU");
    *list = (chunked_list){given->entries, entry_bytes, (int)given->count, 0};
    for (int i = 0; i < list->count; i++) {
        TRY(check_gradient(entry_at(list, i), list->chunks));
        list->chunks += (int)ceil_div(entry_at(list, i)->elements, TFAN_CHUNK_ELEMENTS);
    }
    list->entries = entries;
    return success();
}

static tfan_status scan_gradients(const tfan_scan_gradients_params *p, const tfan_device *device,
                                  scratch memory) {
    TRY(check_call(p, device));
    scan_args a = {.partials = memory.given.data,
                   .sum_of_squares = p->sum_of_squares,
                   .zeros = p->zeros,
                   .overwrite = p->overwrite};
    TRY(check_list(&p->gradients, sizeof(tfan_gradient), device, &a.list));
    CLAIM_SCRATCH(memory, sizeof(float) * SCAN_SUMS * a.list.chunks);
    if (runs_on_gpu(device)) return scan_gradients_gpu(&a, device);
    scan_gradients_cpu(&a, device);
    return success();
}

tfan_status tfan_scan_gradients_workspace(const tfan_scan_gradients_params *p,
                                          const tfan_device *device, size_t *bytes) {
    REQUIRE(bytes, TFAN_INVALID, "bytes must not be NULL");
    return scan_gradients(p, device, (scratch){.size_query = bytes});
}

tfan_status tfan_scan_gradients(const tfan_scan_gradients_params *p, const tfan_device *device,
                                tfan_workspace workspace) {
    return scan_gradients(p, device, (scratch){.given = workspace});
}

static tfan_status check_state(const char *name, const tfan_state *s, int64_t elements,
                               bool takes_remainders) {
    REQUIRE((int)s->format >= TFAN_STATE_F32 && (int)s->format <= TFAN_STATE_REMAINDER,
            TFAN_INVALID_DTYPE, "%s has format code %d; it must be a tfan_state_format", name,
            (int)s->format);
    REQUIRE(s->format != TFAN_STATE_REMAINDER || takes_remainders, TFAN_INVALID_DTYPE,
            "%s is remainders; only a weight beside its bfloat16 parameter may be", name);
    REQUIRE(elements == 0 || (s->data && (s->scales || s->format != TFAN_STATE_SCALED_F16)),
            TFAN_INVALID, "%s's data must not be NULL, nor its scales in fp16", name);
    return success();
}

static tfan_status check_tensor(const tfan_adamw_tensor *t) {
    TRY(tfan_check_adamw_options(&t->options));
    REQUIRE(t->step, TFAN_INVALID, "step must not be NULL");
    const int64_t elements = t->gradient.elements;
    TRY(check_state("weight", &t->weight, elements,
                    (t->rounded.data || elements == 0) && t->rounded.dtype == TFAN_BF16));
    TRY(check_state("exp_avg", &t->exp_avg, elements, false));
    TRY(check_state("exp_avg_sq", &t->exp_avg_sq, elements, false));
    if (!t->rounded.data) return success();
    const tfan_dtype dtype = t->rounded.dtype, gradient = t->gradient.values.dtype;
    REQUIRE(dtype == TFAN_BF16 || dtype == TFAN_F16, TFAN_INVALID_DTYPE,
            "rounded has dtype code %d; it must be TFAN_BF16 or TFAN_F16", (int)dtype);
    REQUIRE(gradient == dtype || gradient == TFAN_F32, TFAN_INVALID_DTYPE,
            "a gradient is %s; it must be float32, or %s like its parameter", dtype_name(gradient),
            dtype_name(dtype));
    return success();
}

tfan_status tfan_adamw(const tfan_adamw_params *p, const tfan_device *device) {
    TRY(check_call(p, device));
    adamw_args a = {.skip = p->skip, .trusts_weights = p->trusts_weights};
    TRY(check_list(&p->tensors, sizeof(tfan_adamw_tensor), device, &a.list));
    const tfan_adamw_tensor *tensors = p->tensors.entries;
    for (int64_t i = 0; i < p->tensors.count; i++) {
        const tfan_adamw_tensor *t = &tensors[i];
        TRY(check_tensor(t));
        a.has_16_bit_state |= t->weight.format != TFAN_STATE_F32 ||
                              t->exp_avg.format != TFAN_STATE_F32 ||
                              t->exp_avg_sq.format != TFAN_STATE_F32;
    }
    if (runs_on_gpu(device)) return adamw_gpu(&a, device);
    adamw_cpu(&a, device);
    return success();
}

tfan_status tfan_copy_state(const tfan_copy_state_params *p, const tfan_device *device) {
    TRY(check_call(p, device));
    REQUIRE(p->elements >= 0 && p->elements <= INT64_C(1) << 40, TFAN_INVALID,
            "elements is %lld; it must be from 0 to 2^40", (long long)p->elements);
    TRY(check_state("to", &p->to, p->elements, p->rounded || p->elements == 0));
    TRY(check_state("from", &p->from, p->elements, p->rounded || p->elements == 0));
    if (runs_on_gpu(device)) return copy_state_gpu(p, device);
    copy_state_cpu(p, device);
    return success();
}
