// Runs the operators that the driver lists.
#pragma once

#include <ATen/core/stack.h>

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "backend/runtime/driver.h"
#include "backend/runtime/internal_api.h"

namespace pinion {

// Offers a call to the driver. If the driver declines, returns false with the stack unchanged.
using Offer = std::function<bool(torch::jit::Stack& stack)>;
using Offers = std::map<std::string, Offer>;  // by operator, as "aten::name.overload"

// Throws if the driver lists an operator that drivers are not allowed to implement.
void check_operators(const Driver& driver);

// The names in a driver's list that are left out, as only a later PyTorch or Pinion may know them.
PINION_INTERNAL std::vector<std::string> unknown_operators(const Driver& driver);

// Call once, for the registered driver.
Offers offers_for(const Driver& driver);

struct ListedOperator {
  // The names of the operator's three forms. The name of a missing form is empty.
  std::string plain;
  std::string in_place;
  std::string out;
  std::vector<at::ScalarType> dtypes;
  int64_t calls;        // how many the driver has run
  std::string lacks{};  // for an operator with parts, one of those that the driver did not run
};

PINION_INTERNAL std::vector<ListedOperator> listed_operators();

}  // namespace pinion
