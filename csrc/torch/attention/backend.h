// What a back end provides, and what it may use.
#pragma once

#include <ATen/Context.h>

#include "attention.h"

namespace turbofan::attention {

// A bit for each of FIELDS.
using OptionSet = uint64_t;
static_assert(std::size(FIELDS) <= 64);

// By their public names. A name that no field has does not compile.
consteval OptionSet options_named(std::initializer_list<std::string_view> names) {
    OptionSet options = 0;
    for (const std::string_view name : names) {
        const OptionSet before = options;
        for (size_t i = 0; i < std::size(FIELDS); i++)
            if (FIELDS[i].public_name == name) options |= OptionSet{1} << i;
        if (options == before) throw std::invalid_argument("unknown or repeated option");
    }
    return options;
}

struct Backend {
    const char *name;
    OptionSet options;          // a call that uses any other is refused
    bool runs_blocks = false;   // of a ring
    bool rounds_to_fp8 = false; // if not, it gets an FP8 call's q, k and v rounded
    // Raises what `forward` would, with no results and no launch.
    void (*check)(const Problem &);
    void (*forward)(const Problem &);
    void (*backward)(const Problem &, const Gradients &);

    // Why `options` or `runs_blocks` rule the call out; empty if they do not.
    [[nodiscard]] std::string objection(const Problem &problem) const;
};

extern const Backend native_backend, portable_backend, unfused_backend, cudnn_backend;

// What "auto" picks if it prefers cuDNN for this call, else null.
const Backend *cudnn_if_preferred(const Problem &problem);

// torch.backends.cuda.enable_cudnn_sdp, which sdpa_kernel sets, and torch.backends.cudnn.enabled.
bool cudnn_is_switched_on();

// "auto" for a call that was made with cuDNN switched off. Its backward, and a compiled graph, run
// when the switch may be on again.
constexpr std::string_view AUTO_WITHOUT_CUDNN = "auto-no-cudnn";

// Bool [batch, heads, seq_q, seq_k], true where a real query meets a real key of its own sequence,
// and dropout with this chance keeps their weight.
Tensor kept_pairs(const Problem &problem, double dropout);

// [batch, seq, heads, dim] values, with an optional lse and remainder that are shaped as in
// Problem.
struct Part {
    tfan_range rows;
    Tensor values, lse, remainder;
};

// tfan_attn_merge of up to four parts and an `earlier` one in fp32, which may be empty.
void merge(c10::ArrayRef<Part> parts, const Part &earlier, const Part &result);

// Replaces q, k and v with copies that are rounded as an FP8 call asks.
void round_to_fp8(Problem &problem);

// For a backward that cannot give the same bits on every run: raises if the caller asked for that,
// and raises or warns as torch.use_deterministic_algorithms was told to.
inline void report_nondeterminism(const Problem &problem, const char *reason) {
    TORCH_CHECK_NOT_IMPLEMENTED(!problem.given.deterministic, reason);
    at::Context::alertNotDeterministic(
        c10::str("The backward of turbofan's attention (", reason, ")"));
}

// Gives fused kernels [batch, seq, heads, dim] tensors that they can address: each tensor itself,
// or where its strides, alignment or head dim rule that out, a dense stand-in that lives as long as
// this object does.
class Staging {
  public:
    explicit Staging(const tfan_device &device) : device_(device) {}

    [[nodiscard]] int64_t padded_dim(const Tensor &t) const;
    Tensor input(const Tensor &t);
    Tensor result(const Tensor &t);
    void deliver_results() const;

  private:
    const tfan_device &device_;
    std::vector<Tensor> inputs_;
    std::vector<std::pair<Tensor, Tensor>> results_;

    [[nodiscard]] Tensor padded_like(const Tensor &t) const;
    [[nodiscard]] bool is_addressable(const Tensor &t) const;
};

} // namespace turbofan::attention
