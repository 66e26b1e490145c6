// Sorting routes, and moving rows into their order and out of it: see turbofan/permute.h. Each
// function calls a private operator, so compilers can trace it. None is differentiable. An optional
// tensor is an undefined one, and places, tokens and offsets are int32.
#pragma once

#include <ATen/core/Tensor.h>

namespace turbofan::permute {

using at::Tensor;

// Sizes are int32 or int64. The CPU refuses bad ones, and so does a GPU under TURBOFAN_DEBUG.
Tensor group_offsets(const Tensor &sizes, c10::SymInt rows);

struct Routes {
    Tensor offsets; // [experts + 1]
    Tensor tokens;  // each row's, or -1
    Tensor places;  // [tokens, top_k]: each route's row, or -1
    Tensor weights; // each row's, or 0, in fp32; undefined if none were given
};

// `experts` are int32 or int64, and `weights` optional.
Routes sort_routes(const Tensor &experts, const Tensor &weights, c10::SymInt expert_count);

// y[t] = the sum over j of weights[t, j] * rows[places[t, j]].
Tensor combine(const Tensor &rows, const Tensor &places, const Tensor &weights = {});

// combine(rows, places) and the fp32 values[places], in one launch. Each is optional.
std::tuple<Tensor, Tensor> unsort(const Tensor &rows, const Tensor &values, const Tensor &places);

// y[r] = weights[r] * x[tokens[r]].
Tensor gather(const Tensor &x, const Tensor &tokens, const Tensor &weights = {});

// The fp32 dot product of x[t] and rows[places[t, j]]. These places may also be int64.
Tensor row_dots(const Tensor &x, const Tensor &rows, const Tensor &places);

// For each group, the sum over its rows r of weights[r] * x[tokens[r]]. Those two are optional.
Tensor group_sums(const Tensor &x, const Tensor &offsets, const Tensor &tokens,
                  const Tensor &weights, at::ScalarType dtype);

// total[targets[r]] += x[r], for int32 targets in any order.
void add_rows(const Tensor &total, const Tensor &targets, const Tensor &x);

} // namespace turbofan::permute
