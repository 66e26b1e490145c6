// The public attention operators. They differ only in how q, k and v arrive, and on how many ranks.
#include <ATen/ops/randint.h>
#include <ATen/ops/zeros.h>

#include "usp/autograd.h"

namespace turbofan {
namespace {

// What follows q, k and v in every schema.
constexpr const char *OPTIONS =
    "float dropout_p=0.0, float? softmax_scale=None, bool causal=False, "
    "int[] window_size=[-1, -1], Tensor? bias=None, Tensor? alibi_slopes=None, "
    "bool deterministic=False, bool return_lse=False, bool return_attn_probs=False, "
    "Tensor? sink=None, *, float softcap=0.0, Tensor? mask=None, bool bias_before_scale=False, "
    "Tensor? seqlens_q=None, Tensor? seqlens_k=None, str backend='auto', Tensor? dropout_seed=None";

struct Request {
    Operands operands;
    Settings settings;
    bool wants_lse, wants_probs;
    std::optional<Grid> grid;
};

// A kernel that takes `Function`'s arguments after the first, and then OPTIONS.
template <auto Function> struct WithOptions;

template <typename Result, typename... Inputs, Result (*Function)(Request &, Inputs...)>
struct WithOptions<Function> {
    using Optional = const OptionalTensor &;

