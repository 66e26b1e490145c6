// a b^T, with a bias or added to a matrix. Quantised factors go to the scaled GEMM where the device
// has one for them, and else to an ordinary GEMM on the same values.
#include <ATen/BlasBackend.h>
#include <ATen/Context.h>
#include <ATen/ops/_scaled_mm.h>
#include <ATen/ops/_scaled_mm_v2.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/zeros.h>

#include "common/capability.h"
#include "common/registration.h"
#include "cublaslt.h"
#include "linear.h"
#include "quantize/quantize.h"

namespace turbofan::linear {
namespace {

// ---- What each kind of device multiplies natively

// NONE has no FP8 tensor cores. SM_89 also stands for the GPUs after sm_100.
enum class Architecture : uint8_t { NONE, SM_89, SM_90, SM_100, GFX942, GFX950 };

Architecture architecture_of(const Gpu &gpu) {
    using enum Architecture;
    const int capability = gpu.capability;
    if (gpu.vendor != Vendor::NVIDIA)
        return capability == 94 ? GFX942 : capability == 95 ? GFX950 : NONE;
    if (gpu.generation() == 10) return SM_100;
    if (capability != 90) return capability >= 89 ? SM_89 : NONE;
    // Before CUDA 12.9, cuBLAS has no more for sm_90 than for sm_89.
    return gpu.cuda_version >= 12090 ? SM_90 : SM_89;
}

// `a` is the left factor's layout.
bool has_scaled_gemm(Architecture device, const QuantizedLayout &a, at::ScalarType dtype) {
    using enum Architecture;
    if (device == NONE) return false;
    const bool gives_bf16 = dtype == at::kBFloat16;
    if (a.format == TFAN_E2M1) return gives_bf16 && (device == SM_100 || device == GFX950);
    return device == SM_90 || a.scaling == TFAN_PER_TENSOR ||
           (a.scaling == TFAN_PER_ROW && gives_bf16);
}

// ---- The scaled route

// sm_100 reads scales in tiles of 128 rows by 4, each stored as [row % 32][row / 32][column].
Tensor swizzled(const Tensor &scale) {
    return at::constant_pad_nd(scale, {0, 0, 0, -scale.size(0) & 127})
        .view({-1, 4, 32, scale.size(1) / 4, 4})
        .transpose(1, 3)
        .reshape({-1, scale.size(1)})
        .contiguous();
}

Tensor mxfp4_product(const QuantizedCopy &a, const QuantizedCopy &b, at::ScalarType dtype,
                     bool swizzle) {
    const auto scales = [&](const QuantizedCopy &factor) {
        return (swizzle ? swizzled(factor.scales) : factor.scales).view(at::kFloat8_e8m0fnu);
    };
    const auto blocks = static_cast<int64_t>(at::blas::ScalingType::BlockWise1x32);
    const auto order = static_cast<int64_t>(swizzle ? at::blas::SwizzleType::SWIZZLE_32_4_4
                                                    : at::blas::SwizzleType::NO_SWIZZLE);
    return at::_scaled_mm_v2(a.data.view(at::kFloat4_e2m1fn_x2),
                             b.data.view(at::kFloat4_e2m1fn_x2).t(), {scales(a)}, {blocks}, {order},
                             {scales(b)}, {blocks}, {order}, std::nullopt, dtype);
}

// The plain copy, with FP8's dtype in place of bytes.
QuantizedCopy typed(const Quantized &q) {
    return {q.plain.data.view(storage_dtype(q.stored_format())), q.plain.scales};
}

// _scaled_mm_v2 takes block scales only for E4M3. _scaled_mm also takes E5M2, but a weight's tile
// scales only where they need no padding; elsewhere each row gets a copy of its tile's.
Tensor blockwise_product(const QuantizedCopy &a, const QuantizedCopy &b, bool tiled,
                         const OptionalTensor &bias, at::ScalarType dtype) {
    if (a.data.scalar_type() == at::kFloat8_e5m2) {
        const int64_t blocks = a.scales.size(1);
        Tensor scales = b.scales.t();
        if (tiled && scales.size(0) != blocks)
            scales = scales.narrow(0, 0, blocks)
                         .repeat_interleave(FP8_BLOCK, 1)
                         .narrow(1, 0, b.data.size(0))
                         .contiguous();
        return at::_scaled_mm(a.data, b.data.t(), a.scales, scales, bias, std::nullopt, dtype);
    }
    const auto runs = static_cast<int64_t>(at::blas::ScalingType::BlockWise1x128),
               tiles = static_cast<int64_t>(at::blas::ScalingType::BlockWise128x128),
               order = static_cast<int64_t>(at::blas::SwizzleType::NO_SWIZZLE);
    return at::_scaled_mm_v2(a.data, b.data.t(), {a.scales}, {runs}, {order},
                             {tiled ? b.scales.t() : b.scales}, {tiled ? tiles : runs}, {order},
                             bias, dtype);
}

// Never with fast accumulation, which keeps the whole sum in the tensor cores' short accumulator:
// on an H200 it saves about 5% of the time, and loses 6% of a sum of 4096 positive terms.
Tensor scaled_product(Architecture device, const Quantized &left, const Quantized &right,
                      const OptionalTensor &bias, at::ScalarType dtype) {
    if (left.layout.format == TFAN_E2M1)
        return mxfp4_product(left.plain, right.plain, dtype, device == Architecture::SM_100);
    const QuantizedCopy a = typed(left), b = typed(right);
    const tfan_scaling scaling = right.layout.scaling;
    if (scaling >= TFAN_PER_BLOCK)
        return blockwise_product(a, b, scaling == TFAN_PER_TILE, bias, dtype);
    const Tensor b_scales = scaling == TFAN_PER_ROW ? b.scales.view({1, -1}) : b.scales;
    return at::_scaled_mm(a.data, b.data.t(), a.scales, b_scales, bias, std::nullopt, dtype);
}

// ---- The widened route

bool is_quantized(const Quantized &factor) { return factor.plain.scales.defined(); }

// left right + bias, in `dtype` or in fp32.
Tensor plain_product(const Tensor &left, const Tensor &right, const OptionalTensor &bias,
                     at::ScalarType dtype) {
    if (left.scalar_type() == dtype)
        return bias ? at::addmm(*bias, left, right) : at::mm(left, right);
    const Tensor product = left.is_cuda() ? at::mm(left, right, at::kFloat)
                                          : at::mm(left.to(at::kFloat), right.to(at::kFloat));
    return bias ? product.add_(*bias) : product;
}

// The result has `dtype` or is fp32. A GPU multiplies in 16 bits where those hold the values
// exactly: an MXFP4 value, or an FP8 one before its scale.
Tensor widened_product(const Quantized &a, const Quantized &b, const OptionalTensor &bias,
                       at::ScalarType dtype) {
    const at::NoTF32Guard no_rounding;
    const bool is_fp8 = a.layout.format != TFAN_E2M1;
    const bool needs_fp32 =
        !a.plain.data.is_cuda() || (is_fp8 && a.layout.scaling == TFAN_PER_BLOCK);
    const at::ScalarType exact = needs_fp32 ? at::kFloat : at::kBFloat16;
    if (!needs_fp32 && !is_fp8)
        return plain_product(quantize::dequantize(a, exact), quantize::dequantize(b, exact).t(),
                             bias, dtype);
    const Tensor product =
        needs_fp32 ? at::mm(quantize::dequantize(a, exact), quantize::dequantize(b, exact).t())
                   : at::mm(typed(a).data.to(exact), typed(b).data.to(exact).t(), at::kFloat)
                         .mul_(a.plain.scales)
                         .mul_(b.plain.scales.view(-1));
    return bias ? product.add_(*bias) : product;
}

// ---- The operator

// The GEMM's epilogue reads a dense and aligned vector, with one element for each padded column.
OptionalTensor padded_bias(const OptionalTensor &bias, int64_t columns) {
    if (!bias) return bias;
    if (bias->size(0) < columns) return at::constant_pad_nd(*bias, {0, columns - bias->size(0)});
    const bool is_aligned = reinterpret_cast<uintptr_t>(data_of(*bias)) % 16 == 0;
    return is_aligned ? bias->contiguous() : bias->clone(at::MemoryFormat::Contiguous);
}

// A product's factors, and the device whose route it takes.
struct Factors {
    Quantized a, b;
    Architecture device;

