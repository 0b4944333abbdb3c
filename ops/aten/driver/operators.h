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

// Offers a call to the driver. If that is declined it returns false, and the stack is as it was.
using Offer = std::function<bool(torch::jit::Stack& stack)>;
using Offers = std::map<std::string, Offer>;  // by operator, as "aten::name.overload"

// Throws if the driver lists an operator that it may not.
void check_operators(const Driver& driver);

// Call once, for the registered driver.
Offers offers_for(const Driver& driver);

struct ListedOperator {
  // The names of its three forms. One that it lacks is empty.
  std::string plain;
  std::string in_place;
  std::string out;
  std::vector<at::ScalarType> dtypes;
  int64_t calls;  // that the driver has run
};

PINION_INTERNAL std::vector<ListedOperator> listed_operators();

}  // namespace pinion
