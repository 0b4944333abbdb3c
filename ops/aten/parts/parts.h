// Runs an operator that the driver lacks from the operators that it has.
//
// Whether it has them is found by trying. A rule computes new tensors, and is abandoned as soon as
// one of its calls would be staged. Nothing has changed by then, so the whole call can be staged.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/FunctionRef.h>

#include <functional>
#include <set>
#include <string>
#include <vector>

#include "backend/runtime/internal_api.h"
#include "ops/aten/driver/operators.h"
#include "ops/aten/driver/shapes.h"

namespace pinion {

// Gives a plain form's results, or none if it cannot.
using Decompose = std::function<std::vector<at::Tensor>(const c10::OperatorHandle&, Values)>;

// Adds rules for the plain forms with these names. PyTorch's own are written in Python.
PINION_INTERNAL void set_decompositions(std::set<std::string> names, Decompose decompose);

// Each operator that has a rule and may be staged, with the calls that have run from parts.
PINION_INTERNAL std::vector<ListedOperator> operators_with_parts();

// For a dense call that has no kernel on `device`. Calls `stage` unless it runs from parts.
void run_from_parts_or(const c10::OperatorHandle& op, c10::Device device, torch::jit::Stack& stack,
                       c10::function_ref<void()> stage);

// Call before staging anything. It throws to abandon the rule that is running, if there is one.
void abandon_parts(const std::string& operator_name);

// A rule that writes to its arguments calls this first. From then on it is not abandoned.
void commit_parts();

// Call while handling a driver's error. The rule that is running then raises it, and is not staged.
void note_failed_part();

}  // namespace pinion
