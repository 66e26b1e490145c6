/* A kernel's side of fp8_gate.h. */
#pragma once

#include "fp8_gate.h"
#include "gpu/vendor.h"

/* The whole warp makes the call, after pdl_wait. All warps of a grid get the same answer. */
DEVICE_FN bool is_closed(const fp8_gate *gate) {
    if (!gate->heads) return false;
    bool fits = true;
#pragma unroll 1
    for (int first = 0; first < gate->count; first += LANES)
        fits &=
            fits_fp8_cores(gate->heads[min(first + lane_index(), gate->count - 1)], gate->scale);
    return any_lane(!fits) != gate->is_fallback;
}
