// Delayed scaling: the amaxes that earlier steps saw, and the ones to scale by now.
//
// A forward pass has to give the same bits when checkpointing runs it again, which may be after
// other microbatches' backward passes. So it writes nothing, and nothing that a backward writes can
// change its scales until the weight changes: that is what ends a step, with no help from the
// training loop. Gradients are never recomputed, and their history moves in every backward.
//
//   state[0] = x's amax in force,       then x's amax in each step, newest first
//   state[1] = weight's amax in force,  then the same for the weight
//   state[2] = the weight's checksum,   then dy's amax in each backward, newest first
//
// An amax of 0 is unknown, and makes the quantiser use the tensor's own. All of this is exact
// arithmetic, so compiled and eager code agree.
#pragma once

#include <ATen/ops/cat.h>
#include <ATen/ops/maximum.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/where.h>

#include <cmath>

#include "linear_recipes.h"

namespace turbofan {

struct History {
    Tensor state;     // fp32 [3, 1 + length], or undefined without delayed scaling
    bool most_recent; // else the largest of the history counts
    int64_t margin;   // in powers of two

    Tensor predict(const Tensor &past) const {
        const Tensor amax = most_recent ? past.select(-1, 0) : past.amax(-1);
        return amax * std::ldexp(1.0, static_cast<int>(margin));
    }

    // What the first column has to be for a forward pass with this weight.
    Tensor in_force(const Tensor &weight) const {
        constexpr int64_t LARGEST_PRIME_EXACT_IN_FP32 = 16777213;
        const Tensor bits = weight.diagonal().to(at::kFloat).contiguous().view(at::kInt);
        const Tensor checksum = bits.sum(0, true).remainder(LARGEST_PRIME_EXACT_IN_FP32);
        const Tensor next =
            at::cat({predict(state.slice(0, 0, 2).slice(1, 1)), checksum.to(at::kFloat)});
        return at::where(next[2] == state[2][0], state.select(1, 0), next);
    }

    // `used` is what in_force gave the forward pass, and `seen` the amaxes of x, weight and dy.
    void record(const Tensor &used, at::TensorList seen) const {
        const Tensor newest = at::stack(seen).nan_to_num(0, 0, 0).unsqueeze(1);
        const Tensor past = state.slice(1, 1);
        const Tensor moved = at::cat({newest, past.slice(1, 0, -1)}, 1);
        const Tensor merged =
            at::cat({at::maximum(newest, past.slice(1, 0, 1)), past.slice(1, 1)}, 1);
        const Tensor steps = at::where(used[2] == state[2][0], merged, moved).slice(0, 0, 2);
        state.copy_(at::cat({used.unsqueeze(1), at::cat({steps, moved.slice(0, 2)})}, 1));
    }
};

// Quantises dy by its history, and records this pass. The schema leaves the write to `state` out,
// as native_batch_norm's does for its running statistics: a compiler that knew of it would refuse
// the backward of a second microbatch in flight. Being one operator that needs dy keeps compilers
// from moving the reads into the forward.
template <bool IsMeta>
OperandResults quantize_and_record(const Tensor &dy, bool plain, bool transposed, bool e5m2,
                                   const Tensor &state, bool most_recent, int64_t margin,
                                   const Tensor &used, const Tensor &x_amax,
                                   const Tensor &weight_amax) {
    const at::AutoDispatchBelowADInplaceOrView keeps_version;
    const History history{state, most_recent, margin};
    OperandResults results =
        quantize_operand(dy, "tensorwise", static_cast<int64_t>(Role::GRADIENT), plain, transposed,
                         e5m2, history.predict(state[2].slice(0, 1)), std::nullopt);
    if (!IsMeta) history.record(used, {x_amax, weight_amax, std::get<4>(results)});
    return results;
}

inline Factors quantize_delayed_gradient(const Tensor &dy, Copies wanted, bool e5m2,
                                         const History &history, const Tensor &used,
                                         const Tensor &x_amax, const Tensor &weight_amax) {
    if (!wanted.plain && !wanted.transposed) return {};
    return as_factors(dispatched<quantize_and_record<false>>("turbofan::_quantize_and_record")
                          .call(dy, wanted.plain, wanted.transposed, e5m2, history.state,
                                history.most_recent, history.margin, used, x_amax, weight_amax),
                      "tensorwise", e5m2);
}

inline void define_quantize_and_record(torch::Library &library) {
    const char *name = "_quantize_and_record";
    define(library, "_quantize_and_record(Tensor dy, bool plain, bool transposed, bool e5m2, "
                    "Tensor state, bool most_recent, int margin, Tensor used, Tensor x_amax, "
                    "Tensor weight_amax) -> (Tensor, Tensor, Tensor, Tensor, Tensor)");
    implement<quantize_and_record<false>, quantize_and_record<true>>(library, name);
    refuse_double_backward(library, name);
}

} // namespace turbofan