    static Result kernel(Inputs... inputs, double dropout, std::optional<double> scale, bool causal,
                         at::IntArrayRef window, Optional bias, Optional slopes, bool deterministic,
                         bool wants_lse, bool wants_probs, Optional sink, double softcap,
                         Optional mask, bool bias_before_scale, Optional lengths_q,
                         Optional lengths_k, std::string_view backend, Optional seed) {
        TORCH_CHECK_VALUE(window.size() == 2, "window_size is ", window,
                          "; it must be (left, right)");
        check_backend_name("backend", backend);
        if (backend == "auto" && !cudnn_is_switched_on()) backend = AUTO_WITHOUT_CUDNN;
        Request request{{.bias = bias,
                         .sink = sink,
                         .mask = mask,
                         .slopes = slopes,
                         .seed = seed,
                         .lengths_q = lengths_q,
                         .lengths_k = lengths_k},
                        {dropout, scale, causal, window[0], window[1], softcap, bias_before_scale,
                         deterministic, std::string(backend), /*fp8=*/false},
                        wants_lse,
                        wants_probs};
        return Function(request, std::forward<Inputs>(inputs)...);
    }
};

// Below here, None in place of k or v would mean that they are packed.
Tensor required(const char *name, const Tensor &t, const Tensor &q) {
    check_on_device(name, t, "q", q);
    return t;
}

void set_qkv(Operands &x, const Tensor &q, const Tensor &k, const Tensor &v) {
    x.q = required("q", q, q);
    x.k = required("k", k, q);
    x.v = required("v", v, q);
}

// Only the gradients of q and the bias can differ from run to run.
void drop_idle_determinism(Request &request) {
    request.settings.deterministic &= any_needs_gradient(request.operands.q, request.operands.bias);
}

std::vector<Tensor> attend(Request &request) {
    Operands &x = request.operands;
    drop_idle_determinism(request);
    if (request.settings.dropout > 0 && !x.seed) {
        check_attention(x, request.settings, request.wants_probs);
        const c10::SymDimVector shape{x.sequences(), x.q.sym_size(-2)};
        const at::TensorOptions longs = x.q.options().dtype(at::kLong);
        // An ATen operator above autograd, so that compilers, graphs and checkpoints see the draw.
        x.seed = TORCH_GUARD_OR_FALSE(x.q.sym_numel().sym_eq(0))
                     ? at::zeros({}, longs).expand_symint(shape)
                     : at::randint_symint(std::numeric_limits<int64_t>::max(), shape, longs);
    }
    auto [out, lse, probs] =
        request.grid ? attend_over_ranks(x, request.settings, *request.grid, request.wants_lse)
                     : dispatch_attn_fwd(x, request.settings, request.wants_probs);
    std::vector<Tensor> results{out};
    if (request.wants_lse) results.push_back(lse);
    if (request.wants_probs) results.push_back(probs);
    return results;
}

std::vector<Tensor> flash_attn_func(Request &request, const Tensor &q, const Tensor &k,
                                    const Tensor &v) {
    set_qkv(request.operands, q, k, v);
    return attend(request);
}

std::vector<Tensor> flash_attn_qkvpacked_func(Request &request, const Tensor &qkv) {
    request.operands.q = required("qkv", qkv, qkv);
    return attend(request);
}

std::vector<Tensor> flash_attn_kvpacked_func(Request &request, const Tensor &q, const Tensor &kv) {
    request.operands.q = required("q", q, q);
    request.operands.k = required("kv", kv, q);
    return attend(request);
}

// The kernels find their work from the offsets, so the longest lengths go no further.
std::vector<Tensor> flash_attn_varlen_func(Request &request, const Tensor &q, const Tensor &k,
                                           const Tensor &v, const Tensor &offsets_q,
                                           const Tensor &offsets_k, c10::SymInt longest_q,
                                           c10::SymInt longest_k) {
    set_qkv(request.operands, q, k, v);
    request.operands.offsets_q = required("cu_seqlens_q", offsets_q, q);
    request.operands.offsets_k = required("cu_seqlens_k", offsets_k, q);
    for (const auto &[name, longest] :
         {std::pair{"max_seqlen_q", std::move(longest_q)}, {"max_seqlen_k", std::move(longest_k)}})
        TORCH_CHECK_VALUE(!TORCH_GUARD_OR_FALSE(longest.sym_lt(0)), name, " is ", longest,
                          "; it must not be negative");
    return attend(request);
}

template <auto Function> struct InFp8;

template <typename... Inputs, std::vector<Tensor> (*Function)(Request &, Inputs...)>
struct InFp8<Function> {
    static std::vector<Tensor> call(Request &request, Inputs... inputs) {
        request.settings.fp8 = true;
        return Function(request, std::forward<Inputs>(inputs)...);
    }
};

// What OverRanks puts after an operator's inputs.
constexpr const char *GROUPS = "str ulysses_group, int ulysses_rank, int ulysses_size, "
                               "str ring_group, int ring_rank, int ring_size, str layout";

template <auto Function> struct OverRanks;

template <typename... Inputs, std::vector<Tensor> (*Function)(Request &, Inputs...)>
struct OverRanks<Function> {
    static std::vector<Tensor> call(Request &request, Inputs... inputs,
                                    std::string_view ulysses_group, int64_t ulysses_rank,
                                    int64_t ulysses_size, std::string_view ring_group,
                                    int64_t ring_rank, int64_t ring_size, std::string_view layout) {
        TORCH_CHECK_VALUE(layout == "contiguous" || layout == "zigzag", "layout is '", layout,
                          "'; it must be 'contiguous' or 'zigzag'");
        TORCH_CHECK_VALUE(!request.wants_probs,
                          "return_attn_probs is True; under USP it must be False");
        const Grid grid{{ulysses_group, ulysses_rank, ulysses_size},
                        {ring_group, ring_rank, ring_size},
                        layout == "zigzag"};
        check_grid(request.operands, grid);
        if (grid.ulysses.size > 1 || grid.ring.size > 1) request.grid = grid;
        return Function(request, std::forward<Inputs>(inputs)...);
    }
};

// A tensor with the shape and dtype that autocast would give `t`, and no contents.
Tensor as_autocast_would(const Tensor &t) {
    const c10::DeviceType device = t.device().type();
    if (t.is_meta() || !at::autocast::is_autocast_enabled(device) ||
        !at::autocast::is_eligible(t, device))
        return t;
    return at::empty({}, t.options().dtype(at::autocast::get_autocast_dtype(device)))
        .expand(t.sizes());
}

std::string attention_backend(Request &request, const Tensor &q, const Tensor &k, const Tensor &v,
                              const OptionalTensor &offsets_q, const OptionalTensor &offsets_k) {
    Operands &x = request.operands;
    set_qkv(x, q, k, v);
    x.offsets_q = offsets_q;
    x.offsets_k = offsets_k;
    drop_idle_determinism(request);
    return attn_backend_name(with_qkv_cast(x, as_autocast_would), request.settings,
                             request.wants_probs);
}

template <auto Function>
void define_public(torch::Library &library, const char *name, const char *inputs,
                   const char *result = "Tensor[]") {
    define(library, c10::str(name, "(", inputs, ", ", OPTIONS, ") -> ", result).c_str());
    library.impl(name, TORCH_FN(WithOptions<Function>::kernel));
}

template <auto Function>
void define_usp(torch::Library &library, const char *name, const char *inputs) {
    define_public<OverRanks<Function>::call>(library, name, c10::str(inputs, ", ", GROUPS).c_str());
}

TORCH_LIBRARY_FRAGMENT(turbofan, library) {
    define_attention_helpers(library);
    define_usp_helpers(library);
    const char *dense_inputs = "Tensor q, Tensor k, Tensor v";
    define_public<flash_attn_func>(library, "flash_attn_func", dense_inputs);
    define_public<flash_attn_qkvpacked_func>(library, "flash_attn_qkvpacked_func", "Tensor qkv");
    define_public<flash_attn_kvpacked_func>(library, "flash_attn_kvpacked_func",
                                            "Tensor q, Tensor kv");
    const char *varlen_inputs =
        "Tensor q, Tensor k, Tensor v, Tensor cu_seqlens_q, Tensor cu_seqlens_k, "
        "SymInt max_seqlen_q, SymInt max_seqlen_k";
    define_public<flash_attn_varlen_func>(library, "flash_attn_varlen_func", varlen_inputs);
    define_public<InFp8<flash_attn_func>::call>(library, "flash_attn_fp8_func", dense_inputs);
    define_public<InFp8<flash_attn_varlen_func>::call>(library, "_flash_attn_varlen_fp8_func",
                                                       varlen_inputs);
    define_usp<flash_attn_func>(library, "flash_attn_usp_func", dense_inputs);
    define_usp<flash_attn_varlen_func>(library, "flash_attn_varlen_usp_func", varlen_inputs);
    define_usp<InFp8<flash_attn_func>::call>(library, "flash_attn_fp8_usp_func", dense_inputs);
    define_usp<InFp8<flash_attn_varlen_func>::call>(library, "_flash_attn_varlen_fp8_usp_func",
                                                    varlen_inputs);
    define_public<attention_backend>(
        library, "attention_backend",
        "Tensor q, Tensor k, Tensor v, Tensor? cu_seqlens_q=None, Tensor? cu_seqlens_k=None",
        "str");
}

} // namespace
} // namespace turbofan
