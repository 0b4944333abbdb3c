// Which operators make the host wait for the stream when they run on CUDA.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <cstdint>
#include <string_view>

#include "backend/runtime/internal_api.h"
#include "ops/aten/named_arguments.h"

namespace pinion {

struct Wait {
  enum class When : uint8_t {
    kNever,
    kFirst,  // for a size or an argument, so the result is still to be computed
    kLast,
    kMaybe,  // it is slow, but a program cannot rely on it
  };
  When when = When::kNever;
  std::string_view cause{};  // empty if the operator's name tells it
};

using WaitRule = Wait (*)(const NamedArguments& arguments);

// For calls with a tensor on the device. Null if no such call waits.
WaitRule wait_rule(const c10::OperatorHandle& op);
// Whether all such calls do, by a name like "aten::nonzero".
PINION_INTERNAL bool always_waits(std::string_view name);
// For a copy between the host and the device.
Wait wait_of_copy(const at::Tensor& to, const at::Tensor& from, bool non_blocking);

// Whether this thread is in a backward formula that has a path without waits for CUDA alone.
bool cuda_takes_another_path();

// The storage of the tensor that this thread's previous kernel has filled with a number, or null.
inline thread_local const c10::StorageImpl* just_filled = nullptr;

}  // namespace pinion
