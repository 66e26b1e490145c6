// Our kernels for aten::_flash_attention_forward and _backward, through which torch's flash
// back end, its nested tensors and varlen_attn all go. Their shapes, and their bottom-right causal
// mask, are flash_attn_func's.
#include <ATen/Context.h>
#include <ATen/ExpandUtils.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/randint.h>
#include <ATen/record_function.h>

#include "backend.h"

namespace turbofan::attention {
namespace {

// A call's arguments by name, since torch's releases add some.
class AtenCall {
  public:
    AtenCall(const c10::OperatorHandle &op, const Stack &stack)
        : schema_(op.schema().arguments()), values_(torch::jit::last(stack, schema_.size())),
          is_read_(schema_.size()) {}

    const c10::IValue &operator[](std::string_view name) {
        const auto found = std::ranges::find(schema_, name, &c10::Argument::name);
        TORCH_CHECK(found != schema_.end(), "torch's flash attention has no argument ", name);
        is_read_[found - schema_.begin()] = true;
        return values_[found - schema_.begin()];
    }

    OptionalTensor tensor(std::string_view name) {
        const c10::IValue &value = (*this)[name];
        return value.isTensor() ? if_defined(value.toTensor()) : std::nullopt;
    }

    // An argument that is in use, and that nobody has read.
    [[nodiscard]] const char *unread() const {
        for (size_t i = 0; i < schema_.size(); i++)
            if (!is_read_[i] && !values_[i].isNone() &&
                !(values_[i].isBool() && !values_[i].toBool()))
                return schema_[i].name().c_str();
        return nullptr;
    }

