/* What the kernels of gated linear units share: the job, and the formula for one element. */
#pragma once

#include <math.h>

#include "rows.h"
#include "turbofan/glu.h"

/* Every activation is g times a weight from 0 to 1. Neither form of the weight cancels in the
 * negative tail, as 1 + tanh and 1 + erf would. */
typedef enum {
    GLU_PLAIN,   /* GLU_SIGMOID with no cubic term, no limit and no bias */
    GLU_SIGMOID, /* sigmoid(linear * g + cubic * g^3) */
    GLU_NORMAL,  /* Phi(g) */
} glu_form;

typedef struct {
    glu_form form;
    float linear, cubic, limit, offset; /* no limit is an infinite one */
} glu_formula;

/* (1 + tanh(z)) / 2 is sigmoid(2 z). */
SHARED_FN glu_formula glu_formula_for(const tfan_glu_options *o, bool has_bias) {
    const bool is_plain = o->activation == TFAN_SILU && o->limit == 0 && !has_bias;
    const bool is_tanh = o->activation == TFAN_GELU_TANH;
    const float root_8_over_pi = 1.5957691216f;
    const glu_formula formula = {.form = is_plain                     ? GLU_PLAIN
                                         : o->activation == TFAN_GELU ? GLU_NORMAL
                                                                      : GLU_SIGMOID,
                                 .linear = is_tanh ? root_8_over_pi : o->alpha,
                                 .cubic = is_tanh ? 0.044715f * root_8_over_pi : 0,
                                 .limit = o->limit > 0 ? o->limit : INFINITY,
                                 .offset = o->offset};
    return formula;
}

enum { GATE, UP, SIDES };

typedef struct {
    tfan_row_shape shape;
    tfan_rows inputs[SIDES]; /* the same rows twice, if they are interleaved */
    bool interleaved;
    const void *bias;
    glu_formula formula;

    bool is_backward;
    tfan_rows dy;
    /* y and NULL, or the two gradients, either of which may be NULL. */
    void *results[SIDES];
    bool packs; /* both are dh */
    void *dbias;
} glu_job;

/* Where a side's element lies: in a packed row, in its input, and in its result. */
SHARED_FN int packed_column(const glu_job *job, int side, int column) {
    return job->interleaved ? 2 * column + side : side * (int)job->shape.cols + column;
}

SHARED_FN int input_column(const glu_job *job, int side, int column) {
    return job->interleaved ? 2 * column + side : column;
}

SHARED_FN int result_column(const glu_job *job, int side, int column) {
    return job->packs ? packed_column(job, side, column) : column;
}

SHARED_FN int result_cols(const glu_job *job) { return (int)job->shape.cols << job->packs; }

/* ---- One element ----
 *
 * It takes a power of two and a reciprocal, which each device has its own way to find:
 *     g = clamped_gate(), power = 2^glu_exponent(), reciprocal = 1 / glu_divisor().
 * No product is left for a compiler to fuse with a sum, so all of a device's kernels agree. */

SHARED_FN float clamped_gate(glu_form form, const glu_formula *f, float gate) {
    return form != GLU_PLAIN && gate > f->limit ? f->limit : gate;
}

SHARED_FN float glu_exponent(glu_form form, const glu_formula *f, float g) {
    if (form == GLU_NORMAL) return g * g * (-LOG2_E / 2);
    return g * ((form == GLU_PLAIN ? f->linear : fmaf(f->cubic * g, g, f->linear)) * -LOG2_E);
}

SHARED_FN float glu_divisor(glu_form form, float g, float power) {
    return form == GLU_NORMAL ? fmaf(fabsf(g), 0.28125f, 1) : 1 + power;
}

/* Phi(-x) * exp(x^2 / 2), for t = 1 / glu_divisor(x). It is a minimax fit, within 2^-23 of the
 * result up to x = 15, past which Phi(-x) is 0 in fp32. */
SHARED_FN float scaled_normal_tail(float t) {
    float sum = fmaf(0.0223719981f, t, -0.0801101029f);
    sum = fmaf(fmaf(fmaf(sum, t, 0.062743105f), t, 0.025121823f), t, 0.0514674261f);
    sum = fmaf(fmaf(fmaf(sum, t, 0.0923588201f), t, 0.101388648f), t, 0.112470455f);
    return fmaf(sum, t, 0.112187855f) * t;
}

typedef struct {
    float value, slope;
} activated;

/* Products are ordered so that a factor of 0 comes before any that could overflow. */
SHARED_FN activated activate(glu_form form, const glu_formula *f, float g, float power,
                             float reciprocal) {
    if (form == GLU_NORMAL) {
        const float tail = scaled_normal_tail(reciprocal), density_at_0 = 0.3989422804f;
        const float weight = g > 0 ? fmaf(-power, tail, 1) : power * tail;
        const activated normal = {g * weight, fmaf(g * power, density_at_0, weight)};
        return normal;
    }
    /* 1 - sigmoid, or NaN if the power is infinite. */
    const float rest = power * reciprocal, value = g * reciprocal;
    const float spread = value * (rest < 1 ? rest : 1), slope = fmaf(spread, f->linear, reciprocal);
    const activated sigmoid = {
        value, form == GLU_PLAIN ? slope : fmaf(spread * g, 3 * f->cubic * g, slope)};
    return sigmoid;
}

typedef struct {
    float y, gradients[SIDES];
} glu_results;

/* `gate` and `up` are as they were before any clamping. */
SHARED_FN glu_results glu_results_of(glu_form form, const glu_formula *f, activated a, float gate,
                                     float up, float dy) {
    const bool clamps_gate = form != GLU_PLAIN && gate > f->limit;
    const bool clamps_up = form != GLU_PLAIN && fabsf(up) > f->limit;
    const float u = (clamps_up ? copysignf(f->limit, up) : up) + f->offset;
    const glu_results results = {
        a.value * u, {clamps_gate ? 0 : a.slope * u * dy, clamps_up ? 0 : a.value * dy}};
    return results;
}
