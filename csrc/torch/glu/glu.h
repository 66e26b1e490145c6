// Gated linear units over packed rows, for operators that feed their results to a linear layer.
#pragma once

#include "common/quantized.h"
#include "common/registration.h"

namespace turbofan::glu {

// tfan_glu_options has their meaning.
struct Options {
    tfan_activation activation = TFAN_SILU;
    double alpha = 1;
    std::optional<double> limit{};
    double offset = 0;
    bool interleaved = false; // the gate is h's even columns, and not its first half

    static Options parse(std::string_view activation, double alpha, std::optional<double> limit,
                         double offset, bool interleaved = false);

    [[nodiscard]] tfan_glu_options params() const;

    // Under saved_data["glu"].
    void save(AutogradContext *ctx) const;
    static Options restore(AutogradContext *ctx);
};

// A private schema has the options as `int activation, float alpha, float? limit, float offset`.
// This checks them.
Options options_of(int64_t activation, double alpha, std::optional<double> limit, double offset,
                   bool interleaved = false);

struct Gradients {
    Operand dh;
    Tensor dbias;
};

// h is [..., 2n], the bias [2n] in h's dtype, and dy [..., n]. A request with no copies gets the
// original. Both can be traced, and a derivative through either raises. An h that
// is spent has no later reader, so that dh may take its place.
Operand produce(const Tensor &h, const OptionalTensor &bias, const Options &options,
                const Request &request);
Gradients produce_backward(const Tensor &dy, const Tensor &h, const OptionalTensor &bias,
                           const Options &options, const Request &request, bool wants_dbias,
                           bool h_is_spent = false);

} // namespace turbofan::glu
