// Runs the operators that the driver lists.
#pragma once

#include <ATen/core/stack.h>

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <tuple>
#include <vector>

#include "backend/runtime/driver.h"

namespace pinion {

// Offers a call to the driver. If that is declined it returns false, and the stack is as it was.
using Offer = std::function<bool(torch::jit::Stack& stack)>;
using Offers = std::map<std::string, Offer>;  // by operator, as "aten::name.overload"

// Throws if the driver lists an operator that it may not.
void check_operators(const Driver& driver);

// Call once, for the registered driver.
Offers offers_for(const Driver& driver);

// The names of its plain, in-place and out= forms, empty for one that it lacks, the dtypes that it
// takes, and how many calls the driver has run.
using ListedOperator =
    std::tuple<std::string, std::string, std::string, std::vector<at::ScalarType>, int64_t>;
std::vector<ListedOperator> listed_operators();

}  // namespace pinion
