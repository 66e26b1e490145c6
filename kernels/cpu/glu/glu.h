#pragma once

#include "shared/glu.h"

static inline glu_results glu_element(const glu_formula *f, float gate, float up, float dy) {
    const float g = clamped_gate(f->form, f, gate), power = exp2f(glu_exponent(f->form, f, g));
    const activated a = activate(f->form, f, g, power, 1 / glu_divisor(f->form, g, power));
    return glu_results_of(f->form, f, a, gate, up, dy);
}

void glu_cpu(const glu_job *job, const tfan_device *device);
