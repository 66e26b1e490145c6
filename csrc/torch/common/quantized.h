// Quantised tensors, which any operator can produce and a linear layer can take. They mirror
// tfan_quantized_tensor, where the fields have their meaning.
#pragma once

#include "glue.h"

namespace turbofan {

constexpr int64_t FP8_BLOCK = 128, MXFP4_BLOCK = 32;

// A copy's rows and columns are padded to multiples of these. Zeros leave it out.
struct CopyLayout {
    int64_t rows = 0, cols = 0;
    bool hadamard = false;

    [[nodiscard]] bool is_wanted() const { return rows != 0; }
    bool operator==(const CopyLayout &) const = default;
};

// All that describes a quantised matrix, whatever its size. It is what a producer is asked for.
struct QuantizedLayout {
    tfan_format format = TFAN_E4M3;
    tfan_scaling scaling = TFAN_PER_TENSOR;
    CopyLayout plain{}, transposed{};
    bool gemm_scales = false;
    // FP8 data are uint8, in the device's own form of `format`, which is FNUZ on gfx942. Compiled
    // graphs and saved tensors are then the same on every device.
    bool as_bytes = false;

    [[nodiscard]] bool has_copies() const { return plain.is_wanted() || transposed.is_wanted(); }

    // A schema takes it as one `int[]`, in the order above. Unpacking checks it.
    [[nodiscard]] std::array<int64_t, 10> packed() const;
    static QuantizedLayout unpack(at::IntArrayRef packed);

    // For a copy of this many elements, which may have any leading dimensions.
    [[nodiscard]] c10::SymDimVector scales_shape(c10::SymIntArrayRef shape) const;
    bool operator==(const QuantizedLayout &) const = default;
};

struct QuantizedCopy {
    Tensor data{}, scales{};
};

// As an operator's results: each copy's data and scales, and the amax.
using QuantizedResults = std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor>;

struct Quantized {
    QuantizedLayout layout{};
    QuantizedCopy plain{}, transposed{};
    Tensor amax{};

    // For a source of `rows` by `cols`, on the device of `like`.
    static Quantized empty(const QuantizedLayout &layout, const c10::SymInt &rows,
                           const c10::SymInt &cols, const Tensor &like);
    static Quantized from_results(const QuantizedLayout &layout, QuantizedResults results);
    [[nodiscard]] QuantizedResults results() const;

    // The transposed matrix, which has the same two copies.
    [[nodiscard]] Quantized t() const;

    // For real kernels: the format that the data have on their device, and the C API's struct.
    [[nodiscard]] tfan_format stored_format() const;
    [[nodiscard]] tfan_quantized_tensor params() const;
};

// How a producer finds its scales and rounds. Both tensors have one element.
struct Rounding {
    OptionalTensor amax{}; // delayed scaling's; tensorwise only
    OptionalTensor seed{}; // rounds stochastically; MXFP4 only
    tfan_scale_rule scale_rule = TFAN_SCALE_EVEN;

    // For a source on the device of `x`.
    void check(const Tensor &x) const;
};

// What a linear layer wants of an operand's producer. With no copies, it wants only the values.
struct Request {
    QuantizedLayout layout{};
    Rounding rounding{};
    // It also wants the values themselves, as for an unquantised product.
    bool needs_original = true;
};

// A matrix, as requested.
struct Operand {
    Quantized quantized;
    c10::SymInt rows, cols; // without padding
    at::ScalarType dtype;   // of the original, and so of the products
    Tensor original{};      // [..., cols]; optional unless it was asked for
};

// For a producer's Meta kernel: checks what it is asked for, and allocates that. A layout with no
// copies gets no amax either. The real kernel then hands request_params() to C.
Quantized empty_produced(at::IntArrayRef layout, const Rounding &rounding, const c10::SymInt &rows,
                         const c10::SymInt &cols, const Tensor &like);
tfan_quantize_request request_params(const Quantized &y, const Rounding &rounding);

// The product of all sizes but the last.
c10::SymInt row_count(const Tensor &x);

tfan_format fp8_format_of(const char *name, at::ScalarType type);
at::ScalarType storage_dtype(tfan_format format); // uint8 for MXFP4

// With all dimensions but the last as its rows.
Tensor as_matrix(const Tensor &x);

// ---- Names. Public operators parse them, and nothing below those sees a string.

template <typename T> using Choice = std::pair<std::string_view, T>;

constexpr Choice<tfan_scaling> FP8_RECIPES[] = {{"tensorwise", TFAN_PER_TENSOR},
                                                {"rowwise", TFAN_PER_ROW},
                                                {"blockwise", TFAN_PER_BLOCK},
                                                {"blockwise_2d", TFAN_PER_TILE}};

template <typename T>
T parse_choice(const char *name, std::string_view given, c10::ArrayRef<Choice<T>> choices) {
    for (const auto &[word, value] : choices)
        if (word == given) return value;
    std::string allowed;
    for (const Choice<T> &choice : choices) {
        if (!allowed.empty()) allowed += &choice == &choices.back() ? " or " : ", ";
        allowed += c10::str("'", choice.first, "'");
    }
    TORCH_CHECK_VALUE(false, name, " is '", given, "'; it must be ", allowed);
}

} // namespace turbofan
