// The collectives of an `nccl` group under as_cuda(), whose backend is really Gloo.
//
// Gloo lacks some of NCCL's collectives, dtypes and reductions. So each call is packed into one
// sum, broadcast or exchange of bytes, which Gloo has.
#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "ops/aten/collective_call.h"
#include "ops/aten/named_arguments.h"

namespace pinion::nccl {

// Whether the call's group is one that stands in for NCCL's.
bool runs(const NamedArguments& call);

// Throws NCCL's error, if it would refuse this call on device tensors.
void check(const NamedArguments& call);

// Starts a call that has passed check(), and whose tensors are now aliases. Adds to `copies` what
// brings the results to those, once the work is done.
c10::intrusive_ptr<c10d::Work> start(const NamedArguments& call, CollectiveCall::Copies& copies);

}  // namespace pinion::nccl
