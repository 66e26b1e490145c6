// Quantising to FP8 and MXFP4, and back.
#include <ATen/ops/randint.h>

#include "common/capability.h"
#include "common/registration.h"
#include "common/rows.h"
#include "quantize.h"

namespace turbofan::quantize {
namespace {

void check_matrix(const char *name, const Tensor &t, const char *reason) {
    TORCH_CHECK_VALUE(t.dim() == 2, name, " has shape ", t.sym_sizes(),
                      "; it must have two dimensions ", reason);
}

void check_fp8_rank(const char *name, const Tensor &t, tfan_scaling scaling) {
    if (scaling == TFAN_PER_TILE) check_matrix(name, t, "for recipe 'blockwise_2d'");
    if (scaling != TFAN_PER_TENSOR) check_has_rows(name, t);
}

void check_bytes(const char *name, const Tensor &t, at::ScalarType alias, const Tensor &data) {
    check_on_device(name, t, "data", data);
    TORCH_CHECK_TYPE(t.scalar_type() == at::kByte || t.scalar_type() == alias, name, " is ",
                     dtype_name(t.scalar_type()), "; it must be torch.uint8 or ",
                     dtype_name(alias));
}

Tensor empty_dequantized(const Quantized &x, at::ScalarType dtype) {
    const auto &[data, scales] = x.plain;
    c10::SymDimVector shape(data.sym_sizes());
    if (x.layout.format == TFAN_E2M1) {
        TORCH_CHECK_NOT_IMPLEMENTED(!x.layout.gemm_scales, "only GEMMs read MXFP4's gemm_scales");
        check_bytes("data", data, at::kFloat4_e2m1fn_x2, data);
        check_bytes("scale", scales, at::kFloat8_e8m0fnu, data);
        check_has_rows("data", data);
        TORCH_CHECK_VALUE(holds((shape.back() % (MXFP4_BLOCK / 2)).sym_eq(0)), "data has shape ",
                          data.sym_sizes(), "; its last dimension must be a multiple of 16 bytes");
        shape.back() *= 2;
    } else {
        check_bytes("data", data, storage_dtype(x.layout.format), data);
        check_dtype("scale", scales, at::kFloat, "data", data);
        check_fp8_rank("data", data, x.layout.scaling);
    }
    check_shape("scale", scales, x.layout.scales_shape(shape), "for this data and recipe");
    TORCH_CHECK_TYPE(dtype == at::kFloat || dtype == at::kBFloat16 || dtype == at::kHalf,
                     "dtype is ", dtype_name(dtype), "; it must be float32, bfloat16 or float16");
    return at::empty_symint(shape, data.options().dtype(dtype));
}

// ATen cannot copy every narrow dtype, but it can copy their bytes.
Tensor dense(const Tensor &t) {
    if (t.is_contiguous()) return t;
    return (t.element_size() == 1 ? t.view(at::kByte) : t).contiguous();
}

// ---- The private operators

template <bool IsMeta>
QuantizedResults quantize_kernel(const Tensor &x, at::IntArrayRef layout, int64_t scale_rule,
                                 const OptionalTensor &amax, const OptionalTensor &seed) {
    const Rounding rounding{amax, seed, static_cast<tfan_scale_rule>(scale_rule)};
    const Quantized y = empty_for(x, QuantizedLayout::unpack(layout), rounding);
    if (!IsMeta) write(y.params(), x, rounding);
    return y.results();
}

template <bool IsMeta>
Tensor dequantize_kernel(const Tensor &data, const Tensor &scale, at::IntArrayRef layout,
                         at::ScalarType dtype) {
    const Quantized x{QuantizedLayout::unpack(layout), {data, scale}};
    return IsMeta ? empty_dequantized(x, dtype) : dequantize(x, dtype);
}

constexpr Adapted<quantize_kernel<false>> quantize_op{"turbofan::_quantize"};
constexpr Adapted<dequantize_kernel<false>> dequantize_op{"turbofan::_dequantize"};

// ---- The public operators, which take any rank

Tensor with_rows_of(const Tensor &x, const Tensor &matrix) {
    if (x.dim() == 2 || matrix.dim() == 0) return matrix;
    c10::SymDimVector shape(x.sym_sizes());
    if (!shape.empty()) shape.back() = matrix.sym_size(1);
    return matrix.view_symint(shape);
}

std::vector<Tensor> public_results(const Tensor &x, const QuantizedLayout &layout,
                                   const Rounding &rounding) {
    if (layout.transposed.is_wanted()) check_matrix("x", x, "for with_transpose");
    const auto [data, scales, data_t, scales_t, amax] = quantize_op.call(
        as_matrix(x), layout.packed(), rounding.scale_rule, rounding.amax, rounding.seed);
    std::vector<Tensor> results{with_rows_of(x, data), with_rows_of(x, scales)};
    if (data_t.defined()) results.insert(results.end(), {data_t, scales_t});
    return results;
}

std::vector<Tensor> quantize_fp8(const Tensor &x, std::string_view recipe,
                                 std::optional<at::ScalarType> dtype, bool with_transpose) {
    check_floating("x", x, "x", x);
    const auto scaling = parse_choice<tfan_scaling>("recipe", recipe, FP8_RECIPES);
    check_fp8_rank("x", x, scaling);
    const tfan_format format = fp8_format_of("dtype", dtype.value_or(fp8_dtype(x, false)));
    const CopyLayout unpadded{1, 1};
    return public_results(x, {format, scaling, unpadded, with_transpose ? unpadded : CopyLayout{}},
                          {});
}

std::vector<Tensor> quantize_mxfp4(const Tensor &x, bool tiles, std::string_view scale_rule,
                                   bool hadamard, bool stochastic_rounding, bool with_transpose,
                                   bool hadamard_transpose) {
    check_floating("x", x, "x", x);
    check_has_rows("x", x);
    if (tiles) check_matrix("x", x, "for tiles");
    TORCH_CHECK_VALUE(with_transpose || !hadamard_transpose,
                      "hadamard_transpose is True; it needs with_transpose=True");
    QuantizedLayout layout{
        TFAN_E2M1, tiles ? TFAN_PER_TILE : TFAN_PER_BLOCK, {1, MXFP4_BLOCK, hadamard}};
    if (with_transpose) layout.transposed = {1, MXFP4_BLOCK, hadamard_transpose};
    Rounding rounding{
        .scale_rule = parse_choice<tfan_scale_rule>(
            "scale_rule", scale_rule,
            {{"even", TFAN_SCALE_EVEN}, {"floor", TFAN_SCALE_FLOOR}, {"ceil", TFAN_SCALE_CEIL}})};
    if (stochastic_rounding) rounding.seed = draw_rounding_seed(x);
    return public_results(x, layout, rounding);
}

Tensor dequantize_fp8(const Tensor &data, const Tensor &scale, std::string_view recipe,
                      std::optional<at::ScalarType> dtype) {
    check_on_device("data", data, "data", data);
    const QuantizedLayout layout{fp8_format_of("data", data.scalar_type()),
                                 parse_choice<tfan_scaling>("recipe", recipe, FP8_RECIPES),
                                 {1, 1}};
    return dequantize_op.call(data, scale, layout.packed(), dtype.value_or(at::kFloat));
}

Tensor dequantize_mxfp4(const Tensor &data, const Tensor &scale,
                        std::optional<at::ScalarType> dtype) {
    const QuantizedLayout layout{TFAN_E2M1, TFAN_PER_BLOCK, {1, MXFP4_BLOCK}};
    return dequantize_op.call(data, scale, layout.packed(), dtype.value_or(at::kBFloat16));
}

// Results never require a gradient, like those of a cast to integers.
template <auto Kernel, auto Meta>
void implement_constant(torch::Library &library, const char *name) {
    implement_adapted<Kernel, Meta>(library, name);
    library.impl(
        name, torch::dispatch(c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough()));
}

TORCH_LIBRARY_FRAGMENT(turbofan, library) {
    define(library, "_quantize(Tensor x, int[] layout, int scale_rule=0, Tensor? amax=None, "
                    "Tensor? seed=None) -> (Tensor? data, Tensor? scale, Tensor? data_t, "
                    "Tensor? scale_t, Tensor? measured_amax)");
    implement_constant<quantize_kernel<false>, quantize_kernel<true>>(library, "_quantize");
    define(library, "_dequantize(Tensor data, Tensor scale, int[] layout, int dtype) -> Tensor");
    implement_constant<dequantize_kernel<false>, dequantize_kernel<true>>(library, "_dequantize");

    define(library, "quantize_fp8(Tensor x, str recipe='tensorwise', ScalarType? dtype=None, *, "
                    "bool with_transpose=False) -> Tensor[]");
    library.impl("quantize_fp8", TORCH_FN(quantize_fp8));
    define(library, "quantize_mxfp4(Tensor x, *, bool tiles=False, str scale_rule='even', "
                    "bool hadamard=False, bool stochastic_rounding=False, "
                    "bool with_transpose=False, bool hadamard_transpose=False) -> Tensor[]");
    library.impl("quantize_mxfp4", TORCH_FN(quantize_mxfp4));
    define(library, "dequantize_fp8(Tensor data, Tensor scale, str recipe='tensorwise', *, "
                    "ScalarType? dtype=None) -> Tensor");
    library.impl("dequantize_fp8", TORCH_FN(dequantize_fp8));
    define(library,
           "dequantize_mxfp4(Tensor data, Tensor scale, *, ScalarType? dtype=None) -> Tensor");
    library.impl("dequantize_mxfp4", TORCH_FN(dequantize_mxfp4));
}

} // namespace

Quantized empty_for(const Tensor &x, const QuantizedLayout &layout, const Rounding &rounding) {
    check_floating("x", x, "x", x);
    check_matrix("x", x, "here");
    rounding.check(x);
    return Quantized::empty(layout, x.sym_size(0), x.sym_size(1), x);
}

void write(const tfan_quantized_tensor &y, const Tensor &x, const Rounding &rounding) {
    const auto &[amax, seed, scale_rule] = rounding;
    const tfan_quantize_params p{.x = data_of(x),
                                 .dtype = dtype_of(x),
                                 .rows = x.size(0),
                                 .cols = x.size(1),
                                 .row_stride = x.stride(0),
                                 .col_stride = x.stride(1),
                                 .y = y,
                                 .given_amax = amax ? amax->const_data_ptr<float>() : nullptr,
                                 .scale_rule = scale_rule,
                                 .seed = seed ? seed->const_data_ptr<int64_t>() : nullptr};
    Call call(x);
    size_t bytes = 0;
    raise_unless_ok(tfan_quantize_workspace(&p, &call.device, &bytes));
    raise_unless_ok(tfan_quantize(&p, &call.device, call.workspace(bytes)));
}

Tensor dequantize(const Quantized &x, at::ScalarType dtype) {
    Tensor y = empty_dequantized(x, dtype);
    if (y.numel() == 0) return y;
    const int64_t cols = y.dim() == 0 ? 1 : y.size(-1);
    Tensor scales = x.plain.scales;
    if (x.layout.gemm_scales && x.layout.scaling == TFAN_PER_TILE)
        scales = scales.narrow(1, 0, (cols + FP8_BLOCK - 1) / FP8_BLOCK);
    scales = dense(scales);
    const Tensor data = dense(x.plain.data);
    const Call call(y);
    const tfan_dequantize_params p{data_of(data), data_of(scales),   y.numel() / cols,
                                   cols,          x.stored_format(), x.layout.scaling,
                                   data_of(y),    dtype_of(y)};
    raise_unless_ok(tfan_dequantize(&p, &call.device));
    return y;
}

Tensor draw_rounding_seed(const Tensor &x) {
    return at::randint(std::numeric_limits<int64_t>::max(), {}, x.options().dtype(at::kLong));
}

} // namespace turbofan::quantize
