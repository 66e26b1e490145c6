// Linear layers and what lies between them, as one autograd function. Stages in brackets may be
// absent:
//
//   x -> [projection] -> [add the residual] -> [norm] -> first -> [GLU -> second] -> [add the
//   stream]
//
// The stream is what enters the norm. With no norm it is the residual, which then goes around the
// layers, or else x. The norm and GLU write the next layer's operand as its recipe wants it, and in
// the backward the previous layer's.
#pragma once

#include "glu/glu.h"
#include "linear.h"
#include "norm/norm.h"

namespace turbofan::linear {

enum Stage : uint8_t { PROJECTION, FIRST, SECOND, STAGES };

struct Layer {
    Tensor weight{}; // undefined in a stage that is absent
    OptionalTensor bias{};
    Settings settings{};
};

// Weights or biases as one: for each group in turn, that group's share of each part's rows.
struct Stack {
    std::vector<Tensor> parts;
    int64_t groups = 1;

    [[nodiscard]] Tensor joined(at::ScalarType dtype) const;
};

struct Chain {
    Tensor x;
    std::array<Layer, STAGES> layers{};
    OptionalTensor residual{}; // needs a norm or adds_stream; a projection needs it and a norm
    OptionalTensor gain{}, shift{};
    norm::Options norm{}; // applies if there is a gain
    glu::Options glu{};   // applies if there is a second layer
    bool adds_stream = false;
    // As a second result, whose gradient the norm's backward adds. Not with a projection.
    bool returns_stream = false;
    // What the first layer's weight was joined from, if it was. The backward joins it again, so
    // that no copy of a parameter waits for it.
    Stack first_stack{};

    [[nodiscard]] bool has(Stage stage) const { return layers[stage].weight.defined(); }
};

// The result, and the stream if that is asked for.
variable_list apply_chain(const Chain &chain);

} // namespace turbofan::linear
