// Decides which operators reach the fallback.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/operator_name.h>

#include <map>
#include <span>
#include <string>

#include "backend/runtime/internal_api.h"
#include "ops/aten/cuda_rules.h"
#include "ops/aten/driver/operators.h"

namespace pinion {

// A fast path for the common cases of an operator with one result. For other cases it changes
// nothing and returns an undefined tensor, and the fallback runs.
using Shortcut = at::Tensor (*)(std::span<const c10::IValue> arguments);
using Shortcuts = std::map<std::string, Shortcut>;  // by operator, as "aten::name.overload"

// These shortcuts avoid staging, so only opaque devices need them.
void add_fills(Shortcuts& shortcuts);
void add_row_ops(Shortcuts& shortcuts);

// Call after the other registrations, as it routes only operators that have no kernel yet.
void register_fallback(const Offers& offers, const Shortcuts& shortcuts);

// Whether the operator's sparse kernel only arranges dense tensors, or calls operators on them.
bool is_sparse_bookkeeping(const c10::OperatorName& name);

// Call it once, after register_fallback().
PINION_INTERNAL void stand_in_for_cuda(const Triggers& triggers, RuleRunner run);

}  // namespace pinion
