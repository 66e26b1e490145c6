// The output layer's products, on chunks of tokens whose logits fit a budget of memory.
#pragma once

#include "common/quantized.h"

namespace turbofan::loss {

// What a forward leaves for its backward. The first two make three products in all, and the last
// one four.
enum class Route : uint8_t {
    // The gradient of each token's own loss, written over the logits as they are read. The backward
    // scales the rows of x and dx in its place. fp16 has not the range for that, and keeps logits.
    KEEP,
    // For a sum or a mean: the gradients themselves, which the backward only scales.
    DIFFERENTIATE,
    // Nothing: it makes each chunk's logits again.
    RECOMPUTE,
};

inline bool keeps_gradient(const Tensor &x) { return x.scalar_type() != at::kHalf; }

// Sizes may be symbolic. `budget` is in bytes.
Route choose_route(const Tensor &x, const Tensor &weight, int64_t budget, bool may_differentiate);

// With x's leading sizes. Rows are 16-byte aligned, for the GEMMs.
Tensor empty_logits(const Tensor &x, const Tensor &weight);

// ---- For real kernels

struct Chunk {
    Tensor x; // a view, [..., features]
    int64_t first, count;

    // Its part of a dense tensor that has a row for each token.
    [[nodiscard]] Tensor rows_of(const Tensor &t) const {
        return as_matrix(t).narrow(0, first, count);
    }
};

// `kept` is Route::KEEP's, or undefined. Without `needs_buffer`, chunks work in that.
std::vector<Chunk> make_chunks(const Tensor &x, const Tensor &weight, int64_t budget,
                               const Tensor &kept, bool needs_buffer);

void write_logits(Tensor logits, const Chunk &chunk, const Tensor &weight,
                  const OptionalTensor &bias);

// Each may be undefined.
struct Gradients {
    Tensor dx, dweight, dbias;
    bool has_one_term = false; // dweight is then written, and else added to
};

// From a chunk's dlogits, or from those over `factors`, a column for all tokens.
void write_dx(const Gradients &to, const Chunk &chunk, const Tensor &dlogits, const Tensor &factors,
              const Tensor &weight);
void add_parameter_gradients(const Gradients &to, const Chunk &chunk, const Tensor &dlogits,
                             const Tensor &factors);

} // namespace turbofan::loss
