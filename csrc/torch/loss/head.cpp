// Divides the memory budget, and multiplies chunks.
#include "head.h"

#include <bit>

#include <ATen/ops/addmm.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/ones.h>

#include "linear/linear.h"

namespace turbofan::loss {
namespace {

// In 96ths of the budget. The last 3 are left for each token's own few bytes.
enum Share : uint8_t {
    USABLE = 93,
    KEPT = 80,
    SAVED_DX = 48,
    // Each chunk reads and writes the weight's gradient, so on a GPU it wants thousands of tokens.
    GPU_CHUNK = 36,
    // There torch widens operands to fp32.
    CPU_CHUNK = 3,
};

int64_t bytes_of(Share share, int64_t budget) { return budget / 96 * share; }

c10::SymInt padded_classes(const Tensor &weight) { return (weight.sym_size(0) + 7) / 8 * 8; }

// Its logits, and two copies of x: as a matrix, and scaled.
c10::SymInt token_bytes(const Tensor &weight) {
    return (padded_classes(weight) + 2 * weight.sym_size(1)) * weight.element_size();
}

// Slices of the first dimension, or of theirs if those are too large. Their number is a power of
// two, which for the usual sizes leaves the GEMMs whole tiles.
void add_chunks(std::vector<Chunk> &chunks, const Tensor &x, int64_t most) {
    const int64_t tokens = row_count(x).expect_int();
    if (tokens == 0) return;
    if (tokens <= most) {
        const int64_t first = chunks.empty() ? 0 : chunks.back().first + chunks.back().count;
        chunks.push_back({x, first, tokens});
        return;
    }
    const int64_t slices = x.size(0), together = std::max<int64_t>(most / (tokens / slices), 1);
    const uint64_t parts = std::bit_ceil(static_cast<uint64_t>((slices - 1) / together + 1));
    for (const Tensor &part : x.chunk(static_cast<int64_t>(parts)))
        add_chunks(chunks, part.size(0) == 1 ? part[0] : part, most);
}

// Dense rows, which `result` may be. torch's product of two dtypes takes four times as long.
void scale_rows(const Tensor &result, const Tensor &rows, const Tensor &factors) {
    const int64_t count = rows.size(0), cols = rows.size(1);
    const tfan_combine_params p{.tokens = count,
                                .top_k = 1,
                                .terms = {{data_of(rows), dtype_of(rows), count, cols, cols},
                                          nullptr,
                                          factors.const_data_ptr<float>()},
                                .y = data_of(result)};
    const Call call(rows);
    raise_unless_ok(tfan_combine(&p, &call.device));
}

Tensor scaled(const Tensor &rows, const Chunk &chunk, const Tensor &factors) {
    if (!factors.defined()) return rows;
    const Tensor result = empty_like_shape(rows);
    scale_rows(result, rows.contiguous(), chunk.rows_of(factors));
    return result;
}

void add_product(const Tensor &total, const Tensor &dlogits, const Tensor &inputs) {
    linear::accumulate_now(total, linear::unquantized(dlogits.t()),
                           linear::unquantized(inputs.t()));
}

} // namespace

Route choose_route(const Tensor &x, const Tensor &weight, int64_t budget, bool may_differentiate) {
    const auto fits = [&](const c10::SymInt &bytes, Share share) {
        return TORCH_GUARD_OR_FALSE(bytes.sym_le(bytes_of(share, budget)));
    };
    if (fits(row_count(x) * token_bytes(weight), KEPT)) return Route::KEEP;
    return may_differentiate && keeps_gradient(x) &&
                   fits(x.sym_numel() * x.element_size(), SAVED_DX)
               ? Route::DIFFERENTIATE
               : Route::RECOMPUTE;
}

Tensor empty_logits(const Tensor &x, const Tensor &weight) {
    c10::SymDimVector shape(x.sym_sizes());
    shape.back() = padded_classes(weight);
    return at::empty_symint(shape, x.options()).narrow_symint(-1, 0, weight.sym_size(0));
}

std::vector<Chunk> make_chunks(const Tensor &x, const Tensor &weight, int64_t budget,
                               const Tensor &kept, bool needs_buffer) {
    const int64_t held = kept.defined() ? static_cast<int64_t>(kept.nbytes()) : 0;
    const int64_t bytes =
        x.is_cpu()     ? bytes_of(CPU_CHUNK, budget)
        : needs_buffer ? std::min(bytes_of(GPU_CHUNK, budget), bytes_of(USABLE, budget) - held)
                       : budget;
    const int64_t most = bytes / std::max<int64_t>(token_bytes(weight).expect_int(), 1);
    std::vector<Chunk> chunks;
    add_chunks(chunks, x.is_contiguous() ? as_matrix(x) : x, std::max<int64_t>(most, 1));
    return chunks;
}

void write_logits(Tensor logits, const Chunk &chunk, const Tensor &weight,
                  const OptionalTensor &bias) {
    if (bias)
        at::addmm_out(logits, *bias, as_matrix(chunk.x), weight.t());
    else
        at::mm_out(logits, as_matrix(chunk.x), weight.t());
}

void write_dx(const Gradients &to, const Chunk &chunk, const Tensor &dlogits, const Tensor &factors,
              const Tensor &weight) {
    if (!to.dx.defined()) return;
    Tensor dx = chunk.rows_of(to.dx);
    at::mm_out(dx, dlogits, weight);
    if (factors.defined()) scale_rows(dx, dx, chunk.rows_of(factors));
}

void add_parameter_gradients(const Gradients &to, const Chunk &chunk, const Tensor &dlogits,
                             const Tensor &factors) {
    if (Tensor dweight = to.dweight; dweight.defined()) {
        const Tensor x = scaled(as_matrix(chunk.x), chunk, factors);
        if (to.has_one_term)
            at::mm_out(dweight, dlogits.t(), x);
        else
            add_product(dweight, dlogits, x);
    }
    // The bias is the weight of a feature that is always 1.
    if (to.dbias.defined())
        add_product(to.dbias.unsqueeze(1), dlogits,
                    scaled(at::ones({chunk.count, 1}, dlogits.options()), chunk, factors));
}

} // namespace turbofan::loss
