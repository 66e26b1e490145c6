/* A gated linear unit's work on one element. */
#pragma once

#include "gpu/ptx/math.cuh"
#include "shared/glu.h"

template <glu_form FORM>
DEVICE_FN glu_results evaluate(const glu_formula *f, float gate, float up, float dy) {
    const float g = clamped_gate(FORM, f, gate), power = fast_exp2(glu_exponent(FORM, f, g));
    const activated a = activate(FORM, f, g, power, fast_reciprocal(glu_divisor(FORM, g, power)));
    return glu_results_of(FORM, f, a, gate, up, dy);
}

DEVICE_FN glu_results evaluate_any_form(const glu_formula *f, float gate, float up, float dy) {
    return f->form == GLU_PLAIN     ? evaluate<GLU_PLAIN>(f, gate, up, dy)
           : f->form == GLU_SIGMOID ? evaluate<GLU_SIGMOID>(f, gate, up, dy)
                                    : evaluate<GLU_NORMAL>(f, gate, up, dy);
}
