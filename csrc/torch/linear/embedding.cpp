// An embedding whose backward adds its tokens' rows to Megatron's main_grad, as main_grad.cpp does
// a product. No gradient of the weight's size is made.
#include <ATen/ops/embedding.h>

#include "common/rows.h"
#include "linear.h"
#include "permute/permute.h"

namespace turbofan::linear {
namespace {

// Returns a receipt, as add_to_main_grad() does.
template <bool IsMeta>
Tensor rows_kernel(const Tensor &handle, const Tensor &tokens, const Tensor &dy, int64_t rows) {
    if (!IsMeta) {
        const Tensor total = claim_main_grad(handle).total;
        check_floating("main_grad", total, "dy", dy);
        check_shape("main_grad", total, {rows, dy.size(-1)}, "like weight");
        permute::add_rows(total, tokens.reshape(-1).to(at::kInt), as_matrix(dy));
    }
    return at::empty_symint({rows, dy.sym_size(-1), 0}, dy.options());
}

struct Embedding : torch::autograd::Function<Embedding> {
    static Tensor forward(AutogradContext *ctx, const Tensor &weight, const Tensor &tokens,
                          const Tensor &handle) {
        const at::AutoDispatchBelowADInplaceOrView below_autograd;
        Tensor y = at::embedding(weight, tokens);
        ctx->save_for_backward({tokens, handle});
        ctx->saved_data["rows"] = weight.size(0);
        return y;
    }

    static variable_list backward(AutogradContext *ctx, const variable_list &dy) {
        variable_list grads(3);
        {
            const at::NoGradGuard no_grad;
            const variable_list saved = ctx->get_saved_variables();
            const Tensor receipt =
                dispatched<rows_kernel<false>>("turbofan::_add_rows_to_main_grad")
                    .call(saved[1], saved[0], dy[0], ctx->saved_data["rows"].toInt());
            grads[0] = placeholder(saved[1], receipt, true);
        }
        refuse_second_order("turbofan::_embedding", grads, dy);
        return grads;
    }
};

Tensor embedding(const Tensor &weight, const Tensor &tokens, const Tensor &handle) {
    return Embedding::apply(weight, tokens, handle);
}

TORCH_LIBRARY_FRAGMENT(turbofan, library) {
    define(library, "_embedding(Tensor weight, Tensor tokens, Tensor handle) -> Tensor");
    library.impl("_embedding", TORCH_FN(embedding));
    define_with_handle(
        library,
        "_add_rows_to_main_grad(Tensor handle, Tensor tokens, Tensor dy, int rows) -> Tensor");
    implement<rows_kernel<false>, rows_kernel<true>>(library, "_add_rows_to_main_grad");
}

} // namespace
} // namespace turbofan::linear
