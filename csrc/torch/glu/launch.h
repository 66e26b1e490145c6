// From a gated linear unit's tensors to the C API.
#pragma once

#include "glu.h"

namespace turbofan::glu {

struct Inputs {
    Tensor gate, up; // without `up`, `gate` has packed rows
    Tensor bias;
    Options options;
};

// These take the params with their results set. They copy any input that the kernels cannot read.
void run(Inputs inputs, tfan_glu_fwd_params p);
void run(Inputs inputs, Tensor dy, tfan_glu_bwd_params p);

} // namespace turbofan::glu
