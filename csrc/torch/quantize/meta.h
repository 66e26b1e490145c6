// The quantisers' checks and allocations, which also serve as their Meta kernels.
#pragma once

#include <ATen/ops/empty_strided.h>

#include "common/rows.h"

namespace turbofan {

using Fp8Results = std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor>;
using Mxfp4Results = std::tuple<Tensor, Tensor, Tensor, Tensor>;
using OptionalDtype = std::optional<at::ScalarType>;

constexpr int64_t FP8_BLOCK = 128, MXFP4_BLOCK = 32;

inline tfan_scaling scaling_named(std::string_view recipe) {
    if (recipe == "tensorwise") return TFAN_PER_TENSOR;
    if (recipe == "rowwise") return TFAN_PER_ROW;
    if (recipe == "blockwise") return TFAN_PER_BLOCK;
    TORCH_CHECK_VALUE(recipe == "blockwise_2d", "recipe is '", recipe,
                      "'; it must be 'tensorwise', 'rowwise', 'blockwise' or 'blockwise_2d'");
    return TFAN_PER_TILE;
}

inline tfan_scale_rule scale_rule_named(std::string_view rule) {
    if (rule == "even") return TFAN_SCALE_EVEN;
    if (rule == "floor") return TFAN_SCALE_FLOOR;
    TORCH_CHECK_VALUE(rule == "ceil", "scale_rule is '", rule,
                      "'; it must be 'even', 'floor' or 'ceil'");
    return TFAN_SCALE_CEIL;
}

inline tfan_format fp8_format_of(const char *name, at::ScalarType type) {
    if (type == at::kFloat8_e4m3fn) return TFAN_E4M3;
    if (type == at::kFloat8_e5m2) return TFAN_E5M2;
    if (type == at::kFloat8_e4m3fnuz) return TFAN_E4M3_FNUZ;
    TORCH_CHECK_TYPE(type == at::kFloat8_e5m2fnuz, name, " is ", dtype_name(type),
                     "; it must be float8_e4m3fn, float8_e5m2, float8_e4m3fnuz or float8_e5m2fnuz");
    return TFAN_E5M2_FNUZ;
}

inline c10::SymInt block_count(const c10::SymInt &size, int64_t block) {
    return block == 1 ? size : (size + (block - 1)) / block;
}

inline void check_matrix(const char *name, const Tensor &t, const char *reason) {
    TORCH_CHECK_VALUE(t.dim() == 2, name, " has shape ", t.sym_sizes(),
                      "; it must have two dimensions ", reason);
}

inline void check_scalar(const char *name, const Tensor &t, at::ScalarType type, const Tensor &x) {
    check_on_device(name, t, "x", x);
    TORCH_CHECK_TYPE(t.scalar_type() == type, name, " is ", dtype_name(t.scalar_type()),
                     "; it must be ", dtype_name(type));
    TORCH_CHECK_VALUE(t.sym_numel() == 1, name, " has shape ", t.sym_sizes(),
                      "; it must have one element");
}

inline c10::SymDimVector fp8_scale_shape(tfan_scaling scaling, c10::SymIntArrayRef data_shape) {
    if (scaling == TFAN_PER_TENSOR) return {};
    c10::SymDimVector shape(data_shape.begin(), data_shape.end());
    shape.back() = scaling == TFAN_PER_ROW ? 1 : block_count(shape.back(), FP8_BLOCK);
    if (scaling == TFAN_PER_TILE) shape[0] = block_count(shape[0], FP8_BLOCK);
    return shape;
}

// For calls that a graph can hold, since AOTInductor turns an empty list into None.
constexpr std::array<int64_t, 2> LEFT_OUT{0, 0};

inline bool is_left_out(at::IntArrayRef multiples) {
    return multiples.empty() || multiples.equals(LEFT_OUT);
}

using CopyShape = std::array<c10::SymInt, 2>;

inline CopyShape padded_shape(const Tensor &x, at::IntArrayRef multiples, bool transposed) {
    TORCH_CHECK_VALUE(multiples.size() == 2 && multiples[0] > 0 && multiples[1] > 0,
                      transposed ? "transposed" : "plain", " is ", multiples,
                      "; it must be two positive multiples, or empty or [0, 0] for no copy");
    return {block_count(x.sym_size(transposed ? 1 : 0), multiples[0]) * multiples[0],
            block_count(x.sym_size(transposed ? 0 : 1), multiples[1]) * multiples[1]};
}

inline Fp8Results quantize_fp8_meta(const Tensor &x, std::string_view recipe, at::ScalarType dtype,
                                    at::IntArrayRef plain, at::IntArrayRef transposed,
                                    bool gemm_scales, const OptionalTensor &amax) {
    check_floating("x", x, "x", x);
    check_matrix("x", x, "here");
    const tfan_scaling scaling = scaling_named(recipe);
    fp8_format_of("dtype", dtype);
    TORCH_CHECK_VALUE(!amax || scaling == TFAN_PER_TENSOR, "amax is given with recipe '", recipe,
                      "'; only 'tensorwise' takes one");
    if (amax) check_scalar("amax", *amax, at::kFloat, x);

    const at::TensorOptions floats = x.options().dtype(at::kFloat);
    const auto allocate = [&](at::IntArrayRef multiples, bool is_transposed) {
        if (is_left_out(multiples)) return std::pair<Tensor, Tensor>();
        const CopyShape shape = padded_shape(x, multiples, is_transposed);
        c10::SymDimVector scales = fp8_scale_shape(scaling, shape);
        if (gemm_scales && scaling == TFAN_PER_TILE) scales[1] = block_count(scales[1], 4) * 4;
        return std::pair(at::empty_symint(shape, x.options().dtype(dtype)),
                         gemm_scales && scaling == TFAN_PER_BLOCK
                             ? at::empty_strided_symint(scales, {1, shape[0]}, floats)
                             : at::empty_symint(scales, floats));
    };
    auto [data, scale] = allocate(plain, false);
    auto [data_t, scale_t] = allocate(transposed, true);
    return {data, scale, data_t, scale_t,
            scaling == TFAN_PER_TENSOR ? at::empty({}, floats) : Tensor()};
}

inline Mxfp4Results quantize_mxfp4_meta(const Tensor &x, at::IntArrayRef plain,
                                        at::IntArrayRef transposed, bool gemm_scales, bool tiles,
                                        std::string_view scale_rule, bool hadamard, bool hadamard_t,
                                        const OptionalTensor &seed) {
    check_floating("x", x, "x", x);
    check_matrix("x", x, "here");
    scale_rule_named(scale_rule);
    TORCH_CHECK_VALUE(!tiles || !(hadamard || hadamard_t),
                      "tiles is True with a Hadamard transform; only 1 x 32 blocks have one");
    TORCH_CHECK_VALUE(!(hadamard && is_left_out(plain)) && !(hadamard_t && is_left_out(transposed)),
                      "a Hadamard transform is asked for a copy that is left out");
    if (seed) check_scalar("seed", *seed, at::kLong, x);

    const at::TensorOptions bytes = x.options().dtype(at::kByte);
    const auto allocate = [&](at::IntArrayRef multiples, bool is_transposed) {
        if (is_left_out(multiples)) return std::pair<Tensor, Tensor>();
        const auto [rows, cols] = padded_shape(x, multiples, is_transposed);
        TORCH_CHECK_VALUE(gemm_scales ? multiples[0] % 128 == 0 && multiples[1] % 128 == 0
                                      : multiples[1] % MXFP4_BLOCK == 0,
                          is_transposed ? "transposed" : "plain", " is ", multiples,
                          "; MXFP4 needs columns in 32s, and with gemm_scales both in 128s");
        return std::pair(at::empty_symint({rows, cols / 2}, bytes),
                         at::empty_symint({rows, cols / MXFP4_BLOCK}, bytes));
    };
    auto [data, scale] = allocate(plain, false);
    auto [data_t, scale_t] = allocate(transposed, true);
    return {data, scale, data_t, scale_t};
}

inline Tensor empty_dequantized(c10::SymIntArrayRef shape, const Tensor &data,
                                at::ScalarType dtype) {
    TORCH_CHECK_TYPE(dtype == at::kFloat || dtype == at::kBFloat16 || dtype == at::kHalf,
                     "dtype is ", dtype_name(dtype), "; it must be float32, bfloat16 or float16");
    return at::empty_symint(shape, data.options().dtype(dtype));
}

inline void check_fp8_rank(const char *name, const Tensor &t, tfan_scaling scaling) {
    if (scaling == TFAN_PER_TILE) check_matrix(name, t, "for recipe 'blockwise_2d'");
    if (scaling != TFAN_PER_TENSOR) check_has_rows(name, t);
}

inline Tensor dequantize_fp8_meta(const Tensor &data, const Tensor &scale, std::string_view recipe,
                                  at::ScalarType dtype) {
    check_on_device("data", data, "data", data);
    fp8_format_of("data", data.scalar_type());
    check_on_device("scale", scale, "data", data);
    TORCH_CHECK_TYPE(scale.scalar_type() == at::kFloat, "scale is ",
                     dtype_name(scale.scalar_type()), "; it must be torch.float32");
    const tfan_scaling scaling = scaling_named(recipe);
    check_fp8_rank("data", data, scaling);
    check_shape("scale", scale, fp8_scale_shape(scaling, data.sym_sizes()),
                "for this data and recipe");
    return empty_dequantized(data.sym_sizes(), data, dtype);
}

inline void check_bytes(const char *name, const Tensor &t, at::ScalarType alias,
                        const Tensor &data) {
    check_on_device(name, t, "data", data);
    TORCH_CHECK_TYPE(t.scalar_type() == at::kByte || t.scalar_type() == alias, name, " is ",
                     dtype_name(t.scalar_type()), "; it must be torch.uint8 or ",
                     dtype_name(alias));
}

inline Tensor dequantize_mxfp4_meta(const Tensor &data, const Tensor &scale, at::ScalarType dtype) {
    check_bytes("data", data, at::kFloat4_e2m1fn_x2, data);
    check_bytes("scale", scale, at::kFloat8_e8m0fnu, data);
    check_has_rows("data", data);
    c10::SymDimVector shape(data.sym_sizes().begin(), data.sym_sizes().end());
    const c10::SymInt bytes = shape.back();
    TORCH_CHECK_VALUE((bytes % (MXFP4_BLOCK / 2)).sym_eq(0).expect_true(__FILE__, __LINE__),
                      "data has shape ", data.sym_sizes(),
                      "; its last dimension must be a multiple of 16 bytes");
    shape.back() = bytes / (MXFP4_BLOCK / 2);
    check_shape("scale", scale, shape, "one for each 16 bytes of data");
    shape.back() = bytes * 2;
    return empty_dequantized(shape, data, dtype);
}

} // namespace turbofan
