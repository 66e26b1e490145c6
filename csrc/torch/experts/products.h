// The C API's grouped quantiser and products, for the kernels of passes.cpp.
#pragma once

#include "experts.h"

namespace turbofan::experts {

struct Groups {
    Tensor offsets; // undefined for one group of all rows
    c10::SymInt rows;

    [[nodiscard]] c10::SymInt count() const {
        return offsets.defined() ? offsets.sym_size(0) - 1 : c10::SymInt(1);
    }

    [[nodiscard]] tfan_groups params() const {
        return {static_cast<const int32_t *>(data_of(offsets)), count().expect_int()};
    }
};

// ---- copies.cpp

// The sizes of a copy's data and of its scales.
struct CopyShape {
    c10::SymDimVector data{}, scales{};
};

// The copies of one matrix, or of a stack, as tfan_grouped_fp8 lays them out.
struct Copies {
    QuantizedLayout layout;
    CopyShape plain{}, transposed{};

    static Copies of_rows(const QuantizedLayout &layout, const Groups &groups,
                          const c10::SymInt &cols);
    static Copies of_stack(const QuantizedLayout &layout, c10::SymIntArrayRef sizes);

    // Both are for the device of `like`. The second checks an operator's arguments.
    [[nodiscard]] Quantized empty(const Tensor &like) const;
    [[nodiscard]] Quantized given(const QuantizedCopy &plain_copy,
                                  const QuantizedCopy &transposed_copy, const Tensor &like) const;
};

// The rest is for real kernels.
tfan_grouped_fp8 params_of(const Quantized &copies);
Quantized quantize_rows(const Rows &x, const Groups &groups, const QuantizedLayout &layout);
Quantized quantize_stack(const Tensor &weight, const QuantizedLayout &layout);

// ---- products.cpp

// row_weights * glu(h)
struct Gate {
    glu::Options glu;
    Tensor h, row_weights;
};

// A layer's products. They quantise any factor that comes without the copy that they need.
struct Products {
    Groups groups;
    Precision precision;

    // a b^T + bias, where b is a stack. With `b` empty, no factor is read and the product is 0.
    struct Operands {
        Rows a;
        Role role; // a's
        Quantized b{};
        Tensor bias{};
    };

    void multiply(const Operands &operands, const Tensor &c, bool zeros_rest) const;
    void multiply_and_gate(const Operands &operands, const glu::Options &glu, const Tensor &h,
                           const Rows &y, tfan_dtype dtype) const;
    void multiply_and_ungate(const Operands &operands, const Gate &gate, const Rows &dh,
                             const Tensor &drow_weights, const Rows &weighted_y) const;

    // dweight[g] = dy[g]^T x[g], or that is added to it. It is dense, and may be transposed.
    void weight_gradient(const Rows &dy, const Rows &x, const Tensor &dweight,
                         bool accumulates) const;

    // `x`, gathered in advance if that pays in 16-bit products of `n` columns.
    [[nodiscard]] Rows ready_for(const Rows &x, int64_t n) const;

    // Whether a product of `n` columns gathers from the FP8 copy of the rows that `x` comes from.
    // That slows it by up to a tenth, which in a wide one is more than a gathered copy costs.
    [[nodiscard]] bool gathers_copy(const Rows &x, int64_t n) const {
        return x.tokens.defined() && precision.recipe.scaling != TFAN_PER_TENSOR && n < 2048;
    }
};

} // namespace turbofan::experts
