// The private operators behind permute.h. Each has a Meta kernel, which checks the arguments and
// allocates the results, and a kernel that calls it and then has the C API fill them. A result
// that was not asked for has no elements.
//
// The dispatcher takes no SymInt reference. NOLINTBEGIN(performance-unnecessary-value-param)
#include <ATen/ops/sort.h>

#include "common/registration.h"
#include "permute.h"

namespace turbofan::permute {
namespace {

// ---- Tensors for C

void check_indices(const char *name, const Tensor &t, int64_t rank, const char *dimensions) {
    TORCH_CHECK_TYPE(t.scalar_type() == at::kInt || t.scalar_type() == at::kLong, name, " is ",
                     dtype_name(t.scalar_type()), "; it must be int32 or int64");
    check_dimensions(name, t, rank, dimensions);
}

void check_route_indices(const char *name, const Tensor &t) {
    check_indices(name, t, 2, "tokens and top_k");
    const auto tokens = t.sym_size(0).maybe_as_int(), top_k = t.sym_size(1).maybe_as_int();
    raise_unless_ok(tfan_check_routes(tokens.value_or(0), top_k.value_or(0)));
}

void check_weights(const OptionalTensor &weights, c10::SymIntArrayRef shape, const char *first_name,
                   const Tensor &first) {
    if (!weights) return;
    check_floating("weights", *weights, first_name, first);
    check_shape("weights", *weights, shape, "one for each route");
}

void check_table(const char *name, const Tensor &t, const char *first_name, const Tensor &first) {
    check_floating(name, t, first_name, first);
    check_dimensions(name, t, 2, "rows and columns");
}

Tensor empty_beside(const Tensor &t, c10::SymIntArrayRef shape, at::ScalarType type) {
    return at::empty_symint(shape, t.options().dtype(type));
}

// Of a vector, or of a dense matrix.
tfan_indices indices_of(const Tensor &t) {
    return {data_of(t), t.scalar_type() == at::kLong, t.dim() == 1 ? t.stride(0) : 1};
}

template <typename T> T *elements_of(const Tensor &t) { return static_cast<T *>(data_of(t)); }

Tensor dense(const OptionalTensor &t, at::ScalarType type) {
    if (!t) return {};
    return (t->scalar_type() == type ? *t : t->to(type)).contiguous();
}

// Each holds the copies that C needed.
struct Table {
    Tensor tensor;

    explicit Table(const Tensor &t) : tensor(t.stride(1) == 1 ? t : t.contiguous()) {}

    [[nodiscard]] tfan_table params() const {
        return {data_of(tensor), dtype_of(tensor), tensor.size(0), tensor.size(1),
                tensor.stride(0)};
    }
};

struct Terms {
    Table table;
    Tensor places, weights;

    Terms(const Tensor &rows, const OptionalTensor &places, const OptionalTensor &weights)
        : table(rows), places(dense(places, at::kInt)), weights(dense(weights, at::kFloat)) {}

