// What the norms that are fused with collectives share.
//
// A forward takes one kernel over peer memory if the group has some and the call fits, and else the
// group's collective and the local kernels. A backward always takes the second route.
#pragma once

#include "common/group.h"

namespace turbofan::collective {

using ThreeTensors = std::tuple<Tensor, Tensor, Tensor>;
using FourTensors = std::tuple<Tensor, Tensor, Tensor, Tensor>;
using OptionalDtype = std::optional<at::ScalarType>;
using NamedGroup = std::tuple<std::string, int64_t, int64_t>; // group_name, rank and world_size

// ---- group.cpp

// A process group's own collectives, on matrices whose rows are dealt out by tfan_share_of.
struct RowGroup {
    int rank, size;
    ProcessGroup group; // null for a rank that is alone

    RowGroup(std::string_view name, int64_t own_rank, int64_t world_size);

    // A tensor on the wrong GPU is refused, or this rank alone would take the other route.
    [[nodiscard]] std::optional<tfan_peers> peers_for(const char *name, const Tensor &t) const;

    [[nodiscard]] Tensor own_rows(const Tensor &all) const;
    void sum_in_place(const Tensor &t) const;         // `t` is dense
    void gather(const Tensor &own, Tensor all) const; // `all` is dense
    // The rank's rows of the sum over ranks, in a new dense tensor.
    [[nodiscard]] Tensor reduce_scatter(const Tensor &all) const;
};

// tfan_share_of's count, for a size that may be symbolic.
c10::SymInt own_count(const c10::SymInt &tokens, int64_t rank, int64_t world_size);

// ---- operands.cpp

void check_tokens(const char *name, const Tensor &t);
Tensor empty_matrix(const c10::SymInt &rows, const c10::SymInt &cols, const Tensor &like);
Tensor or_zeros(const Tensor &gradient, const c10::SymInt &rows, const c10::SymInt &cols,
                const at::TensorOptions &options);

// Tensors as the kernels over peer memory take them. It holds any copies that this needs.
class AlignedOperands {
  public:
    tfan_rows rows(const Tensor &matrix);
    tfan_vector vector(const Tensor &t);

  private:
    c10::SmallVector<Tensor, 4> copies_;

    const Tensor &aligned(const Tensor &t);
};

OptionalDtype fp8_if(bool quantizes, const Tensor &x);
void refuse_quantized_gradient(OptionalDtype fp8);

// A norm's result and, if that is FP8, its scales.
struct NormResult {
    Tensor data, scale;

    [[nodiscard]] Tensor unless_quantized() const { return scale.defined() ? Tensor() : data; }
    [[nodiscard]] tfan_block_fp8 block_fp8() const;

    // Where a local kernel writes the norm. Pass it to finish().
    [[nodiscard]] Tensor target(const Tensor &x) const;
    void finish(const Tensor &y) const;
};

NormResult empty_norm(const c10::SymInt &rows, const c10::SymInt &cols, const Tensor &x,
                      OptionalDtype fp8);

} // namespace turbofan::collective
