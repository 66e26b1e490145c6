// Quantising to FP8 and MXFP4, and back.
#include "quantize.h"

#include <ATen/ops/randint.h>

#include "common/capability.h"
#include "common/registration.h"
#include "meta.h"

namespace turbofan {
namespace {

tfan_quantize_params params_for(const Tensor &x, tfan_format format, tfan_scaling scaling,
                                bool gemm_scales) {
    return {.x = data_of(x),
            .dtype = dtype_of(x),
            .rows = x.size(0),
            .cols = x.size(1),
            .row_stride = x.stride(0),
            .col_stride = x.stride(1),
            .format = format,
            .scaling = scaling,
            .gemm_scales = gemm_scales};
}

tfan_quantized copy_of(const Tensor &data, const Tensor &scale, int64_t elements_per_byte,
                       bool hadamard) {
    if (!data.defined()) return {};
    return {data_of(data), data_of(scale), data.size(0), data.size(1) * elements_per_byte,
            hadamard};
}

void run_quantizer(const tfan_quantize_params &p, const Tensor &x) {
    Call call(x);
    size_t bytes = 0;
    raise_unless_ok(tfan_quantize_workspace(&p, &call.device, &bytes));
    raise_unless_ok(tfan_quantize(&p, &call.device, call.workspace(bytes)));
}

Fp8Results quantize_fp8_copies(const Tensor &x, std::string_view recipe, at::ScalarType dtype,
                               at::IntArrayRef plain, at::IntArrayRef transposed, bool gemm_scales,
                               const OptionalTensor &given_amax) {
    Fp8Results results =
        quantize_fp8_meta(x, recipe, dtype, plain, transposed, gemm_scales, given_amax);
    const auto &[data, scale, data_t, scale_t, amax] = results;
    tfan_quantize_params p =
        params_for(x, fp8_format_of("dtype", dtype), scaling_named(recipe), gemm_scales);
    p.plain = copy_of(data, scale, 1, false);
    p.transposed = copy_of(data_t, scale_t, 1, false);
    p.amax = static_cast<float *>(data_of(amax));
    p.given_amax = given_amax ? given_amax->const_data_ptr<float>() : nullptr;
    run_quantizer(p, x);
    return results;
}

Mxfp4Results quantize_mxfp4_copies(const Tensor &x, at::IntArrayRef plain,
                                   at::IntArrayRef transposed, bool gemm_scales, bool tiles,
                                   std::string_view scale_rule, bool hadamard, bool hadamard_t,
                                   const OptionalTensor &seed) {
    Mxfp4Results results = quantize_mxfp4_meta(x, plain, transposed, gemm_scales, tiles, scale_rule,
                                               hadamard, hadamard_t, seed);
    const auto &[data, scale, data_t, scale_t] = results;
    tfan_quantize_params p =
        params_for(x, TFAN_E2M1, tiles ? TFAN_PER_TILE : TFAN_PER_BLOCK, gemm_scales);
    p.plain = copy_of(data, scale, 2, hadamard);
    p.transposed = copy_of(data_t, scale_t, 2, hadamard_t);
    p.scale_rule = scale_rule_named(scale_rule);
    p.seed = seed ? seed->const_data_ptr<int64_t>() : nullptr;
    run_quantizer(p, x);
    return results;
}

// ATen cannot copy every narrow dtype, but it can copy their bytes.
Tensor dense(const Tensor &t) {
    if (t.is_contiguous()) return t;
    return (t.element_size() == 1 ? t.view(at::kByte) : t).contiguous();
}

Tensor run_dequantizer(const Tensor &y, const Tensor &data, const Tensor &scale, tfan_format format,
                       tfan_scaling scaling) {
    if (y.numel() == 0) return y;
    const Call call(y);
    const Tensor codes = dense(data), scales = dense(scale);
    const int64_t cols = y.dim() == 0 ? 1 : y.size(-1);
    const tfan_dequantize_params p{data_of(codes), data_of(scales), y.numel() / cols, cols,
                                   format,         scaling,         data_of(y),       dtype_of(y)};
    raise_unless_ok(tfan_dequantize(&p, &call.device));
    return y;
}

Tensor widen_fp8(const Tensor &data, const Tensor &scale, std::string_view recipe,
                 at::ScalarType dtype) {
    const Tensor y = dequantize_fp8_meta(data, scale, recipe, dtype);
    return run_dequantizer(y, data, scale, fp8_format_of("data", data.scalar_type()),
                           scaling_named(recipe));
}

Tensor widen_mxfp4(const Tensor &data, const Tensor &scale, at::ScalarType dtype) {
    return run_dequantizer(dequantize_mxfp4_meta(data, scale, dtype), data, scale, TFAN_E2M1,
                           TFAN_PER_BLOCK);
}

// ---- The public quantisers, which take any rank.

Tensor with_rows_of(const Tensor &x, const Tensor &matrix) {
    if (x.dim() == 2 || matrix.dim() == 0) return matrix;
    c10::SymDimVector shape(x.sym_sizes().begin(), x.sym_sizes().end());
    if (!shape.empty()) shape.back() = matrix.sym_size(1);
    return matrix.view_symint(shape);
}

std::vector<Tensor> public_results(const Tensor &x, const Quantized &q) {
    std::vector<Tensor> results{with_rows_of(x, q.data), with_rows_of(x, q.scale)};
    if (q.data_t.defined()) results.insert(results.end(), {q.data_t, q.scale_t});
    return results;
}

std::vector<Tensor> quantize_fp8(const Tensor &x, std::string_view recipe, OptionalDtype dtype,
                                 bool with_transpose) {
    check_floating("x", x, "x", x);
    check_fp8_rank("x", x, scaling_named(recipe));
    if (with_transpose) check_matrix("x", x, "for with_transpose");
    const std::array<int64_t, 2> unpadded{1, 1};
    return public_results(x, dispatch_quantize_fp8(as_matrix(x), recipe,
                                                   dtype.value_or(fp8_dtype(x, false)), unpadded,
                                                   with_transpose ? unpadded : LEFT_OUT, false));
}

std::vector<Tensor> quantize_mxfp4(const Tensor &x, bool tiles, std::string_view scale_rule,
                                   bool hadamard, bool stochastic_rounding, bool with_transpose,
                                   bool hadamard_transpose) {
    check_floating("x", x, "x", x);
    check_has_rows("x", x);
    if (tiles) check_matrix("x", x, "for tiles");
    if (with_transpose) check_matrix("x", x, "for with_transpose");
    TORCH_CHECK_VALUE(with_transpose || !hadamard_transpose,
                      "hadamard_transpose is True; it needs with_transpose=True");
    const std::array<int64_t, 2> whole_blocks{1, MXFP4_BLOCK};
    const OptionalTensor seed = if_defined(stochastic_rounding ? draw_rounding_seed(x) : Tensor());
    return public_results(x, dispatch_quantize_mxfp4(as_matrix(x), whole_blocks,
                                                     with_transpose ? whole_blocks : LEFT_OUT,
                                                     false, tiles, scale_rule, hadamard,
                                                     hadamard_transpose, seed));
}

Tensor dequantize_fp8(const Tensor &data, const Tensor &scale, std::string_view recipe,
                      OptionalDtype dtype) {
    return dispatch_dequantize_fp8(data, scale, recipe, dtype.value_or(at::kFloat));
}

Tensor dequantize_mxfp4(const Tensor &data, const Tensor &scale, OptionalDtype dtype) {
    return dispatch_dequantize_mxfp4(data, scale, dtype.value_or(at::kBFloat16));
}

// Results never require a gradient, like those of a cast to integers.
template <auto Kernel, auto Meta>
void implement_constant(torch::Library &library, const char *name) {
    implement_adapted<Kernel, Meta>(library, name);
    library.impl(
        name, torch::dispatch(c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough()));
}

TORCH_LIBRARY_FRAGMENT(turbofan, library) {
    define(library, "_quantize_fp8(Tensor x, str recipe, int dtype, int[] plain, "
                    "int[] transposed, bool gemm_scales, Tensor? amax=None) -> (Tensor? data, "
                    "Tensor? scale, Tensor? data_t, Tensor? scale_t, Tensor? measured_amax)");
    implement_constant<quantize_fp8_copies, quantize_fp8_meta>(library, "_quantize_fp8");

    define(library,
           "_quantize_mxfp4(Tensor x, int[] plain, int[] transposed, bool gemm_scales, "
           "bool tiles, str scale_rule, bool hadamard, bool hadamard_t, Tensor? seed=None) "
           "-> (Tensor? data, Tensor? scale, Tensor? data_t, Tensor? scale_t)");
    implement_constant<quantize_mxfp4_copies, quantize_mxfp4_meta>(library, "_quantize_mxfp4");

    define(library, "_dequantize_fp8(Tensor data, Tensor scale, str recipe, int dtype) -> Tensor");
    implement_constant<widen_fp8, dequantize_fp8_meta>(library, "_dequantize_fp8");

    define(library, "_dequantize_mxfp4(Tensor data, Tensor scale, int dtype) -> Tensor");
    implement_constant<widen_mxfp4, dequantize_mxfp4_meta>(library, "_dequantize_mxfp4");

    define(library, "dequantize_fp8(Tensor data, Tensor scale, str recipe='tensorwise', *, "
                    "ScalarType? dtype=None) -> Tensor");
    library.impl("dequantize_fp8", TORCH_FN(dequantize_fp8));

    define(library,
           "dequantize_mxfp4(Tensor data, Tensor scale, *, ScalarType? dtype=None) -> Tensor");
    library.impl("dequantize_mxfp4", TORCH_FN(dequantize_mxfp4));

    define(library, "quantize_fp8(Tensor x, str recipe='tensorwise', ScalarType? dtype=None, *, "
                    "bool with_transpose=False) -> Tensor[]");
    library.impl("quantize_fp8", torch::dispatch(c10::DispatchKey::CompositeImplicitAutograd,
                                                 TORCH_FN(quantize_fp8)));

    define(library, "quantize_mxfp4(Tensor x, *, bool tiles=False, str scale_rule='even', "
                    "bool hadamard=False, bool stochastic_rounding=False, "
                    "bool with_transpose=False, bool hadamard_transpose=False) -> Tensor[]");
    library.impl("quantize_mxfp4", torch::dispatch(c10::DispatchKey::CompositeImplicitAutograd,
                                                   TORCH_FN(quantize_mxfp4)));
}

} // namespace

Quantized dispatch_quantize_fp8(const Tensor &x, std::string_view recipe, at::ScalarType dtype,
                                at::IntArrayRef plain, at::IntArrayRef transposed, bool gemm_scales,
                                const OptionalTensor &amax) {
    auto [data, scale, data_t, scale_t, measured] =
        Adapted<quantize_fp8_copies>{"turbofan::_quantize_fp8"}.call(x, recipe, dtype, plain,
                                                                     transposed, gemm_scales, amax);
    return {data, scale, data_t, scale_t, measured};
}

Quantized dispatch_quantize_mxfp4(const Tensor &x, at::IntArrayRef plain,
                                  at::IntArrayRef transposed, bool gemm_scales, bool tiles,
                                  std::string_view scale_rule, bool hadamard, bool hadamard_t,
                                  const OptionalTensor &seed) {
    auto [data, scale, data_t, scale_t] =
        Adapted<quantize_mxfp4_copies>{"turbofan::_quantize_mxfp4"}.call(
            x, plain, transposed, gemm_scales, tiles, scale_rule, hadamard, hadamard_t, seed);
    return {data, scale, data_t, scale_t, {}};
}

Tensor draw_rounding_seed(const Tensor &x) {
    return at::randint(std::numeric_limits<int64_t>::max(), {}, x.options().dtype(at::kLong));
}

Tensor dispatch_dequantize_fp8(const Tensor &data, const Tensor &scale, std::string_view recipe,
                               at::ScalarType dtype) {
    return Adapted<widen_fp8>{"turbofan::_dequantize_fp8"}.call(data, scale, recipe, dtype);
}

Tensor dispatch_dequantize_mxfp4(const Tensor &data, const Tensor &scale, at::ScalarType dtype) {
    return Adapted<widen_mxfp4>{"turbofan::_dequantize_mxfp4"}.call(data, scale, dtype);
}

} // namespace turbofan