    [[nodiscard]] tfan_terms params() const {
        return {table.params(), elements_of<int32_t>(places), elements_of<float>(weights)};
    }
};

// ---- Sorting

Tensor offsets_meta(const Tensor &sizes, c10::SymInt) {
    check_indices("group_sizes", sizes, 1, "groups");
    return empty_beside(sizes, {sizes.sym_size(0) + 1}, at::kInt);
}

Tensor offsets_kernel(const Tensor &sizes, c10::SymInt rows) {
    if (!sizes.is_cpu() && is_debugging()) offsets_kernel(sizes.cpu(), rows);
    Tensor offsets = offsets_meta(sizes, rows);
    const tfan_group_offsets_params p{.sizes = indices_of(sizes),
                                      .count = sizes.size(0),
                                      .rows = rows.expect_int(),
                                      .offsets = elements_of<int32_t>(offsets)};
    const Call call(sizes);
    raise_unless_ok(tfan_group_offsets(&p, &call.device));
    return offsets;
}

using Sorted = std::tuple<Tensor, Tensor, Tensor, Tensor>;

Sorted sort_meta(const Tensor &experts, const OptionalTensor &weights, c10::SymInt expert_count) {
    check_route_indices("experts", experts);
    check_weights(weights, experts.sym_sizes(), "experts", experts);
    raise_unless_ok(tfan_check_expert_count(expert_count.maybe_as_int().value_or(1)));
    const c10::SymInt routes = experts.sym_numel();
    return {empty_beside(experts, {expert_count + 1}, at::kInt),
            empty_beside(experts, {routes}, at::kInt), empty_like_shape(experts, at::kInt),
            empty_beside(experts, {weights ? routes : 0}, at::kFloat)};
}

Sorted sort_kernel(const Tensor &experts, const OptionalTensor &weights, c10::SymInt expert_count) {
    Sorted results = sort_meta(experts, weights, expert_count);
    const auto &[offsets, tokens, places, row_weights] = results;
    const Tensor dense_experts = experts.contiguous(), dense_weights = dense(weights, at::kFloat);
    const tfan_sort_routes_params p{.tokens = experts.size(0),
                                    .top_k = experts.size(1),
                                    .expert_count = expert_count.expect_int(),
                                    .experts = indices_of(dense_experts),
                                    .weights = elements_of<float>(dense_weights),
                                    .offsets = elements_of<int32_t>(offsets),
                                    .places = elements_of<int32_t>(places),
                                    .row_tokens = elements_of<int32_t>(tokens),
                                    .row_weights = elements_of<float>(row_weights)};
    call_c<tfan_sort_routes_workspace, tfan_sort_routes>(p, experts);
    return results;
}

// ---- Sums

std::tuple<Tensor, Tensor> combine_meta(const Tensor &rows, const Tensor &places,
                                        const OptionalTensor &weights,
                                        const OptionalTensor &values) {
    check_table("rows", rows, "rows", rows);
    check_dtype("places", places, at::kInt, "rows", rows);
    check_route_indices("places", places);
    check_weights(weights, places.sym_sizes(), "rows", rows);
    if (values) {
        check_dtype("values", *values, at::kFloat, "rows", rows);
        check_shape("values", *values, {rows.sym_size(0)}, "one for each row");
    }
    return {empty_beside(rows, {places.sym_size(0), rows.sym_size(1)}, rows.scalar_type()),
            values ? empty_like_shape(places, at::kFloat) : empty_beside(rows, {0}, at::kFloat)};
}

std::tuple<Tensor, Tensor> combine_kernel(const Tensor &rows, const Tensor &places,
                                          const OptionalTensor &weights,
                                          const OptionalTensor &values) {
    const auto [y, route_values] = combine_meta(rows, places, weights, values);
    const Terms terms(rows, places, weights);
    const Tensor row_values = dense(values, at::kFloat);
    const tfan_combine_params p{.tokens = places.size(0),
                                .top_k = places.size(1),
                                .terms = terms.params(),
                                .y = data_of(y),
                                .row_values = elements_of<float>(row_values),
                                .route_values = elements_of<float>(route_values)};
    const Call call(rows);
    raise_unless_ok(tfan_combine(&p, &call.device));
    return {y, route_values};
}

Tensor dots_meta(const Tensor &x, const Tensor &rows, const Tensor &places) {
    check_table("x", x, "x", x);
    check_table("rows", rows, "x", x);
    check_same_dtype("rows", rows, "x", x);
    check_on_device("places", places, "x", x);
    check_route_indices("places", places);
    check_shape("x", x, {places.sym_size(0), rows.sym_size(1)}, "a row for each token");
    return empty_like_shape(places, at::kFloat);
}

Tensor dots_kernel(const Tensor &x, const Tensor &rows, const Tensor &places) {
    Tensor dots = dots_meta(x, rows, places);
    const Table of_x(x), of_rows(rows);
    const Tensor dense_places = places.contiguous();
    const tfan_row_dots_params p{.x = of_x.params(),
                                 .table = of_rows.params(),
                                 .top_k = places.size(1),
                                 .places = indices_of(dense_places),
                                 .dots = elements_of<float>(dots)};
    const Call call(x);
    raise_unless_ok(tfan_row_dots(&p, &call.device));
    return dots;
}

Tensor sums_meta(const Tensor &x, const Tensor &offsets, const OptionalTensor &tokens,
                 const OptionalTensor &weights, at::ScalarType dtype) {
    check_table("x", x, "x", x);
    check_dtype("offsets", offsets, at::kInt, "x", x);
    check_dimensions("offsets", offsets, 1, "groups + 1");
    if (tokens) {
        check_dtype("tokens", *tokens, at::kInt, "x", x);
        check_dimensions("tokens", *tokens, 1, "rows");
    }
    check_weights(weights, {tokens.value_or(x).sym_size(0)}, "x", x);
    Tensor sums = empty_beside(x, {offsets.sym_size(0) - 1, x.sym_size(1)}, dtype);
    check_floating("sums", sums, "x", x);
    return sums;
}

Tensor sums_kernel(const Tensor &x, const Tensor &offsets, const OptionalTensor &tokens,
                   const OptionalTensor &weights, at::ScalarType dtype) {
    Tensor sums = sums_meta(x, offsets, tokens, weights, dtype);
    const Terms terms(x, tokens, weights);
    const Tensor dense_offsets = offsets.contiguous();
    const tfan_group_sums_params p{.groups = {elements_of<int32_t>(dense_offsets), sums.size(0)},
                                   .rows = tokens.value_or(x).size(0),
                                   .terms = terms.params(),
                                   .sums = data_of(sums),
                                   .sums_dtype = dtype_of(sums)};
    call_c<tfan_group_sums_workspace, tfan_group_sums>(p, x);
    return sums;
}

// The stable sort fixes the order of each row's sum.
template <bool IsMeta>
void add_kernel(const Tensor &total, const Tensor &targets, const Tensor &x) {
    check_table("x", x, "x", x);
    check_table("total", total, "x", x);
    check_shape("total", total, {total.sym_size(0), x.sym_size(1)}, "with x's columns");
    TORCH_CHECK_VALUE(total.is_contiguous(), "total has strides ", total.sym_strides(),
                      "; it must be contiguous");
    check_dtype("targets", targets, at::kInt, "x", x);
    check_shape("targets", targets, {x.sym_size(0)}, "one for each row of x");
    if (IsMeta) return;
    const auto [sorted, order] = at::sort(targets.contiguous(), std::optional(true));
    const Terms terms(x, order, {});
    const tfan_add_rows_params p{.count = x.size(0),
                                 .targets = elements_of<int32_t>(sorted),
                                 .places = elements_of<int32_t>(terms.places),
                                 .table = terms.table.params(),
                                 .total = data_of(total),
                                 .total_dtype = dtype_of(total),
                                 .total_rows = total.size(0)};
    call_c<tfan_add_rows_workspace, tfan_add_rows>(p, x);
}

TORCH_LIBRARY_FRAGMENT(turbofan, library) {
    define(library, "_group_offsets(Tensor group_sizes, SymInt rows) -> Tensor");
    implement<offsets_kernel, offsets_meta>(library, "_group_offsets");

    define(library, "_sort_routes(Tensor experts, Tensor? weights, SymInt expert_count) -> "
                    "(Tensor offsets, Tensor tokens, Tensor places, Tensor row_weights)");
    implement<sort_kernel, sort_meta>(library, "_sort_routes");

    define(library, "_combine(Tensor rows, Tensor places, Tensor? weights, Tensor? values) -> "
                    "(Tensor y, Tensor route_values)");
    implement<combine_kernel, combine_meta>(library, "_combine");

    define(library, "_row_dots(Tensor x, Tensor rows, Tensor places) -> Tensor");
    implement<dots_kernel, dots_meta>(library, "_row_dots");

    define(library, "_group_sums(Tensor x, Tensor offsets, Tensor? tokens, Tensor? weights, "
                    "int dtype) -> Tensor");
    implement_adapted<sums_kernel, sums_meta>(library, "_group_sums");

    define(library, "_add_rows(Tensor(a!) total, Tensor targets, Tensor x) -> ()");
    implement<add_kernel<false>, add_kernel<true>>(library, "_add_rows");

    for (const char *name : {"_sort_routes", "_combine", "_row_dots", "_group_sums"})
        refuse_double_backward(library, name);
}

std::tuple<Tensor, Tensor> call_combine(const Tensor &rows, const Tensor &places,
                                        const Tensor &weights, const Tensor &values) {
    return dispatched<combine_kernel>("turbofan::_combine")
        .call(rows, places, if_defined(weights), if_defined(values));
}

} // namespace

Tensor group_offsets(const Tensor &sizes, c10::SymInt rows) {
    return dispatched<offsets_kernel>("turbofan::_group_offsets").call(sizes, std::move(rows));
}

Routes sort_routes(const Tensor &experts, const Tensor &weights, c10::SymInt expert_count) {
    const auto [offsets, tokens, places, row_weights] =
        dispatched<sort_kernel>("turbofan::_sort_routes")
            .call(experts, if_defined(weights), std::move(expert_count));
    return {offsets, tokens, places, weights.defined() ? row_weights : Tensor()};
}

Tensor combine(const Tensor &rows, const Tensor &places, const Tensor &weights) {
    return std::get<0>(call_combine(rows, places, weights, {}));
}

std::tuple<Tensor, Tensor> unsort(const Tensor &rows, const Tensor &values, const Tensor &places) {
    if (!values.defined()) return {rows.defined() ? combine(rows, places) : Tensor(), Tensor()};
    if (rows.defined()) return call_combine(rows, places, {}, values);
    return {Tensor(),
            std::get<1>(call_combine(values.unsqueeze(1).slice(1, 0, 0), places, {}, values))};
}

Tensor gather(const Tensor &x, const Tensor &tokens, const Tensor &weights) {
    return combine(x, tokens.unsqueeze(1), weights.defined() ? weights.unsqueeze(1) : Tensor());
}

Tensor row_dots(const Tensor &x, const Tensor &rows, const Tensor &places) {
    return dispatched<dots_kernel>("turbofan::_row_dots").call(x, rows, places);
}

Tensor group_sums(const Tensor &x, const Tensor &offsets, const Tensor &tokens,
                  const Tensor &weights, at::ScalarType dtype) {
    return Adapted<sums_kernel>{"turbofan::_group_sums"}.call(x, offsets, if_defined(tokens),
                                                              if_defined(weights), dtype);
}

void add_rows(const Tensor &total, const Tensor &targets, const Tensor &x) {
    dispatched<add_kernel<false>>("turbofan::_add_rows").call(total, targets, x);
}

} // namespace turbofan::permute
// NOLINTEND(performance-unnecessary-value-param)
