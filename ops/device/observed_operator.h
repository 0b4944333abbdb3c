// What the checks need to know of an operator, apart from its arguments.
#pragma once

#include <ATen/core/function_schema.h>
#include <ATen/record_function.h>

#include <cstdint>
#include <string_view>
#include <vector>

#include "ops/device/indexed.h"
#include "ops/device/waits.h"

namespace pinion {

enum class OperatorRole : uint8_t {
  kNone,          // touches no data, or only through other operators
  kKernel,        // the operators that it calls are not observed
  kSparseKernel,  // kKernel for sparse tensors, and kNone for dense ones
  kCopy,
  kCollective,  // its kernel reports the accesses on the device
  kExport,      // the last operator that tolist() and numpy() call
};

struct ObservedOperator {
  OperatorRole role = OperatorRole::kNone;
  std::string_view name{};
  c10::FunctionSchema schema{"", "", {}, {}};
  std::vector<bool> written{};  // by argument
  WaitRule wait = nullptr;
  const Indexed* indexed = nullptr;
};

// The reference lasts as long as the thread.
const ObservedOperator& operator_of(const at::RecordFunction& function);

}  // namespace pinion
