// How each recipe quantises the operands of a linear layer's three products:
//
//   y = x weight^T,  dx = dy (weight^T)^T,  dweight = dy^T (x^T)^T
//
// A factor's scales run along its rows, which the product sums over. So each operand is quantised
// twice from the original, as it is and transposed, and the quantisers do both in one pass.
#pragma once

#include "gemm.h"

namespace turbofan {

struct Recipe {
    std::string_view name;
    std::string_view activations, weights; // their scaling; gradients scale as activations do
    std::array<int64_t, 2> padding;        // of a factor's rows and of its contraction
};

constexpr Recipe RECIPES[] = {
    {"tensorwise", "tensorwise", "tensorwise", {16, 16}},
    {"rowwise", "rowwise", "rowwise", {16, 16}},
    {"blockwise", "blockwise", "blockwise_2d", {16, 128}},
    {"mxfp4", "mxfp4", "mxfp4", {32, 128}},
};

inline const Recipe *find_recipe(std::string_view name) {
    for (const Recipe &recipe : RECIPES)
        if (recipe.name == name) return &recipe;
    return nullptr;
}

enum class Role : uint8_t { INPUT, WEIGHT, GRADIENT };

struct Copies {
    bool plain, transposed;
};

struct Factors {
    Factor plain, transposed;
    Tensor amax; // tensorwise only
};

// `e5m2` and `amax` are for FP8, and `seed` for MXFP4.
struct Rounding {
    bool e5m2 = false;
    OptionalTensor amax, seed;
};

inline std::string_view scaling_of(const Recipe &recipe, Role role) {
    return role == Role::WEIGHT ? recipe.weights : recipe.activations;
}

// Data and scale of each copy, and the amax.
using OperandResults = std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor>;

// Also its own Meta kernel. The data leave as bytes, so that compiled graphs and saved tensors are
// the same whichever FP8 types the device has, and since opcheck cannot compare FP8 tensors.
inline OperandResults quantize_operand(const Tensor &t, std::string_view recipe_name, int64_t role,
                                       bool wants_plain, bool wants_transposed, bool e5m2,
                                       const OptionalTensor &amax, const OptionalTensor &seed) {
    const at::AutoDispatchBelowADInplaceOrView untracked_views;
    const Recipe *recipe = find_recipe(recipe_name);
    TORCH_CHECK_VALUE(recipe != nullptr, "there is no recipe '", recipe_name, "'");
    const std::string_view scaling = scaling_of(*recipe, static_cast<Role>(role));
    const at::IntArrayRef padding = recipe->padding, none;
    const at::IntArrayRef plain = wants_plain ? padding : none,
                          transposed = wants_transposed ? padding : none;
    // In MXFP4, weights have 32 x 32 tiles. Both factors of dweight are rotated, which cancels.
    const bool is_weight = static_cast<Role>(role) == Role::WEIGHT;
    const Quantized q =
        scaling == "mxfp4"
            ? dispatch_quantize_mxfp4(t, plain, transposed, false, is_weight, "even", false,
                                      wants_transposed && !is_weight, seed)
            : dispatch_quantize_fp8(t, scaling, fp8_dtype(t, e5m2), plain, transposed, true, amax);
    const auto bytes = [](const Tensor &data) {
        return data.defined() ? data.view(at::kByte) : data;
    };
    return {bytes(q.data), q.scale, bytes(q.data_t), q.scale_t, q.amax};
}

inline Factors as_factors(const OperandResults &results, std::string_view scaling, bool e5m2) {
    const auto &[data, scale, data_t, scale_t, amax] = results;
    return {{data, scale, scaling, e5m2}, {data_t, scale_t, scaling, e5m2}, amax};
}

inline Factors quantize(const Tensor &t, const Recipe &recipe, Role role, Copies wanted,
                        const Rounding &rounding = {}) {
    if (!wanted.plain && !wanted.transposed) return {};
    // A product reads nothing of an empty factor, whose rows would still get a scale each.
    const bool is_empty = TORCH_GUARD_OR_FALSE(t.sym_numel().sym_eq(0));
    const Tensor &source = is_empty ? t.narrow(0, 0, 0).narrow(1, 0, 0) : t;
    return as_factors(Adapted<quantize_operand>{"turbofan::_quantize_operand"}.call(
                          source, recipe.name, static_cast<int64_t>(role), wanted.plain,
                          wanted.transposed, rounding.e5m2, rounding.amax, rounding.seed),
                      scaling_of(recipe, role), rounding.e5m2);
}

inline void define_quantize_operand(torch::Library &library) {
    define(library, "_quantize_operand(Tensor t, str recipe, int role, bool plain, "
                    "bool transposed, bool e5m2, Tensor? amax, Tensor? seed) "
                    "-> (Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)");
    implement_adapted<quantize_operand, quantize_operand>(library, "_quantize_operand");
    refuse_double_backward(library, "_quantize_operand");
}

} // namespace turbofan
