// glu, of two tensors, and its gradient.
#include "common/registration.h"
#include "common/rows.h"
#include "launch.h"

namespace turbofan::glu {
namespace {

void check_sides(const Tensor &gate, const Tensor &up) {
    check_floating("gate", gate, "gate", gate);
    check_has_rows("gate", gate);
    check_same_dtype("up", up, "gate", gate);
    check_shape("up", up, gate.sym_sizes(), "like gate");
}

template <bool IsMeta>
Tensor glu_fwd(const Tensor &gate, const Tensor &up, std::string_view activation, double alpha,
               std::optional<double> limit, double offset) {
    check_sides(gate, up);
    const Options options = Options::parse(activation, alpha, limit, offset);
    Tensor y = empty_like_shape(gate);
    if (!IsMeta) run({gate, up, {}, options}, {.y = data_of(y)});
    return y;
}

// `wanted` is for the results: (dgate, dup).
template <bool IsMeta>
std::tuple<Tensor, Tensor> glu_bwd(const Tensor &dy, const Tensor &gate, const Tensor &up,
                                   int64_t activation, double alpha, std::optional<double> limit,
                                   double offset, std::array<bool, 2> wanted) {
    check_sides(gate, up);
    check_like("dy", dy, "gate", gate);
    const Options options = options_of(activation, alpha, limit, offset);
    const Tensor dgate = wanted[0] ? empty_like_shape(gate) : Tensor();
    const Tensor dup = wanted[1] ? empty_like_shape(gate) : Tensor();
    if (!IsMeta) run({gate, up, {}, options}, dy, {.dgate = data_of(dgate), .dup = data_of(dup)});
    return {dgate, dup};
}

struct Glu : torch::autograd::Function<Glu> {
    static Tensor forward(AutogradContext *ctx, const Tensor &gate, const Tensor &up,
                          std::string_view activation, double alpha, std::optional<double> limit,
                          double offset) {
        const at::AutoDispatchBelowADInplaceOrView below_autograd;
        Options::parse(activation, alpha, limit, offset).save(ctx);
        ctx->save_for_backward({gate, up});
        return dispatched<glu_fwd<false>>("turbofan::glu")
            .call(gate, up, activation, alpha, limit, offset);
    }

    static variable_list backward(AutogradContext *ctx, const variable_list &grads) {
        const variable_list saved = ctx->get_saved_variables();
        const Options o = Options::restore(ctx);
        auto [dgate, dup] = Adapted<glu_bwd<false>>{"turbofan::_glu_bwd"}.call(
            grads[0], saved[0], saved[1], o.activation, o.alpha, o.limit, o.offset,
            needs_input_grads(ctx, {true, true}));
        return {dgate, dup, {}, {}, {}, {}};
    }
};

Tensor record_glu(const Tensor &gate, const Tensor &up, std::string_view activation, double alpha,
                  std::optional<double> limit, double offset) {
    return Glu::apply(gate, up, activation, alpha, limit, offset);
}

TORCH_LIBRARY_FRAGMENT(turbofan, library) {
    define(library, "glu(Tensor gate, Tensor up, str activation='silu', *, float alpha=1.0, "
                    "float? limit=None, float offset=0.0) -> Tensor");
    implement<glu_fwd<false>, glu_fwd<true>>(library, "glu");
    implement_autograd<record_glu>(library, "glu");

    define(library, "_glu_bwd(Tensor dy, Tensor gate, Tensor up, int activation, float alpha, "
                    "float? limit, float offset, bool[2] wanted) -> (Tensor? dgate, Tensor? dup)");
    implement_adapted<glu_bwd<false>, glu_bwd<true>>(library, "_glu_bwd");
    refuse_double_backward(library, "_glu_bwd");
}

} // namespace
} // namespace turbofan::glu
