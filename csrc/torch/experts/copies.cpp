// The FP8 copies of rows in groups, and of stacks of weights.
#include "products.h"

namespace turbofan::experts {
namespace {

c10::SymInt blocks_in(const c10::SymInt &size, int64_t block = FP8_BLOCK) {
    return (size + (block - 1)) / block;
}

c10::SymInt padded(const c10::SymInt &cols) { return blocks_in(cols, 16) * 16; }

CopyShape shape_in_stack(tfan_scaling scaling, const c10::SymInt &count, const c10::SymInt &rows,
                         const c10::SymInt &cols) {
    CopyShape shape{{count, rows, padded(cols)}, {count}};
    if (scaling == TFAN_PER_ROW) shape.scales = {count, rows};
    if (scaling == TFAN_PER_TILE) shape.scales = {count, blocks_in(rows), blocks_in(cols)};
    return shape;
}

tfan_fp8_copy copy_params(const QuantizedCopy &copy) {
    return {data_of(copy.data), static_cast<float *>(data_of(copy.scales))};
}

// `x` has rows and columns as its last dimensions.
void write_copies(const Quantized &y, const Tensor &x, tfan_quantize_groups_params p) {
    p.x = data_of(x);
    p.dtype = dtype_of(x);
    p.cols = x.size(-1);
    p.row_stride = x.stride(-2);
    p.col_stride = x.stride(-1);
    p.y = params_of(y);
    // A product reads nothing of an empty factor.
    if (p.rows > 0 && p.cols > 0)
        call_c<tfan_quantize_groups_workspace, tfan_quantize_groups>(p, x);
}

// For the store of kept weights.
template <bool IsMeta> QuantizedResults stack_kernel(const Tensor &weight, at::IntArrayRef packed) {
    check_floating("weight", weight, "weight", weight);
    check_dimensions("weight", weight, 3, "[groups, n, k]");
    const QuantizedLayout layout = QuantizedLayout::unpack(packed);
    return (IsMeta ? Copies::of_stack(layout, weight.sym_sizes()).empty(weight)
                   : quantize_stack(weight, layout))
        .results();
}

TORCH_LIBRARY_FRAGMENT(turbofan, library) {
    define(library, "_quantize_stack(Tensor weight, int[] layout) "
                    "-> (Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)");
    implement_adapted<stack_kernel<false>, stack_kernel<true>>(library, "_quantize_stack");
    refuse_double_backward(library, "_quantize_stack");
}

} // namespace

Copies Copies::of_rows(const QuantizedLayout &layout, const Groups &groups,
                       const c10::SymInt &cols) {
    if (!layout.has_copies()) return {layout};
    const c10::SymInt &rows = groups.rows, count = groups.count(),
                      bands = rows / int64_t{TFAN_BAND_ROWS} + count;
    Copies copies{
        layout, {{rows, padded(cols)}, {count}}, {{bands, cols, int64_t{TFAN_BAND_ROWS}}, {count}}};
    if (layout.scaling == TFAN_PER_ROW) {
        copies.plain.scales = {rows};
        copies.transposed.scales = {count, cols};
    } else if (layout.scaling == TFAN_PER_BLOCK) {
        copies.plain.scales = {blocks_in(cols), rows};
        copies.transposed.scales = {bands, cols};
    }
    return copies;
}

Copies Copies::of_stack(const QuantizedLayout &layout, c10::SymIntArrayRef sizes) {
    if (!layout.has_copies()) return {layout};
    return {layout, shape_in_stack(layout.scaling, sizes[0], sizes[1], sizes[2]),
            shape_in_stack(layout.scaling, sizes[0], sizes[2], sizes[1])};
}

Quantized Copies::empty(const Tensor &like) const {
    const auto allocate = [&](const CopyLayout &asked, const CopyShape &shape) -> QuantizedCopy {
        if (!asked.is_wanted()) return {};
        return {at::empty_symint(shape.data, like.options().dtype(at::kByte)),
                at::empty_symint(shape.scales, like.options().dtype(at::kFloat))};
    };
    return {layout, allocate(layout.plain, plain), allocate(layout.transposed, transposed)};
}

Quantized Copies::given(const QuantizedCopy &plain_copy, const QuantizedCopy &transposed_copy,
                        const Tensor &like) const {
    const auto checked = [&](const CopyLayout &asked, const CopyShape &shape,
                             const QuantizedCopy &copy) -> QuantizedCopy {
        if (!asked.is_wanted()) return {};
        check_dtype("data", copy.data, at::kByte, "offsets", like);
        check_shape("data", copy.data, shape.data, "as its recipe lays it out");
        check_dtype("scales", copy.scales, at::kFloat, "offsets", like);
        check_shape("scales", copy.scales, shape.scales, "as its recipe lays it out");
        return {copy.data.contiguous(), copy.scales.contiguous()};
    };
    return {layout, checked(layout.plain, plain, plain_copy),
            checked(layout.transposed, transposed, transposed_copy)};
}

tfan_grouped_fp8 params_of(const Quantized &copies) {
    if (!copies.layout.has_copies()) return {};
    return {copies.stored_format(), copies.layout.scaling, copy_params(copies.plain),
            copy_params(copies.transposed)};
}

Quantized quantize_rows(const Rows &x, const Groups &groups, const QuantizedLayout &layout) {
    Quantized y = Copies::of_rows(layout, groups, x.cols).empty(x.values);
    write_copies(y, x.values,
                 {.rows = groups.rows.expect_int(),
                  .groups = groups.params(),
                  .gather = static_cast<const int32_t *>(data_of(x.tokens)),
                  .source_rows = x.values.size(0)});
    return y;
}

Quantized quantize_stack(const Tensor &weight, const QuantizedLayout &layout) {
    Quantized y = Copies::of_stack(layout, weight.sym_sizes()).empty(weight);
    const bool swaps = is_transposed(weight); // the quantiser is fastest on dense rows
    const Tensor source = swaps ? weight.mT() : weight;
    write_copies(swaps ? y.t() : y, source,
                 {.rows = source.size(1),
                  .groups = {nullptr, source.size(0)},
                  .is_stack = true,
                  .group_stride = source.stride(0)});
    return y;
}

} // namespace turbofan::experts
