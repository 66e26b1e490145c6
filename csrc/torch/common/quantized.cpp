#include "quantized.h"

#include <ATen/ops/empty_strided.h>

#include "capability.h"

namespace turbofan {
namespace {

// By tfan_format.
constexpr at::ScalarType STORAGE_DTYPES[] = {at::kFloat8_e4m3fn, at::kFloat8_e5m2,
                                             at::kFloat8_e4m3fnuz, at::kFloat8_e5m2fnuz, at::kByte};

int64_t elements_per_byte(tfan_format format) { return format == TFAN_E2M1 ? 2 : 1; }

c10::SymInt whole_blocks(const c10::SymInt &size, int64_t block) {
    return block == 1 ? size : (size + (block - 1)) / block;
}

CopyLayout unpack_copy(const char *name, at::IntArrayRef packed) {
    const CopyLayout copy{packed[0], packed[1], packed[2] != 0};
    TORCH_CHECK_VALUE(copy.is_wanted() == (copy.cols != 0), name, " is ", packed.slice(0, 2),
                      "; it must be two positive multiples, or [0, 0] for no copy");
    TORCH_CHECK_VALUE(copy.is_wanted() || !copy.hadamard,
                      "a Hadamard transform is asked for a copy that is left out");
    return copy;
}

QuantizedCopy empty_copy(const QuantizedLayout &layout, const CopyLayout &copy,
                         const c10::SymInt &source_rows, const c10::SymInt &source_cols,
                         const Tensor &like) {
    if (!copy.is_wanted()) return {};
    const c10::SymInt rows = whole_blocks(source_rows, copy.rows) * copy.rows,
                      cols = whole_blocks(source_cols, copy.cols) * copy.cols;
    const c10::SymDimVector shape = layout.scales_shape({rows, cols});
    const at::TensorOptions bytes = like.options().dtype(at::kByte),
                            floats = bytes.dtype(at::kFloat);
    if (layout.format == TFAN_E2M1)
        return {at::empty_symint({rows, cols / 2}, bytes), at::empty_symint(shape, bytes)};
    const bool by_columns = layout.gemm_scales && layout.scaling == TFAN_PER_BLOCK;
    return {at::empty_symint({rows, cols},
                             layout.as_bytes ? bytes : bytes.dtype(storage_dtype(layout.format))),
            by_columns ? at::empty_strided_symint(shape, {1, rows}, floats)
                       : at::empty_symint(shape, floats)};
}

void check_one_element(const char *name, const OptionalTensor &t, at::ScalarType type,
                       const Tensor &x) {
    if (!t) return;
    check_dtype(name, *t, type, "x", x);
    TORCH_CHECK_VALUE(t->sym_numel() == 1, name, " has shape ", t->sym_sizes(),
                      "; it must have one element");
}

} // namespace

std::array<int64_t, 10> QuantizedLayout::packed() const {
    return {format,          scaling,         plain.rows,          plain.cols,  plain.hadamard,
            transposed.rows, transposed.cols, transposed.hadamard, gemm_scales, as_bytes};
}

QuantizedLayout QuantizedLayout::unpack(at::IntArrayRef packed) {
    TORCH_CHECK_VALUE(packed.size() == 10, "layout is ", packed, "; it must have 10 numbers");
    const QuantizedLayout layout{static_cast<tfan_format>(packed[0]),
                                 static_cast<tfan_scaling>(packed[1]),
                                 unpack_copy("plain", packed.slice(2, 3)),
                                 unpack_copy("transposed", packed.slice(5, 3)),
                                 packed[8] != 0,
                                 packed[9] != 0};
    // What holds for one block of padding holds for every size.
    const auto smallest = [](const CopyLayout &copy) {
        return tfan_quantized{nullptr, nullptr, copy.rows, copy.cols, copy.hadamard};
    };
    const tfan_quantized_tensor tensor{layout.format, layout.scaling, smallest(layout.plain),
                                       smallest(layout.transposed), layout.gemm_scales};
    raise_unless_ok(tfan_check_quantized(&tensor));
    return layout;
}

c10::SymDimVector QuantizedLayout::scales_shape(c10::SymIntArrayRef shape) const {
    if (scaling == TFAN_PER_TENSOR) return {};
    c10::SymDimVector scales(shape.begin(), shape.end());
    c10::SymInt &across = scales.back();
    if (format == TFAN_E2M1) {
        across = across / MXFP4_BLOCK;
        return scales;
    }
    across = scaling == TFAN_PER_ROW ? 1 : whole_blocks(across, FP8_BLOCK);
    if (scaling == TFAN_PER_TILE) scales[0] = whole_blocks(scales[0], FP8_BLOCK);
    if (scaling == TFAN_PER_TILE && gemm_scales) across = whole_blocks(across, 4) * 4;
    return scales;
}

Quantized Quantized::empty(const QuantizedLayout &layout, const c10::SymInt &rows,
                           const c10::SymInt &cols, const Tensor &like) {
    const bool has_amax = layout.scaling == TFAN_PER_TENSOR;
    return {layout, empty_copy(layout, layout.plain, rows, cols, like),
            empty_copy(layout, layout.transposed, cols, rows, like),
            has_amax ? at::empty({}, like.options().dtype(at::kFloat)) : Tensor()};
}

Quantized Quantized::from_results(const QuantizedLayout &layout, QuantizedResults results) {
    Quantized q{layout};
    std::tie(q.plain.data, q.plain.scales, q.transposed.data, q.transposed.scales, q.amax) =
        std::move(results);
    return q;
}

QuantizedResults Quantized::results() const {
    return {plain.data, plain.scales, transposed.data, transposed.scales, amax};
}

Quantized Quantized::t() const {
    Quantized exchanged{layout, transposed, plain, amax};
    std::swap(exchanged.layout.plain, exchanged.layout.transposed);
    return exchanged;
}

tfan_format Quantized::stored_format() const {
    if (!layout.as_bytes || layout.format == TFAN_E2M1) return layout.format;
    const Tensor &data = layout.plain.is_wanted() ? plain.data : transposed.data;
    return fp8_format_of("data", fp8_dtype(data, layout.format == TFAN_E5M2));
}

tfan_quantized_tensor Quantized::params() const {
    const auto describe = [&](const QuantizedCopy &copy, const CopyLayout &asked) {
        if (!asked.is_wanted()) return tfan_quantized{};
        return tfan_quantized{data_of(copy.data), data_of(copy.scales), copy.data.size(0),
                              copy.data.size(1) * elements_per_byte(layout.format), asked.hadamard};
    };
    return {stored_format(),
            layout.scaling,
            describe(plain, layout.plain),
            describe(transposed, layout.transposed),
            layout.gemm_scales,
            static_cast<float *>(data_of(amax))};
}

void Rounding::check(const Tensor &x) const {
    check_one_element("amax", amax, at::kFloat, x);
    check_one_element("seed", seed, at::kLong, x);
}

Quantized empty_produced(at::IntArrayRef layout, const Rounding &rounding, const c10::SymInt &rows,
                         const c10::SymInt &cols, const Tensor &like) {
    const QuantizedLayout asked = QuantizedLayout::unpack(layout);
    rounding.check(like);
    return asked.has_copies() ? Quantized::empty(asked, rows, cols, like) : Quantized{asked};
}

tfan_quantize_request request_params(const Quantized &y, const Rounding &rounding) {
    if (!y.layout.has_copies()) return {};
    const auto &[amax, seed, scale_rule] = rounding;
    return {y.params(), amax ? amax->const_data_ptr<float>() : nullptr, scale_rule,
            seed ? seed->const_data_ptr<int64_t>() : nullptr};
}

tfan_format fp8_format_of(const char *name, at::ScalarType type) {
    for (const tfan_format format : {TFAN_E4M3, TFAN_E5M2, TFAN_E4M3_FNUZ, TFAN_E5M2_FNUZ})
        if (storage_dtype(format) == type) return format;
    TORCH_CHECK_TYPE(false, name, " is ", dtype_name(type),
                     "; it must be float8_e4m3fn, float8_e5m2, float8_e4m3fnuz or float8_e5m2fnuz");
}

at::ScalarType storage_dtype(tfan_format format) { return STORAGE_DTYPES[format]; }

c10::SymInt row_count(const Tensor &x) {
    c10::SymInt rows = 1;
    for (int64_t dim = 0; dim + 1 < x.dim(); dim++) rows *= x.sym_size(dim);
    return rows;
}

Tensor as_matrix(const Tensor &x) {
    if (x.dim() == 2) return x;
    return x.reshape_symint({row_count(x), x.dim() == 0 ? c10::SymInt(1) : x.sym_size(-1)});
}

} // namespace turbofan
