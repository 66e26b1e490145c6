// _quantized_mm: a b^T + bias for quantised a and b, by torch's scaled GEMM where the device has
// one for them, and else by an ordinary GEMM on the same values.
#pragma once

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
#include "quantize/quantize.h"

namespace turbofan {

// One side of a product: [rows, contraction] with zero padding, and scales as the quantisers lay
// them out for a GEMM.
struct Factor {
    Tensor data, scale;
    std::string_view scaling; // an FP8 quantiser's recipe, "mxfp4", or "none" for unquantised data
    bool e5m2 = false;        // only ever the left factor
};

// ---- What each kind of device multiplies natively

// "sm_90", "gfx942" and so on, or "none" for a device with no FP8 tensor cores.
inline std::string_view architecture_of(const Gpu &gpu) {
    const int capability = gpu.capability;
    if (gpu.vendor != Vendor::NVIDIA)
        return capability == 94 ? "gfx942" : capability == 95 ? "gfx950" : "none";
    if (gpu.generation() == 10) return "sm_100";
    if (capability != 90) return capability >= 89 ? "sm_89" : "none";
    // Before CUDA 12.9, cuBLAS has no more for sm_90 than for sm_89.
    return gpu.cuda_version >= 12090 ? "sm_90" : "sm_89";
}

struct ScaledGemm {
    std::string_view architecture, scaling;
    bool only_bf16_output;
};

// "sm_89" also stands for the GPUs after sm_100.
constexpr ScaledGemm SCALED_GEMMS[] = {
    {"sm_89", "tensorwise", false},  {"sm_89", "rowwise", true},
    {"sm_90", "tensorwise", false},  {"sm_90", "rowwise", false},
    {"sm_90", "blockwise", false},   {"sm_100", "tensorwise", false},
    {"sm_100", "rowwise", true},     {"sm_100", "mxfp4", true},
    {"gfx942", "tensorwise", false}, {"gfx942", "rowwise", true},
    {"gfx950", "tensorwise", false}, {"gfx950", "rowwise", true},
    {"gfx950", "mxfp4", true},
};

inline const ScaledGemm *find_scaled_gemm(std::string_view architecture, std::string_view scaling,
                                          at::ScalarType dtype) {
    for (const ScaledGemm &gemm : SCALED_GEMMS)
        if (gemm.architecture == architecture && gemm.scaling == scaling &&
            (!gemm.only_bf16_output || dtype == at::kBFloat16))
            return &gemm;
    return nullptr;
}

// ---- The scaled route

// sm_100 reads scales in tiles of 128 rows by 4, each stored as [row % 32][row / 32][column].
inline Tensor swizzled(const Tensor &scale) {
    return at::constant_pad_nd(scale, {0, 0, 0, -scale.size(0) & 127})
        .view({-1, 4, 32, scale.size(1) / 4, 4})
        .transpose(1, 3)
        .reshape({-1, scale.size(1)})
        .contiguous();
}

inline Tensor mxfp4_product(const Factor &a, const Factor &b, at::ScalarType dtype, bool swizzle) {
    const auto scale = [&](const Factor &f) {
        return (swizzle ? swizzled(f.scale) : f.scale).view(at::kFloat8_e8m0fnu);
    };
    const auto blocks = static_cast<int64_t>(at::blas::ScalingType::BlockWise1x32);
    const auto order = static_cast<int64_t>(swizzle ? at::blas::SwizzleType::SWIZZLE_32_4_4
                                                    : at::blas::SwizzleType::NO_SWIZZLE);
    return at::_scaled_mm_v2(a.data.view(at::kFloat4_e2m1fn_x2),
                             b.data.view(at::kFloat4_e2m1fn_x2).t(), {scale(a)}, {blocks}, {order},
                             {scale(b)}, {blocks}, {order}, std::nullopt, dtype);
}

// _scaled_mm_v2 takes block scales only for E4M3. _scaled_mm also takes E5M2, but a weight's tile
// scales only where they need no padding; elsewhere each row gets a copy of its tile's.
inline Tensor blockwise_product(const Factor &a, const Factor &b, const OptionalTensor &bias,
                                at::ScalarType dtype) {
    const bool tiled = b.scaling == "blockwise_2d";
    if (a.e5m2) {
        const int64_t blocks = a.scale.size(1);
        Tensor scale = b.scale.t();
        if (tiled && scale.size(0) != blocks)
            scale = scale.narrow(0, 0, blocks)
                        .repeat_interleave(128, 1)
                        .narrow(1, 0, b.data.size(0))
                        .contiguous();
        return at::_scaled_mm(a.data, b.data.t(), a.scale, scale, bias, std::nullopt, dtype);
    }
    const auto runs = static_cast<int64_t>(at::blas::ScalingType::BlockWise1x128),
               tiles = static_cast<int64_t>(at::blas::ScalingType::BlockWise128x128),
               order = static_cast<int64_t>(at::blas::SwizzleType::NO_SWIZZLE);
    return at::_scaled_mm_v2(a.data, b.data.t(), {a.scale}, {runs}, {order},
                             {tiled ? b.scale.t() : b.scale}, {tiled ? tiles : runs}, {order}, bias,
                             dtype);
}

// Never with fast accumulation, which keeps the whole sum in the tensor cores' short accumulator:
// on an H200 it saves about 5% of the time, and loses 6% of a sum of 4096 positive terms.
inline Tensor scaled_product(const ScaledGemm &gemm, const Factor &a, const Factor &b,
                             const OptionalTensor &bias, at::ScalarType dtype) {
    if (a.scaling == "mxfp4") return mxfp4_product(a, b, dtype, gemm.architecture == "sm_100");
    if (a.scaling == "blockwise") return blockwise_product(a, b, bias, dtype);
    const Tensor b_scale = b.scaling == "rowwise" ? b.scale.view({1, -1}) : b.scale;
    return at::_scaled_mm(a.data, b.data.t(), a.scale, b_scale, bias, std::nullopt, dtype);
}

// ---- The widened route

inline Tensor widened(const Factor &f, at::ScalarType dtype) {
    if (f.scaling == "none") return f.data.to(dtype);
    if (f.scaling == "mxfp4") return dispatch_dequantize_mxfp4(f.data, f.scale, dtype);
    const Tensor scale =
        f.scaling == "blockwise_2d" ? f.scale.narrow(1, 0, (f.data.size(1) + 127) / 128) : f.scale;
    return dispatch_dequantize_fp8(f.data, scale, f.scaling, dtype);
}

// The result has `dtype` or is fp32. A GPU multiplies in 16 bits where those hold the values
// exactly: an MXFP4 value, or an FP8 one before its scale.
inline Tensor widened_product(const Factor &a, const Factor &b, const OptionalTensor &bias,
                              at::ScalarType dtype) {
    const at::NoTF32Guard no_rounding;
    const at::ScalarType exact = a.scaling == "none" ? a.data.scalar_type() : at::kBFloat16;
    Tensor product;
    if (!a.data.is_cuda() || a.scaling == "blockwise" || exact == at::kFloat) {
        product = at::mm(widened(a, at::kFloat), widened(b, at::kFloat).t());
    } else if (a.scaling == "tensorwise" || a.scaling == "rowwise") {
        product = at::mm(a.data.to(exact), b.data.to(exact).t(), at::kFloat);
        product.mul_(a.scale).mul_(b.scale.view(-1));
    } else {
        const Tensor left = widened(a, exact), right = widened(b, exact).t();
        if (dtype == exact) return bias ? at::addmm(*bias, left, right) : at::mm(left, right);
        product = at::mm(left, right, at::kFloat);
    }
    return bias ? product.add_(*bias) : product;
}

// ---- The operator

// The GEMM's epilogue reads a dense and aligned vector, with one element for each padded column.
inline OptionalTensor padded_bias(const OptionalTensor &bias, int64_t columns) {
    if (!bias) return bias;
    if (bias->size(0) < columns) return at::constant_pad_nd(*bias, {0, columns - bias->size(0)});
    const bool is_aligned = reinterpret_cast<uintptr_t>(data_of(*bias)) % 16 == 0;
    return is_aligned ? bias->contiguous() : bias->clone(at::MemoryFormat::Contiguous);
}

// FP8 data come as bytes.
inline Factor typed_factor(const Tensor &data, const OptionalTensor &scale,
                           std::string_view scaling, bool e5m2) {
    const bool is_fp8 = scaling != "mxfp4" && scaling != "none";
    return {is_fp8 ? data.view(fp8_dtype(data, e5m2)) : data, scale.value_or(Tensor()), scaling,
            e5m2};
}

// NOLINTBEGIN(performance-unnecessary-value-param): the dispatcher takes SymInt only by value
inline Tensor quantized_mm_meta(const Tensor &a, const OptionalTensor &, std::string_view, bool,
                                const Tensor &, const OptionalTensor &, std::string_view,
                                const OptionalTensor &, c10::SymInt rows, c10::SymInt columns,
                                c10::SymInt, at::ScalarType dtype,
                                std::optional<std::string_view>) {
    return at::empty_symint({std::move(rows), std::move(columns)}, a.options().dtype(dtype));
}

// The first `rows` and `columns` of the product. `architecture` stands in for the device's, so
// that any device can test any route. `depth` is the contraction without its padding, for counting
// FLOPs.
inline Tensor quantized_mm(const Tensor &a_data, const OptionalTensor &a_scale,
                           std::string_view a_scaling, bool a_e5m2, const Tensor &b_data,
                           const OptionalTensor &b_scale, std::string_view b_scaling,
                           const OptionalTensor &bias, c10::SymInt rows, c10::SymInt columns,
                           c10::SymInt, at::ScalarType dtype,
                           std::optional<std::string_view> architecture) {
    // NOLINTEND(performance-unnecessary-value-param)
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const int64_t m = rows.expect_int(), n = columns.expect_int();
    if (a_data.numel() == 0 || b_data.numel() == 0) {
        const Tensor nothing = at::zeros({m, n}, a_data.options().dtype(dtype));
        return bias ? nothing.add_(*bias) : nothing;
    }

    const Factor a = typed_factor(a_data, a_scale, a_scaling, a_e5m2),
                 b = typed_factor(b_data, b_scale, b_scaling, false);
    const std::string_view device = architecture ? *architecture : architecture_of(gpu_of(a_data));
    const OptionalTensor addend = padded_bias(bias, b_data.size(0));
    Tensor product;
    if (const ScaledGemm *gemm = find_scaled_gemm(device, a_scaling, dtype)) {
        // These GEMMs add no bias to fp32, and sm_100's for MXFP4 drops one without a word.
        const bool fused = a_scaling != "mxfp4" && dtype != at::kFloat;
        product = scaled_product(*gemm, a, b, fused ? addend : std::nullopt, dtype);
        if (addend && !fused) product.add_(*addend);
    } else {
        if (a_scaling == "mxfp4" && !find_scaled_gemm(device, a_scaling, at::kBFloat16)) {
            TORCH_WARN_ONCE("This device has no FP4 tensor cores, so mxfp4_linear widens its "
                            "operands for an ordinary GEMM. That gives MXFP4's numerics and "
                            "memory, not its speed.");
        }
        product = widened_product(a, b, addend, dtype);
    }

    // Dropping rows needs no copy.
    if (product.size(1) == n && product.scalar_type() == dtype) return product.resize_({m, n});
    return at::empty({m, n}, product.options().dtype(dtype))
        .copy_(product.narrow(0, 0, m).narrow(1, 0, n));
}

inline Tensor multiply(const Factor &a, const Factor &b, const OptionalTensor &bias,
                       c10::SymInt rows, c10::SymInt columns, c10::SymInt depth,
                       at::ScalarType dtype) {
    return Adapted<quantized_mm>{"turbofan::_quantized_mm"}.call(
        a.data, if_defined(a.scale), a.scaling, a.e5m2, b.data, if_defined(b.scale), b.scaling,
        bias, std::move(rows), std::move(columns), std::move(depth), dtype, std::nullopt);
}

inline void define_quantized_mm(torch::Library &library) {
    define(library, "_quantized_mm(Tensor a, Tensor? a_scale, str a_scaling, bool a_e5m2, "
                    "Tensor b, Tensor? b_scale, str b_scaling, Tensor? bias, SymInt rows, "
                    "SymInt columns, SymInt depth, int dtype, str? architecture=None) -> Tensor");
    implement_adapted<quantized_mm, quantized_mm_meta>(library, "_quantized_mm");
    refuse_double_backward(library, "_quantized_mm");
}

} // namespace turbofan
