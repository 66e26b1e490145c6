// What the parts of the cuDNN back end offer each other.
#pragma once

#include "attention/backend.h"
#include "common/capability.h"
#include "graph.h"

namespace turbofan::attention::cudnn {

// ---- row_sums.cpp

bool wants_exact_row_sums(const Problem &problem, const Gradients &g);

// With the out, lse and remainder of our own forward. It does not round q, k and v to FP8.
Problem with_own_results(Problem problem);

// For such a problem: an out whose rows' products with dout are those of the unrounded one.
Tensor out_with_exact_row_sums(const Problem &problem, const Tensor &dout);

// ---- attention.cpp

// Operands are [batch, heads, seq, dim], and the lengths [batch, 1, 1, 1]. ROW_SUMS and DQ_SUMS are
// fp32 scratch.
enum Slot { Q, K, V, OUT, LSE, LENGTHS_Q, LENGTHS_K, DOUT, DQ, DK, DV, ROW_SUMS, DQ_SUMS, SLOTS };

enum class Diagonal { NONE, TOP_LEFT, BOTTOM_RIGHT };

// All that a plan depends on. Slots that are not used have no sizes; DOUT makes it a backward.
struct AttentionSpec {
    int64_t gpu;
    float scale;
    Diagonal causal;
    std::array<Layout, SLOTS> layouts;

    [[nodiscard]] bool has(Slot slot) const { return !layouts[slot].sizes.empty(); }
    bool operator==(const AttentionSpec &) const = default;
};

void describe(Graph &graph, const AttentionSpec &spec);

// ---- plans.cpp

// Of the cuDNN that torch has loaded, such as 91900 for 9.19.0, or 0.
int64_t loaded_version();

using Pointers = std::array<void *, SLOTS>;

// False if there is no plan for the spec.
using RunPlan = bool(const AttentionSpec &, Call &, const Pointers &);

// For backend="cudnn": runs every call or raises. It keeps the plans that were used last, in that
// order, and those that were captured.
RunPlan run_recent_plan;

// For "auto": only the first specs get a plan, which bounds the time spent compiling. One that
// cuDNN refuses gets none, nor does one that is first met in a capture, which compiling or making a
// handle could spoil. Nothing is dropped or tried again, so a recomputed forward gives the same
// bits.
RunPlan run_first_plan;

// ---- support.cpp

// Why cuDNN cannot run the call and its backward, though it takes the options; empty if it can.
std::string limit_broken(const Gpu &gpu, int64_t version, const Problem &problem);

// Whether "auto" gives cuDNN such a call.
bool is_preferred(const Gpu &gpu, int64_t version, const Problem &problem);

} // namespace turbofan::attention::cudnn
