// Process groups. Schemas take one as `str group_name, int rank, int world_size`, because compilers
// refuse the object, and ranks that share a compile cache need the rank in the graph. Only real
// kernels may resolve it.
#pragma once

#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include "glue.h"

namespace turbofan {

using ProcessGroup = c10::intrusive_ptr<c10d::ProcessGroup>;

inline void check_rank(int64_t rank, int64_t world_size) {
    TORCH_CHECK_VALUE(0 <= rank && rank < world_size, "rank is ", rank, " and world_size is ",
                      world_size, "; rank must be from 0 to world_size - 1");
}

inline ProcessGroup resolve_group(std::string_view name, int64_t rank, int64_t world_size) {
    ProcessGroup group = c10d::resolve_process_group(std::string(name));
    TORCH_CHECK_VALUE(group->getRank() == rank && group->getSize() == world_size,
                      "the call is for rank ", rank, " of ", world_size,
                      ", but this process is rank ", group->getRank(), " of ", group->getSize(),
                      " in the group named '", name, "'");
    return group;
}

} // namespace turbofan
