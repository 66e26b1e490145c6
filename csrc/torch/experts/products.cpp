// From a grouped layer's tensors to the C API's products.
#include "products.h"

#include "permute/permute.h"

namespace turbofan::experts {
namespace {

// The plain copy of `matrix`, which may be one that is not quantised.
struct Factor {
    Quantized matrix{};
    Tensor gather{};
    int64_t source_rows = 0;

    [[nodiscard]] tfan_factor params() const {
        const auto &[data, scales] = matrix.plain;
        if (!data.defined()) return {};
        tfan_factor p{.data = data_of(data),
                      .gather = static_cast<const int32_t *>(data_of(gather)),
                      .source_rows = source_rows};
        if (scales.defined()) {
            p.scales = static_cast<const float *>(data_of(scales));
            p.format = matrix.stored_format();
            p.scaling = matrix.layout.scaling;
        } else {
            p.dtype = dtype_of(data);
            p.stride = data.stride(-2);
            p.depth_stride = data.stride(-1);
            p.group_stride = data.dim() == 3 ? data.stride(0) : 0;
        }
        return p;
    }
};

// Of the rows of `x`, or of those from which they are gathered.
Factor source_factor(Quantized matrix, const Rows &x) {
    return {std::move(matrix), x.tokens, x.tokens.defined() ? x.values.size(0) : 0};
}

// A token that goes to several experts is quantised once, unless the scales are each expert's.
Factor plain_factor(const Products &products, const Rows &x, Role role, int64_t n) {
    const QuantizedLayout layout = products.precision.layout(role, true, false);
    if (!layout.has_copies()) return source_factor(linear::unquantized(x.values), x);
    if (x.copies.layout.plain.is_wanted()) return {x.copies};
    if (!products.gathers_copy(x, n)) return {quantize_rows(x, products.groups, layout)};
    return source_factor(quantize_rows({x.cols, x.values}, {{}, x.values.size(0)}, layout), x);
}

Factor transposed_factor(const Products &products, const Rows &x, Role role) {
    const Precision &precision = products.precision;
    if (!precision.quantized_wgrad) return source_factor(linear::unquantized(x.values.t()), x);
    if (x.copies.layout.transposed.is_wanted()) return {x.copies.t()};
    return {quantize_rows(x, products.groups, precision.layout(role, false, true)).t()};
}

// A product that is ragged in M, with `n` columns. Its params point into its tensors.
struct RaggedRows {
    Factor a;
    Tensor bias;
    tfan_gemm_params params;

    RaggedRows(const Products &products, const Products::Operands &operands, int64_t n,
               const Tensor &c, tfan_dtype dtype) {
        const bool has_factors = operands.b.plain.data.defined() && operands.a.cols != 0;
        if (has_factors) a = plain_factor(products, operands.a, operands.role, n);
        if (operands.bias.defined()) bias = operands.bias.contiguous();
        params = {.ragged = TFAN_RAGGED_M,
                  .groups = products.groups.params(),
                  .m = products.groups.rows.expect_int(),
                  .n = n,
                  .k = has_factors ? operands.a.cols.expect_int() : 0,
                  .a = a.params(),
                  .b = has_factors ? Factor{operands.b}.params() : tfan_factor{},
                  .c = {data_of(c), dtype, n},
                  .bias = data_of(bias)};
    }
};

} // namespace

// Gathering as it loads slows a product by about 3%.
Rows Products::ready_for(const Rows &x, int64_t n) const {
    if (!x.tokens.defined() || !x.values.defined() || precision.recipe.quantizes || n < 8192)
        return x;
    return {x.cols, permute::gather(x.values, x.tokens)};
}

void Products::multiply(const Operands &operands, const Tensor &c, bool zeros_rest) const {
    if (c.numel() == 0) return;
    RaggedRows product(*this, operands, c.size(1), c, dtype_of(c));
    product.params.zeros_rest = zeros_rest;
    call_c<tfan_gemm_workspace, tfan_gemm>(product.params, c);
}

void Products::multiply_and_gate(const Operands &operands, const glu::Options &glu, const Tensor &h,
                                 const Rows &y, tfan_dtype dtype) const {
    if (groups.rows == 0 || y.cols == 0) return;
    const RaggedRows product(*this, operands, 2 * y.cols.expect_int(), h, dtype);
    call_c<tfan_gemm_glu_fwd_workspace, tfan_gemm_glu_fwd>(
        tfan_gemm_glu_fwd_params{product.params, glu.params(), data_of(y.values),
                                 params_of(y.copies)},
        groups.offsets);
}

void Products::multiply_and_ungate(const Operands &operands, const Gate &gate, const Rows &dh,
                                   const Tensor &drow_weights, const Rows &weighted_y) const {
    const Tensor h = gate.h.contiguous(), row_weights = gate.row_weights.contiguous();
    if (h.numel() == 0) {
        if (drow_weights.defined()) drow_weights.zero_();
        return;
    }
    const RaggedRows product(*this, operands, h.size(1) / 2, {}, dtype_of(h));
    call_c<tfan_gemm_glu_bwd_workspace, tfan_gemm_glu_bwd>(
        tfan_gemm_glu_bwd_params{.gemm = product.params,
                                 .options = gate.glu.params(),
                                 .h = data_of(h),
                                 .weights = row_weights.const_data_ptr<float>(),
                                 .dh = data_of(dh.values),
                                 .weighted_y = data_of(weighted_y.values),
                                 .dweights = static_cast<float *>(data_of(drow_weights)),
                                 .quantized_dh = params_of(dh.copies),
                                 .quantized_y = params_of(weighted_y.copies)},
        h);
}

void Products::weight_gradient(const Rows &dy, const Rows &x, const Tensor &dweight,
                               bool accumulates) const {
    if (dweight.numel() == 0) return;
    Factor a, b;
    if (groups.rows != 0) {
        a = transposed_factor(*this, dy, Role::GRADIENT);
        b = transposed_factor(*this, x, Role::INPUT);
    }
    const bool swaps = is_transposed(dweight);
    if (swaps) std::swap(a, b);
    const Tensor c = swaps ? dweight.mT() : dweight;
    call_c<tfan_gemm_workspace, tfan_gemm>(
        tfan_gemm_params{.ragged = TFAN_RAGGED_K,
                         .groups = groups.params(),
                         .m = c.size(1),
                         .n = c.size(2),
                         .k = groups.rows.expect_int(),
                         .a = a.params(),
                         .b = b.params(),
                         .c = {data_of(c), dtype_of(c), c.size(2), c.size(1) * c.size(2)},
                         .accumulates = accumulates},
        c);
}

} // namespace turbofan::experts
