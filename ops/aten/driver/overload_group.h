// An operator that a driver lists: its plain, in-place and out= forms, and what its schema says
// about the arguments.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <pinion/operator_extension.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "backend/runtime/driver.h"
#include "ops/aten/driver/shapes.h"
#include "ops/aten/driver_type.h"
#include "ops/aten/forms.h"

namespace pinion {

enum class Role : uint8_t {
  kOther,
  kOperand,    // tensors of the call's type
  kSelector,   // a tensor of bools
  kIndex,      // tensors of positions
  kParameter,  // a tensor of the type that arithmetic on the call's type uses
  kCounter,    // float32 tensors of one element, or a number
  kScalar,     // a number that the kernel converts to the call's type
  kGenerator,
  kDim,
  kKeepDim,
  kDtype,
};

// How the operands relate to the result.
enum class Pattern : uint8_t {
  kGeneral,
  kElementwise,
  kPredicate,  // elementwise, with a result of bools
  kConverts,   // the operands are converted to the result's type
  kJoins,      // as kConverts, and empty operands are dropped
  kLoss,       // as kConverts, and the operands are broadcast together
  kAddsTo,     // the first operand is broadcast to the result's shape
  kPuts,       // the values are broadcast to the shape of self[indices]
  kNorm,       // all results but the first have the parameters' type
  kConvolves,  // each list of numbers has an entry for each spatial dimension
  kAttends,    // the mask is broadcast to the scores' shape
};

struct OverloadGroup : Forms {
  PinionOperator entry{};
  std::string name{};          // the plain form's, if there is one
  std::string label{};         // of its kernel in a profile
  ShapeRule shapes = nullptr;  // null for a structured operator
  Pattern pattern = Pattern::kGeneral;
  std::vector<Role> roles{};    // of the arguments that all forms share
  std::vector<bool> updated{};  // which of those the kernel writes to, apart from its results
  bool random = false;
  bool widens = false;  // a call in float16 or bfloat16 may be computed in float32
  bool casts = false;   // the driver converts dtypes on the device

  [[nodiscard]] bool elementwise() const {
    return pattern == Pattern::kElementwise || pattern == Pattern::kPredicate;
  }
  [[nodiscard]] bool takes(uint32_t flag) const { return (entry.flags & flag) != 0; }
  [[nodiscard]] bool takes(at::ScalarType type) const {
    const std::optional<PinionType> named = driver_type(type);
    return named && (entry.types & PINION_TYPE_BIT(*named)) != 0;
  }
};

struct Listing {
  std::vector<OverloadGroup> groups;
  std::vector<std::string> unknown;  // names that only a later PyTorch or Pinion may know
};

// Throws if the driver lists an operator that drivers are not allowed to implement.
Listing listing_of(const Driver& driver);

}  // namespace pinion
