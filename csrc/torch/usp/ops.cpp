// The USP operators, and _usp_fwd and _usp_bwd, which they are made of, under autograd.
#include "usp.h"

namespace turbofan::usp {
namespace {

using attention::BACKWARD_FIELDS;
using attention::pop_fields;
using attention::push_fields;
using attention::SHARED_FIELDS;
using attention::Stack;

constexpr attention::Field<Grid> GRID_FIELDS[] = {
    {"ulysses_group", &Grid::ulysses_group},
    {"ulysses_rank", &Grid::ulysses_rank},
    {"ulysses_size", &Grid::ulysses_size},
    {"ring_group", &Grid::ring_group},
    {"ring_rank", &Grid::ring_rank},
    {"ring_size", &Grid::ring_size},
    // The public operators have only the fields above.
    {"zigzag", &Grid::zigzag},
    {"same_sequences", &Grid::same_sequences},
};
constexpr std::span GROUP_FIELDS = std::span(GRID_FIELDS).first<6>();

// ---- Private operators

Stack stack_of(const Arguments &x, const Grid &g) {
    Stack stack;
    push_fields(stack, SHARED_FIELDS, x);
    push_fields(stack, GRID_FIELDS, g);
    return stack;
}

variable_list dispatch_forward(const Arguments &x, const Grid &g, bool wants_lse) {
    static const c10::OperatorHandle op = attention::handle_of("turbofan::_usp_fwd");
    Stack stack = stack_of(x, g);
    torch::jit::push(stack, wants_lse, x.wants_remainder);
    return attention::results_of(op, stack);
}

// Gradients are materialised, so that a rank whose loss leaves lse out exchanges what the others
// do.
struct UspAttention : torch::autograd::Function<UspAttention> {
    // The first four are x's differentiable tensors again, where autograd can see them. The results
    // are out, and lse if it is wanted; `all` gets the operator's.
    static variable_list forward(AutogradContext *ctx, const Tensor &, const OptionalTensor &,
                                 const OptionalTensor &, const OptionalTensor &, const Arguments &x,
                                 const Grid &g, bool wants_lse, Results *all) {
        const at::AutoDispatchBelowADInplaceOrView below_autograd;
        std::ranges::move(dispatch_forward(x, g, wants_lse), all->begin());
        const auto &[out, lse, held_q, held_k, held_v, held_out, held_lse, remainder] = *all;
        Arguments saved = x;
        const bool moves = g.moves_rows(x);
        if (moves) saved.q = held_q, saved.k = held_k, saved.v = held_v;
        attention::save_call(ctx, saved, moves ? held_out : out, moves ? held_lse : lse, remainder);

        std::vector<int64_t> orders;
        for (const Tensor *t : {&x.q, &x.keys(), &x.values()})
            for (const int64_t dim : attention::memory_order(*t)) orders.push_back(dim);
        ctx->saved_data["orders"] = orders;
        ctx->saved_data["kv_heads"] = x.keys().sym_size(-2);
        Stack grid;
        push_fields(grid, GRID_FIELDS, g);
        ctx->saved_data["grid"] = c10::ivalue::Tuple::create(std::move(grid));
        return wants_lse ? variable_list{out, lse} : variable_list{out};
    }

