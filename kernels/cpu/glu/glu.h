#pragma once

#include "cpu/common/exponential.h"
#include "cpu/common/row_chunks.h"
#include "shared/glu.h"

/* With dy NULL, the gradients are left out. */
typedef struct {
    const float *sides[SIDES], *dy;
} glu_inputs;

typedef struct {
    float y[CHUNK], gradients[SIDES][CHUNK];
} glu_outputs;

SPECIALISED void glu_loop(glu_form form, bool is_backward, glu_formula f, glu_inputs in,
                          glu_outputs *restrict out, int count) {
    for (int i = 0; i < count; i++) {
        const float gate = in.sides[GATE][i], g = clamped_gate(form, &f, gate);
        const float power = two_to_the(glu_exponent(form, &f, g));
        const activated a = activate(form, &f, g, power, 1 / glu_divisor(form, g, power));
        const glu_results results =
            glu_results_of(form, &f, a, gate, in.sides[UP][i], is_backward ? in.dy[i] : 0);
        out->y[i] = results.y;
        if (!is_backward) continue;
        out->gradients[GATE][i] = results.gradients[GATE];
        out->gradients[UP][i] = results.gradients[UP];
    }
}

SPECIALISED void glu_run(glu_form form, glu_formula f, glu_inputs in, glu_outputs *out, int count) {
    if (in.dy) {
        glu_loop(form, true, f, in, out, count);
    } else {
        glu_loop(form, false, f, in, out, count);
    }
}

/* Each form and direction gets a loop of its own. */
static inline void glu_chunk(glu_formula f, glu_inputs in, glu_outputs *out, int count) {
    if (f.form == GLU_PLAIN) {
        glu_run(GLU_PLAIN, f, in, out, count);
    } else if (f.form == GLU_SIGMOID) {
        glu_run(GLU_SIGMOID, f, in, out, count);
    } else {
        glu_run(GLU_NORMAL, f, in, out, count);
    }
}

void glu_cpu(const glu_job *job, const tfan_device *device);