  private:
    const std::vector<c10::Argument> &schema_;
    c10::ArrayRef<c10::IValue> values_;
    c10::SmallVector<bool, 24> is_read_;
};

// What both passes take.
Arguments arguments_of(AtenCall &call) {
    Arguments x{.q = call["query"].toTensor(), .k = call.tensor("key"), .v = call.tensor("value")};
    x.offsets_q = call.tensor("cum_seq_q");
    x.offsets_k = call.tensor("cum_seq_k");
    for (const char *hint : {"max_q", "max_k"}) call[hint];
    x.dropout = call["dropout_p"].toDouble();
    x.causal = call["is_causal"].toBool();
    x.scale = call["scale"].toOptional<double>();
    const auto side = [&](const char *name) {
        return std::max<int64_t>(call[name].toOptional<int64_t>().value_or(-1), -1);
    };
    x.window_left = side("window_size_left");
    x.window_right = side("window_size_right");
    x.backend = AUTO_WITHOUT_CUDNN;
    return x;
}

const char *argument_we_lack(const AtenCall &call, const Arguments &x) {
    return x.scale.value_or(0) < 0 ? "scale" : call.unread();
}

// torch keeps two words for dropout. The first is the first head's seed, and the others count on.
// Ours are int64 and torch's uint64, so that neither backward can take the other's for its own.
void seed_from(const Tensor &state, Arguments &x) {
    const int64_t sequences = x.sequences().expect_int(), heads = x.q.size(-2);
    x.seed = at::arange(sequences * heads, state.options()).add_(state[0]).view({sequences, heads});
}

// Compiled graphs count on the strides of empty_like(like).
Tensor strided_like(const Tensor &t, const Tensor &like) {
    if (t.strides() == like.strides()) return t;
    const std::vector<int64_t> strides = at::infer_dense_strides(t.sizes(), like.strides());
    for (int64_t i = 0; i < t.dim(); i++)
        if (t.size(i) > 1 && t.stride(i) != strides[i])
            return t.new_empty_strided(t.sizes(), strides).copy_(t);
    return t;
}

// torch saves no remainder, so the forward runs again. A row whose lse then differs has been merged
// with other keys' results, as in torch's context parallelism, and its out is not this call's.
OptionalTensor recomputed_remainder(Arguments x, const Tensor &lse) {
    if (x.q.scalar_type() == at::kFloat) return {};
    x.wants_remainder = true;
    const auto [out, own_lse, no_probs, remainder] = forward(x);
    return remainder.mul_(own_lse.eq(lse).unsqueeze(-1));
}

constexpr const char *PROFILED_AS = "turbofan::flash_attention";

// Each gives its results, or the name of an argument that leaves the call to torch.
using Outcome = std::variant<Stack, const char *>;

Outcome flash_forward(AtenCall &call) {
    Arguments x = arguments_of(call);
    if (const char *name = argument_we_lack(call, x)) return name;
    const at::TensorOptions unsigned_words = x.q.options().dtype(at::kUInt64);
    Tensor state = at::empty({2}, unsigned_words);
    if (x.dropout > 0) {
        state = at::randint(int64_t{1} << 62, {2}, x.q.options().dtype(at::kLong));
        seed_from(state, x);
    }
    RECORD_FUNCTION(PROFILED_AS, std::vector<c10::IValue>());
    const auto [out, lse, no_probs, no_remainder] = forward(x);
    return Stack{strided_like(out, x.q), lse, state, at::empty({}, unsigned_words),
                 at::empty({0}, x.q.options())};
}

Outcome flash_backward(AtenCall &call) {
    Arguments x = arguments_of(call);
    BackwardArguments b{.out = call["out"].toTensor(),
                        .lse = call["logsumexp"].toTensor(),
                        .dout = call["grad_out"].toTensor(),
                        .wanted = {true, true, true}};
    const Tensor state = call["rng_state"].toTensor();
    call["unused"];
    if (const char *name = argument_we_lack(call, x)) return name;
    if (x.dropout > 0) {
        if (state.scalar_type() != at::kLong) return "rng_state";
        seed_from(state, x);
    }
    RECORD_FUNCTION(PROFILED_AS, std::vector<c10::IValue>());
    b.remainder = recomputed_remainder(x, b.lse);
    const auto [dq, dk, dv, dbias, dsink] = backward(x, b);
    return Stack{strided_like(dq, x.q), strided_like(dk, x.keys()), strided_like(dv, x.values())};
}

void stand_in(torch::Library &library, const char *name, Outcome (*ours)(AtenCall &)) {
    using c10::DispatchKey;
    for (const DispatchKey key : {DispatchKey::CPU, DispatchKey::CUDA}) {
        const c10::OperatorHandle handle = handle_of(name);
        std::optional<c10::SafeKernelFunction> torchs;
        if (handle.hasKernelForDispatchKey(key))
            torchs.emplace(handle.getComputedKernelForDispatchKey(key));
        library.impl(name, key, boxed([=](const c10::OperatorHandle &op, Stack &stack) {
                         AtenCall call(op, stack);
                         Outcome outcome = ours(call);
                         if (const Stack *results = std::get_if<Stack>(&outcome)) {
                             torch::jit::drop(stack, op.schema().arguments().size());
                             stack.insert(stack.end(), results->begin(), results->end());
                             return;
                         }
                         TORCH_CHECK_NOT_IMPLEMENTED(torchs, "turbofan's ", name,
                                                     " does not support this ",
                                                     std::get<const char *>(outcome));
                         torchs->callBoxed(op, c10::DispatchKeySet(key), &stack);
                     }));
    }
}

// Destroying a library brings back the kernels that it covered.
void replace_flash_attention(bool is_on) {
    static auto &active = *new std::optional<torch::Library>; // outlives the dispatcher
    active.reset();
    if (!is_on) return;
    TORCH_CHECK_NOT_IMPLEMENTED(!at::globalContext().hasROCM(),
                                "torch's flash attention has other layouts on ROCm. Call "
                                "turbofan.scaled_dot_product_attention instead");
    // torch warns of each kernel that is covered.
    struct : c10::WarningHandler {
        void process(const c10::Warning &) override {}
    } silence;
    const c10::WarningUtils::WarningHandlerGuard quiet(&silence);
    active.emplace(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
    stand_in(*active, "aten::_flash_attention_forward", flash_forward);
    stand_in(*active, "aten::_flash_attention_backward", flash_backward);
}

TORCH_LIBRARY_FRAGMENT(turbofan, library) {
    library.def("_replace_flash_attention(bool is_on) -> ()", replace_flash_attention);
}

} // namespace
} // namespace turbofan::attention