    static variable_list backward(AutogradContext *ctx, const variable_list &grads) {
        static const c10::OperatorHandle op = attention::handle_of("turbofan::_usp_bwd");
        auto [x, b] = attention::saved_call(ctx);
        b.dout = grads[0];
        if (grads.size() > 1) b.dlse = grads[1];
        Stack grid = ctx->saved_data["grid"].toTupleRef().elements().vec();
        Stack stack = stack_of(x, pop_fields<Grid>(grid, GRID_FIELDS));
        push_fields(stack, BACKWARD_FIELDS, b);
        torch::jit::push(stack, ctx->saved_data["kv_heads"].toSymInt(),
                         ctx->saved_data["orders"].toIntVector());
        variable_list results = attention::results_of(op, stack);
        results.erase(results.begin() + 3); // there is no bias
        results.resize(8);
        refuse_second_order("turbofan::_usp_bwd", results, grads);
        return results;
    }
};

Results record_forward(const Arguments &x, const Grid &g, bool wants_lse) {
    Results all;
    std::ranges::move(
        UspAttention::apply(x.q, x.k, x.v, x.sink, attention::for_training(x), g, wants_lse, &all),
        all.begin());
    return all;
}

template <auto Forward> void forward_kernel(Stack &stack) {
    bool wants_lse = false, wants_remainder = false;
    torch::jit::pop(stack, wants_lse, wants_remainder);
    const auto g = pop_fields<Grid>(stack, GRID_FIELDS);
    auto x = pop_fields<Arguments>(stack, SHARED_FIELDS);
    x.wants_remainder = wants_remainder;
    attention::push_results(stack, Forward(x, g, wants_lse));
}

template <auto Backward> void backward_kernel(Stack &stack) {
    Shards shards;
    torch::jit::pop(stack, shards.kv_heads, shards.orders);
    const auto b = pop_fields<BackwardArguments>(stack, BACKWARD_FIELDS);
    const auto g = pop_fields<Grid>(stack, GRID_FIELDS);
    const auto x = pop_fields<Arguments>(stack, SHARED_FIELDS);
    attention::push_results(stack, Backward(x, g, b, shards));
}

// ---- Public operators

Grid pop_grid(Stack &stack) {
    const auto layout = torch::jit::pop(stack).to<std::string>();
    TORCH_CHECK_VALUE(layout == "contiguous" || layout == "zigzag", "layout is '", layout,
                      "'; it must be 'contiguous' or 'zigzag'");
    auto g = pop_fields<Grid>(stack, GROUP_FIELDS);
    g.zigzag = layout == "zigzag";
    return g;
}

bool is_same(const OptionalTensor &a, const OptionalTensor &b) {
    return a && b ? a->is_same(*b) : !a && !b;
}

void define_usp(torch::Library &library, const char *name, attention::Form form, bool fp8 = false) {
    const auto kernel = [=](attention::Request &x, Stack &stack) {
        Grid g = pop_grid(stack);
        TORCH_CHECK_VALUE(!x.wants_probs, "return_attn_probs is True; under USP it must be False");
        check_grid(x, g);
        x.fp8 = fp8;
        form.pop(stack, x);
        g.same_sequences = is_same(x.offsets_q, x.offsets_k) && is_same(x.lengths_q, x.lengths_k);
        return attention::attend(x, [&](const Arguments &call) {
            return g.ulysses_size > 1 || g.ring_size > 1 ? dispatch_forward(call, g, x.wants_lse)
                                                         : attention::dispatch_forward(call);
        });
    };
    attention::define_public(
        library, name,
        c10::str(form.schema, ", ", attention::schema_of(GROUP_FIELDS), ", str layout"), "Tensor[]",
        kernel);
}

TORCH_LIBRARY_FRAGMENT(turbofan, library) {
    using attention::schema_of;
    const std::string call = c10::str(schema_of(SHARED_FIELDS), ", ", schema_of(GRID_FIELDS), ", ");
    attention::define_forward(
        library, "_usp_fwd", call + "bool wants_lse, bool wants_remainder",
        "Tensor? out, Tensor? lse, Tensor? held_q, Tensor? held_k, "
        "Tensor? held_v, Tensor? held_out, Tensor? held_lse, Tensor? remainder",
        forward_kernel<forward>, forward_kernel<forward_meta>, forward_kernel<record_forward>);
    attention::define_backward(
        library, "_usp_bwd", call + schema_of(BACKWARD_FIELDS) + ", SymInt kv_heads, int[] orders",
        backward_kernel<backward>, backward_kernel<backward_meta>);

    define_usp(library, "flash_attn_usp_func", attention::DENSE);
    define_usp(library, "flash_attn_varlen_usp_func", attention::VARLEN);
    define_usp(library, "flash_attn_fp8_usp_func", attention::DENSE, /*fp8=*/true);
    define_usp(library, "_flash_attn_varlen_fp8_usp_func", attention::VARLEN, /*fp8=*/true);
}

} // namespace

} // namespace turbofan::usp
