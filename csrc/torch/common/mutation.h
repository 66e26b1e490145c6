// Operators that write into tensors of the caller's.
#pragma once

#include "registration.h"

namespace turbofan {

// As torch does, this refuses expanded targets and leaves other self-overlapping views to the
// caller. It also gives a copy-on-write target its own memory, so it goes before any look at
// addresses.
void claim_for_writing(const char *name, const Tensor &target);

void check_distinct(const char *name, const Tensor &a, const char *other_name, const Tensor &b);

// What a kernel writes in place of `target`: the target itself, unless it overlaps a tensor in
// `others`, or overlaps `source` without being the same view. Pass the result to deliver().
Tensor safe_target(const Tensor &target, const Tensor &source,
                   std::initializer_list<const Tensor *> others);

void deliver(const Tensor &target, const Tensor &written);

// Has the operator refuse tensors that need a gradient and negated targets, and bump its targets'
// versions.
void guard_mutation(torch::Library &library, const char *name);

template <auto Kernel, auto Meta>
void implement_mutation(torch::Library &library, const char *name) {
    implement<Kernel, Meta>(library, name);
    guard_mutation(library, name);
}

} // namespace turbofan
