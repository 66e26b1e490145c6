// _usp_fwd and _usp_bwd, which the USP operators are made of, under autograd and autocast.
#pragma once

#include "attention/autograd.h"
#include "run.h"

namespace turbofan {

// As FLAT_ARGUMENTS and Flat, for the Grid that follows them.
constexpr const char *FLAT_GRID =
    "str ulysses_group, int ulysses_rank, int ulysses_size, str ring_group, int ring_rank, "
    "int ring_size, bool zigzag, bool same_sequences";

template <auto Kernel> struct FlatGrid;

template <typename Result, typename... Rest,
          Result (*Kernel)(const Operands &, const Settings &, const Grid &, Rest...)>
struct FlatGrid<Kernel> {
    static Result call(const Operands &x, const Settings &s, std::string_view ulysses_group,
                       int64_t ulysses_rank, int64_t ulysses_size, std::string_view ring_group,
                       int64_t ring_rank, int64_t ring_size, bool zigzag, bool same_sequences,
                       Rest... rest) {
        return Kernel(x, s,
                      {{ulysses_group, ulysses_rank, ulysses_size},
                       {ring_group, ring_rank, ring_size},
                       zigzag,
                       same_sequences},
                      std::forward<Rest>(rest)...);
    }

    static Result dispatch(const char *name, const Operands &x, const Settings &s, const Grid &g,
                           Rest... rest) {
        return Flat<call>::dispatch(name, x, s, g.ulysses.group, g.ulysses.rank, g.ulysses.size,
                                    g.ring.group, g.ring.rank, g.ring.size, g.zigzag,
                                    g.same_sequences, std::forward<Rest>(rest)...);
    }
};

template <auto Kernel> constexpr auto flat_usp_kernel = Flat<FlatGrid<Kernel>::call>::kernel;

inline UspResults dispatch_usp_fwd(const Operands &x, const Settings &s, const Grid &g,
                                   bool wants_lse) {
    return FlatGrid<usp_fwd>::dispatch("turbofan::_usp_fwd", x, s, g, wants_lse);
}

// Gradients are materialised, so that a rank whose loss leaves lse out exchanges what the others
// do.
struct UspAttention : torch::autograd::Function<UspAttention> {
    using SavedGrid =
        std::tuple<std::string, int64_t, int64_t, std::string, int64_t, int64_t, bool, bool>;

    // The first four are x's differentiable tensors again, where autograd can see them. The results
    // are out, and lse if it is wanted; `all` gets the operator's.
    static variable_list forward(AutogradContext *ctx, const Tensor &, const OptionalTensor &,
                                 const OptionalTensor &, const OptionalTensor &, const Operands &x,
                                 const Settings &s, const Grid &g, bool wants_lse,
                                 UspResults *all) {
        const at::AutoDispatchBelowADInplaceOrView below_autograd;
        *all = dispatch_usp_fwd(x, s, g, wants_lse);
        const auto &[out, lse, held_q, held_k, held_v, held_out, held_lse] = *all;
        Operands saved = x;
        const bool moves = g.moves_rows(x);
        if (moves) saved.q = held_q, saved.k = held_k, saved.v = held_v;
        SavedCall::save(ctx, saved, s, moves ? held_out : out, moves ? held_lse : lse);

        std::vector<int64_t> orders;
        for (const Tensor *t : {&x.q, &x.keys(), &x.values()})
            for (const int64_t dim : memory_order(*t, leading_dimensions(*t)))
                orders.push_back(dim);
        ctx->saved_data["orders"] = orders;
        ctx->saved_data["kv_heads"] = x.keys().sym_size(-2);
        ctx->saved_data["grid"] =
            SavedGrid(g.ulysses.group, g.ulysses.rank, g.ulysses.size, g.ring.group, g.ring.rank,
                      g.ring.size, g.zigzag, g.same_sequences);
        return wants_lse ? variable_list{out, lse} : variable_list{out};
    }

    static variable_list backward(AutogradContext *ctx, const variable_list &grads) {
        const auto [x, s, out, lse, wanted] = SavedCall(ctx);
        const auto [ulysses_group, ulysses_rank, ulysses_size, ring_group, ring_rank, ring_size,
                    zigzag, same_sequences] = ctx->saved_data["grid"].to<SavedGrid>();
        const Grid g{{ulysses_group, ulysses_rank, ulysses_size},
                     {ring_group, ring_rank, ring_size},
                     zigzag,
                     same_sequences};
        auto [dq, dk, dv, no_dbias, dsink] = FlatGrid<usp_bwd>::dispatch(
            "turbofan::_usp_bwd", x, s, g, out, lse, grads[0],
            grads.size() > 1 ? OptionalTensor(grads[1]) : std::nullopt, wanted,
            ctx->saved_data["kv_heads"].toSymInt(), ctx->saved_data["orders"].toIntVector());
        variable_list results{dq, dk, dv, dsink, {}, {}, {}, {}, {}};
        refuse_second_order("turbofan::_usp_bwd", results, grads);
        return results;
    }
};

inline UspResults usp_fwd_autograd(const Operands &x, const Settings &s, const Grid &g,
                                   bool wants_lse) {
    if (!any_needs_gradient(x.q, x.k, x.v, x.sink)) {
        const at::AutoDispatchBelowADInplaceOrView below_autograd;
        return dispatch_usp_fwd(x, s, g, wants_lse);
    }
    UspResults all;
    const variable_list results =
        UspAttention::apply(x.q, x.k, x.v, x.sink, x, s, g, wants_lse, &all);
    std::get<0>(all) = results[0];
    if (wants_lse) std::get<1>(all) = results[1];
    return all;
}

inline Results attend_over_ranks(const Operands &x, const Settings &s, Grid g, bool wants_lse) {
    const auto is_same = [](const OptionalTensor &a, const OptionalTensor &b) {
        return a && b ? a->is_same(*b) : !a && !b;
    };
    g.same_sequences = is_same(x.offsets_q, x.offsets_k) && is_same(x.lengths_q, x.lengths_k);
    const UspResults all = dispatch_usp_fwd(x, s, g, wants_lse);
    return {std::get<0>(all), std::get<1>(all), {}};
}

inline void define_usp_helpers(torch::Library &library) {
    define(library, c10::str("_usp_fwd(", FLAT_ARGUMENTS, ", ", FLAT_GRID,
                             ", bool wants_lse) -> (Tensor? out, Tensor? lse, Tensor? held_q, "
                             "Tensor? held_k, Tensor? held_v, Tensor? held_out, Tensor? held_lse)")
                        .c_str());
    implement<flat_usp_kernel<usp_fwd>, flat_usp_kernel<usp_fwd_meta>>(library, "_usp_fwd");
    implement_autograd<flat_usp_kernel<usp_fwd_autograd>>(library, "_usp_fwd");
    Autocast<FlatGrid<dispatch_usp_fwd>::call>::implement(library, "_usp_fwd");

    define(library,
           c10::str("_usp_bwd(", FLAT_ARGUMENTS, ", ", FLAT_GRID,
                    ", Tensor out, Tensor lse, Tensor dout, Tensor? dlse, bool[5] wanted, "
                    "SymInt kv_heads, int[] orders) "
                    "-> (Tensor? dq, Tensor? dk, Tensor? dv, Tensor? dbias, Tensor? dsink)")
               .c_str());
    implement<flat_usp_kernel<usp_bwd>, flat_usp_kernel<usp_bwd_meta>>(library, "_usp_bwd");
    refuse_double_backward(library, "_usp_bwd");
}

} // namespace turbofan
