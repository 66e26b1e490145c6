/* The optimiser's chunks and arithmetic, for every device. */
#pragma once

#include "optim_state.h"

/* A list in the memory of the device that runs. Every kind of entry starts with its gradient. */
typedef struct {
    const char *entries;
    int entry_bytes, count, chunks;
} chunked_list;

SHARED_FN const tfan_gradient *entry_at(const chunked_list *list, int64_t index) {
    return (const tfan_gradient *)(list->entries + index * list->entry_bytes);
}

/* Elements of one tensor. */
typedef struct {
    const tfan_gradient *entry;
    int64_t first;
    int count;
} chunk;

/* `index` is the last entry whose first chunk is not after this one. */
SHARED_FN chunk chunk_of(const chunked_list *list, int index, int number) {
    const tfan_gradient *entry = entry_at(list, index);
    const int64_t first = (number - entry->first_chunk) * TFAN_CHUNK_ELEMENTS;
    const chunk found = {entry, first, (int)min_i64(entry->elements - first, TFAN_CHUNK_ELEMENTS)};
    return found;
}

/* A NaN norm gives NaN, as in torch. */
SHARED_FN float gradient_factor(const tfan_gradient *g) {
    const float clip = g->norm ? g->max_norm / (*g->norm + 1e-6f) : 1.0f;
    return (clip > 1.0f ? 1.0f : clip) / (g->loss_scale ? *g->loss_scale : 1.0f);
}

/* ---- The scan ---- */

/* A chunk's. fp32 counts that few zeros exactly. */
enum { SQUARES, ZEROS, SCAN_SUMS };

typedef struct {
    chunked_list list;
    float *partials; /* [chunks][SCAN_SUMS] */
    float *sum_of_squares;
    int64_t *zeros;
    bool overwrite;
} scan_args;

/* ---- AdamW ---- */

typedef struct {
    chunked_list list;
    const float *skip;
    bool trusts_weights;
    bool has_16_bit_state;
    int parts; /* on a GPU: the blocks that share a chunk, a power of two */
} adamw_args;

SHARED_FN bool is_skipped(const adamw_args *a) { return a->skip && *a->skip != 0.0f; }

SHARED_FN void count_step(const adamw_args *a, int64_t index) {
    *((const tfan_adamw_tensor *)entry_at(&a->list, index))->step += 1.0f;
}

/* What is the same for all elements of a tensor. */
typedef struct {
    float factor, coupled_decay, kept;
    float m_rate, v_rate, beta2;
    float step_size, root_factor, eps;
} adamw_terms;

/* 1 - (1 - rate)^step, without the cancellation. */
SHARED_FN float bias_correction(float rate, float step) { return -expm1f(step * log1pf(-rate)); }

/* Once the step has been counted. */
SHARED_FN adamw_terms adamw_terms_of(const tfan_adamw_tensor *t) {
    const tfan_adamw_options *o = &t->options;
    const double lr = o->device_lr ? (double)*o->device_lr : o->lr;
    adamw_terms terms;
    terms.factor = gradient_factor(&t->gradient);
    terms.coupled_decay = o->coupled_decay ? (float)o->weight_decay : 0.0f;
    terms.kept = o->coupled_decay ? 1.0f : (float)(1 - lr * o->weight_decay);
    terms.m_rate = (float)(1 - o->beta1);
    terms.v_rate = (float)(1 - o->beta2);
    terms.beta2 = (float)o->beta2;
    terms.step_size = (float)lr / bias_correction(terms.m_rate, *t->step);
    terms.root_factor = 1.0f / sqrtf(bias_correction(terms.v_rate, *t->step));
    terms.eps = (float)o->eps;
    return terms;
}

SHARED_FN bool looks_for_edits(const adamw_args *a, const tfan_adamw_tensor *t) {
    return t->rounded.data && !a->trusts_weights && t->weight.format != TFAN_STATE_REMAINDER;
}

/* `expected` is the weight's rounding, and `found` what the 16-bit parameter holds. */
SHARED_FN float unless_edited(float weight, float expected, float found) {
    return found == expected ? weight : found;
}

SHARED_FN void move_moments(const adamw_terms *terms, float value, float weight, float *m,
                            float *v) {
    /* A weight may be infinite, as a mask's is, where nothing decays. */
    const float decay = terms->coupled_decay * (terms->coupled_decay != 0.0f ? weight : 0.0f);
    const float g = value * terms->factor + decay;
    /* From the nearer end, so that a beta1 of 0 gives g itself however large m was. */
    const bool is_near_g = terms->m_rate >= 0.5f;
    *m = (is_near_g ? g : *m) + (is_near_g ? terms->m_rate - 1 : terms->m_rate) * (g - *m);
    *v = terms->beta2 * *v + terms->v_rate * g * g;
}

SHARED_FN float moved_weight(const adamw_terms *terms, float weight, float m, float root_of_v) {
    return weight * terms->kept -
           terms->step_size * (m / (root_of_v * terms->root_factor + terms->eps));
}
