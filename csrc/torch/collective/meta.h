// The fused collectives' checks and allocations, which also serve as their Meta kernels.
#pragma once

#include "common/group.h"
#include "norm/call.h"
#include "quantize/meta.h"

namespace turbofan {

using ThreeTensors = std::tuple<Tensor, Tensor, Tensor>;
using FourTensors = std::tuple<Tensor, Tensor, Tensor, Tensor>;

// tfan_share_of's count, for a size that may be symbolic.
inline c10::SymInt own_count(const c10::SymInt &tokens, int64_t rank, int64_t world_size) {
    check_rank(rank, world_size);
    return (tokens + (world_size - 1 - rank)) / world_size;
}

inline void check_tokens(const char *name, const Tensor &t) {
    check_floating(name, t, name, t);
    check_matrix(name, t, "here: tokens and features");
}

inline Tensor empty_matrix(const c10::SymInt &rows, const c10::SymInt &cols, const Tensor &like) {
    return at::empty_symint({rows, cols}, like.options());
}

// GEMMs read block scales in columns of a multiple of this many.
constexpr int64_t SCALE_ROW_MULTIPLE = 4;

// A norm's result and, if that is FP8, its scales. Both then have memory for the padding rows.
inline std::pair<Tensor, Tensor> empty_norm(const c10::SymInt &rows, const c10::SymInt &cols,
                                            const Tensor &x, OptionalDtype fp8) {
    if (!fp8) return {empty_matrix(rows, cols, x), Tensor()};
    fp8_format_of("fp8", *fp8);
    const c10::SymInt padded = block_count(rows, SCALE_ROW_MULTIPLE) * SCALE_ROW_MULTIPLE;
    const c10::SymInt blocks = block_count(cols, FP8_BLOCK), &held = x.is_meta() ? rows : padded;
    const Tensor data = at::empty_symint({held, cols}, x.options().dtype(fp8));
    const Tensor scale =
        at::empty_strided_symint({held, blocks}, {1, padded}, x.options().dtype(at::kFloat));
    if (x.is_meta()) return {data, scale};
    return {data.narrow_symint(0, 0, rows), scale.narrow_symint(0, 0, rows)};
}

inline void check_reduction(int64_t reduction, bool has_add_in, bool has_own_y) {
    TORCH_CHECK_VALUE(reduction >= TFAN_ALL_REDUCE && reduction <= TFAN_REDUCE_SCATTER,
                      "reduction is ", reduction, "; it must be a tfan_reduction");
    TORCH_CHECK_VALUE(reduction == TFAN_REDUCE_SCATTER ? !has_own_y : !has_add_in,
                      "only a reduce-scatter takes add_in, and only an all-reduce gives own_y");
}

// (y, sum, scale, own_y)
inline FourTensors reduce_fwd_meta(const Tensor &x, const Tensor &weight,
                                   const OptionalTensor &residual, const OptionalTensor &add_in,
                                   std::string_view, int64_t rank, int64_t world_size,
                                   int64_t reduction, double eps, bool, bool wants_own_y,
                                   OptionalDtype fp8) {
    check_tokens("x", x);
    check_vector("weight", weight, "x", x);
    check_eps("eps", eps);
    check_reduction(reduction, add_in.has_value(), wants_own_y);
    const c10::SymInt tokens = x.sym_size(0), cols = x.sym_size(1);
    const c10::SymInt own = own_count(tokens, rank, world_size);
    const c10::SymInt &held = reduction == TFAN_ALL_REDUCE ? tokens : own;
    const char *reason = reduction == TFAN_ALL_REDUCE ? "like x" : "this rank's share of x";
    if (residual) {
        check_residual_dtype(*residual, x);
        check_shape("residual", *residual, {held, cols}, reason);
    }
    if (add_in) {
        check_same_dtype("add_in", *add_in, "x", x);
        check_shape("add_in", *add_in, {held, cols}, reason);
    }
    auto [y, scale] = empty_norm(reduction == TFAN_REDUCE_SCATTER ? own : tokens, cols, x, fp8);
    return {y, empty_matrix(held, cols, residual ? *residual : x), scale,
            wants_own_y ? empty_matrix(own, cols, x) : Tensor()};
}

// `wanted` is for the results: (dx, dweight, ds), where ds is the whole gradient of the sum `s`.
inline ThreeTensors reduce_bwd_meta(const Tensor &dy, const OptionalTensor &dsum,
                                    const OptionalTensor &own_dy, const Tensor &s,
                                    const Tensor &weight, c10::SymInt token_count, std::string_view,
                                    int64_t rank, int64_t world_size, int64_t reduction, double,
                                    bool, std::array<bool, 3> wanted) {
    check_tokens("dy", dy);
    check_vector("weight", weight, "dy", dy);
    check_reduction(reduction, false, own_dy.has_value());
    const c10::SymInt tokens = std::move(token_count), cols = dy.sym_size(1);
    const c10::SymInt own = own_count(tokens, rank, world_size);
    const char *reason = "as in the forward";
    check_shape("dy", dy, {reduction == TFAN_REDUCE_SCATTER ? own : tokens, cols}, reason);
    check_residual_dtype(s, dy);
    check_shape("s", s, {reduction == TFAN_ALL_REDUCE ? tokens : own, cols}, reason);
    if (dsum) check_twin("dsum", *dsum, "s", s);
    if (own_dy) check_same_dtype("own_dy", *own_dy, "dy", dy);
    if (own_dy) check_shape("own_dy", *own_dy, {own, cols}, reason);
    return {wanted[0] ? empty_matrix(tokens, cols, dy) : Tensor(),
            wanted[1] ? empty_like_shape(weight) : Tensor(),
            wanted[2] ? empty_like_shape(s) : Tensor()};
}

inline void check_gather_weights(const char *name, const Tensor &matrix, const Tensor &weight_q,
                                 const Tensor &weight_kv) {
    check_tokens(name, matrix);
    for (const auto &[weight_name, weight] :
         {std::pair("weight_q", &weight_q), std::pair("weight_kv", &weight_kv)}) {
        check_floating(weight_name, *weight, name, matrix);
        TORCH_CHECK_VALUE(weight->dim() == 1, weight_name, " has shape ", weight->sym_sizes(),
                          "; it must have one dimension");
    }
    const c10::SymInt normalised = weight_q.sym_size(0) + weight_kv.sym_size(0);
    TORCH_CHECK_VALUE(normalised.sym_le(matrix.sym_size(1)).expect_true(__FILE__, __LINE__), name,
                      " has shape ", matrix.sym_sizes(), "; it must have at least the ", normalised,
                      " columns of weight_q and weight_kv together");
}

// (gathered, q, scale, raw_kv)
inline FourTensors gather_fwd_meta(const Tensor &qkv, const Tensor &weight_q,
                                   const Tensor &weight_kv, c10::SymInt token_count,
                                   std::string_view, int64_t rank, int64_t world_size, double eps_q,
                                   double eps_kv, bool keeps_raw_kv, OptionalDtype fp8) {
    const c10::SymInt tokens = std::move(token_count);
    check_gather_weights("qkv", qkv, weight_q, weight_kv);
    check_eps("eps_q", eps_q);
    check_eps("eps_kv", eps_kv);
    TORCH_CHECK_VALUE(tokens.sym_ge(0).expect_true(__FILE__, __LINE__), "total_num_tokens is ",
                      tokens, "; it must not be negative");
    check_shape("qkv", qkv, {own_count(tokens, rank, world_size), qkv.sym_size(1)},
                "this rank's share of total_num_tokens");
    auto [q, scale] = empty_norm(tokens, weight_q.sym_size(0), qkv, fp8);
    return {empty_matrix(tokens, qkv.sym_size(1), qkv), q, scale,
            keeps_raw_kv ? empty_matrix(tokens, weight_kv.sym_size(0), qkv) : Tensor()};
}

// `wanted` is for the results: (dqkv, dweight_q, dweight_kv).
inline ThreeTensors gather_bwd_meta(const Tensor &dgathered, const Tensor &dq,
                                    const Tensor &gathered, const Tensor &raw_kv,
                                    const Tensor &weight_q, const Tensor &weight_kv,
                                    std::string_view, int64_t rank, int64_t world_size, double,
                                    double, std::array<bool, 3> wanted) {
    check_gather_weights("gathered", gathered, weight_q, weight_kv);
    check_twin("dgathered", dgathered, "gathered", gathered);
    const c10::SymInt tokens = gathered.sym_size(0), own = own_count(tokens, rank, world_size);
    check_same_dtype("dq", dq, "gathered", gathered);
    check_shape("dq", dq, {tokens, weight_q.sym_size(0)}, "like q");
    check_same_dtype("raw_kv", raw_kv, "gathered", gathered);
    check_shape("raw_kv", raw_kv, {tokens, weight_kv.sym_size(0)}, "like kv");
    return {wanted[0] ? empty_matrix(own, gathered.sym_size(1), gathered) : Tensor(),
            wanted[1] ? empty_like_shape(weight_q) : Tensor(),
            wanted[2] ? empty_like_shape(weight_kv) : Tensor()};
}

} // namespace turbofan
