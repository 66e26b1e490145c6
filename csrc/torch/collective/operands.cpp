// The fused collectives' operands and results, which may be FP8.
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/zeros.h>

#include "collective.h"
#include "common/capability.h"
#include "common/rows.h"
#include "quantize/quantize.h"

namespace turbofan::collective {
namespace {

// GEMMs read block scales in columns of a multiple of 4.
QuantizedLayout block_layout(at::ScalarType fp8) {
    return {.format = fp8_format_of("fp8", fp8),
            .scaling = TFAN_PER_BLOCK,
            .plain = {4, 1},
            .gemm_scales = true};
}

// The padding stays in memory, behind the result. A Meta kernel's results are not views.
Tensor without_padding(const Tensor &t, const c10::SymInt &rows) {
    if (!t.is_meta()) return t.narrow_symint(0, 0, rows);
    return at::empty_strided_symint({rows, t.sym_size(1)}, t.sym_strides(), t.options());
}

tfan_quantized_tensor with_padding(const NormResult &y) {
    tfan_quantized_tensor padded =
        Quantized{block_layout(y.data.scalar_type()), {y.data, y.scale}}.params();
    padded.plain.rows = y.scale.stride(1);
    return padded;
}

} // namespace

void check_tokens(const char *name, const Tensor &t) {
    check_floating(name, t, name, t);
    TORCH_CHECK_VALUE(t.dim() == 2, name, " has shape ", t.sym_sizes(),
                      "; it must have two dimensions: tokens and features");
}

Tensor empty_matrix(const c10::SymInt &rows, const c10::SymInt &cols, const Tensor &like) {
    return at::empty_symint({rows, cols}, like.options());
}

Tensor or_zeros(const Tensor &gradient, const c10::SymInt &rows, const c10::SymInt &cols,
                const at::TensorOptions &options) {
    return gradient.defined() ? gradient : at::zeros_symint({rows, cols}, options);
}

tfan_rows AlignedOperands::rows(const Tensor &matrix) {
    if (!matrix.defined()) return {};
    const Tensor &t = aligned(matrix);
    return {data_of(t), dtype_of(t), {t.stride(0)}};
}

tfan_vector AlignedOperands::vector(const Tensor &t) {
    return vector_of(t.defined() ? aligned(t) : t);
}

const Tensor &AlignedOperands::aligned(const Tensor &t) {
    const bool is_aligned = t.stride(-1) == 1 &&
                            reinterpret_cast<uintptr_t>(data_of(t)) % 16 == 0 &&
                            (t.dim() == 1 || t.stride(0) * t.element_size() % 16 == 0);
    return is_aligned ? t : copies_.emplace_back(t.clone(at::MemoryFormat::Contiguous));
}

void refuse_quantized_gradient(OptionalDtype fp8) {
    TORCH_CHECK(!fp8, "block_quant_fp8 is True and an input requires a gradient, but a quantised "
                      "result has no backward. Leave it False, or use torch.no_grad()");
}

OptionalDtype fp8_if(bool quantizes, const Tensor &x) {
    return quantizes ? OptionalDtype(fp8_dtype(x, false)) : std::nullopt;
}

NormResult empty_norm(const c10::SymInt &rows, const c10::SymInt &cols, const Tensor &x,
                      OptionalDtype fp8) {
    if (!fp8) return {empty_matrix(rows, cols, x), Tensor()};
    const QuantizedCopy y = Quantized::empty(block_layout(*fp8), rows, cols, x).plain;
    return {without_padding(y.data, rows), without_padding(y.scales, rows)};
}

tfan_block_fp8 NormResult::block_fp8() const {
    if (!scale.defined()) return {};
    const tfan_quantized_tensor y = with_padding(*this);
    return {y.plain.data, static_cast<float *>(y.plain.scales), y.plain.rows, y.format};
}

Tensor NormResult::target(const Tensor &x) const {
    return scale.defined() ? empty_like_shape(data, x.scalar_type()) : data;
}

void NormResult::finish(const Tensor &y) const {
    if (scale.defined() && y.numel() > 0) quantize::write(with_padding(*this), y);
}

} // namespace turbofan::collective