    [[nodiscard]] bool are_empty() const {
        return a.plain.data.numel() == 0 || b.plain.data.numel() == 0;
    }
    [[nodiscard]] bool are_mxfp4() const { return is_quantized(a) && a.layout.format == TFAN_E2M1; }
};

Factors factors_of(const Quantized &a, const Quantized &b,
                   std::optional<int64_t> architecture = {}) {
    return {a, b,
            architecture ? static_cast<Architecture>(*architecture)
                         : architecture_of(gpu_of(a.plain.data))};
}

Quantized factor_of(const Tensor &data, const OptionalTensor &scales, at::IntArrayRef layout) {
    if (!scales) return unquantized(data);
    return {QuantizedLayout::unpack(layout), {data, *scales}};
}

// a b^T + bias, with the factors' padded rows. It has `dtype` or is fp32.
Tensor padded_product(const Factors &factors, const OptionalTensor &unpadded_bias,
                      at::ScalarType dtype) {
    const auto &[a, b, device] = factors;
    const OptionalTensor bias = padded_bias(unpadded_bias, b.plain.data.size(0));
    if (!is_quantized(a)) return plain_product(a.plain.data, b.plain.data.t(), bias, dtype);
    if (has_scaled_gemm(device, a.layout, dtype)) {
        // These GEMMs add no bias to fp32, and sm_100's for MXFP4 drops one without a word.
        const bool fused = !factors.are_mxfp4() && dtype != at::kFloat;
        const Tensor product = scaled_product(device, a, b, fused ? bias : std::nullopt, dtype);
        return bias && !fused ? product.add_(*bias) : product;
    }
    if (factors.are_mxfp4() && !has_scaled_gemm(device, a.layout, at::kBFloat16)) {
        TORCH_WARN_ONCE("This device has no FP4 tensor cores, so mxfp4_linear widens its "
                        "operands for an ordinary GEMM. That gives MXFP4's numerics and "
                        "memory, not its speed.");
    }
    return widened_product(a, b, bias, dtype);
}

// Whether one GEMM gave result = a b^T + bias + addend.
bool added_by_gemm(const Tensor &result, const Factors &factors, const OptionalTensor &bias,
                   const Tensor &addend) {
    const auto &[a, b, device] = factors;
    const at::ScalarType dtype = result.scalar_type();
    const bool has_gemm = is_quantized(a)
                              ? !factors.are_mxfp4() && has_scaled_gemm(device, a.layout, dtype)
                              : a.plain.data.scalar_type() != at::kFloat;
    return has_gemm && a.plain.data.size(0) == result.size(0) &&
           b.plain.data.size(0) == result.size(1) && addend.scalar_type() == dtype &&
           !(bias && dtype == at::kFloat) &&
           add_product_by_cublaslt(result, a, b, padded_bias(bias, result.size(1)), addend);
}

// NOLINTBEGIN(performance-unnecessary-value-param): the dispatcher takes SymInt only by value
Tensor quantized_mm_meta(const Tensor &a, const OptionalTensor &, at::IntArrayRef, const Tensor &,
                         const OptionalTensor &, at::IntArrayRef, const OptionalTensor &,
                         const OptionalTensor &, c10::SymInt rows, c10::SymInt columns, c10::SymInt,
                         at::ScalarType dtype, std::optional<int64_t>) {
    return at::empty_symint({std::move(rows), std::move(columns)}, a.options().dtype(dtype));
}

// `architecture` stands in for the device's, so that any device can test any route. `depth` is for
// counting FLOPs.
Tensor quantized_mm(const Tensor &a, const OptionalTensor &a_scales, at::IntArrayRef a_layout,
                    const Tensor &b, const OptionalTensor &b_scales, at::IntArrayRef b_layout,
                    const OptionalTensor &bias, const OptionalTensor &addend, c10::SymInt rows,
                    c10::SymInt columns, c10::SymInt, at::ScalarType dtype,
                    std::optional<int64_t> architecture) {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const int64_t m = rows.expect_int(), n = columns.expect_int();
    const at::TensorOptions options = a.options().dtype(dtype);
    const Factors factors = factors_of(factor_of(a, a_scales, a_layout),
                                       factor_of(b, b_scales, b_layout), architecture);
    if (factors.are_empty()) {
        const Tensor nothing = at::zeros({m, n}, options);
        if (bias) nothing.add_(*bias);
        return addend ? nothing.add_(*addend) : nothing;
    }
    if (addend) {
        Tensor result = at::empty({m, n}, options);
        if (added_by_gemm(result, factors, bias, *addend)) return result;
    }

    const Tensor product = padded_product(factors, bias, dtype);
    const auto wanted = [&] { return product.narrow(0, 0, m).narrow(1, 0, n); };
    if (addend) wanted().add_(*addend);
    // Dropping rows needs no copy.
    if (product.size(1) == n && product.scalar_type() == dtype) return product.resize_({m, n});
    return at::empty({m, n}, options).copy_(wanted());
}
// NOLINTEND(performance-unnecessary-value-param)

TORCH_LIBRARY_FRAGMENT(turbofan, library) {
    define(library, "_quantized_mm(Tensor a, Tensor? a_scales, int[] a_layout, Tensor b, "
                    "Tensor? b_scales, int[] b_layout, Tensor? bias, Tensor? addend, SymInt rows, "
                    "SymInt columns, SymInt depth, int dtype, int? architecture=None) -> Tensor");
    implement_adapted<quantized_mm, quantized_mm_meta>(library, "_quantized_mm");
    refuse_double_backward(library, "_quantized_mm");
}

} // namespace

Tensor multiply(const Quantized &a, const Quantized &b, const OptionalTensor &bias,
                c10::SymInt rows, c10::SymInt columns, c10::SymInt depth, at::ScalarType dtype,
                const OptionalTensor &addend) {
    return Adapted<quantized_mm>{"turbofan::_quantized_mm"}.call(
        a.plain.data, if_defined(a.plain.scales), a.layout.packed(), b.plain.data,
        if_defined(b.plain.scales), b.layout.packed(), bias, addend, std::move(rows),
        std::move(columns), std::move(depth), dtype, std::nullopt);
}

void accumulate_now(const Tensor &total, const Quantized &a, const Quantized &b) {
    const Factors factors = factors_of(a, b);
    if (factors.are_empty() || added_by_gemm(total, factors, {}, total)) return;
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const at::AutoDispatchBelowADInplaceOrView no_version_bump;
    const at::ScalarType dtype = total.scalar_type();
    if (!is_quantized(a) &&
        (a.plain.data.scalar_type() == dtype || (total.is_cpu() && dtype == at::kFloat)))
        total.addmm_(a.plain.data.to(dtype), b.plain.data.to(dtype).t());
    else
        total.add_(padded_product(factors, {}, dtype)
                       .narrow(0, 0, total.size(0))
                       .narrow(1, 0, total.size(1)));
}

} // namespace turbofan::linear
