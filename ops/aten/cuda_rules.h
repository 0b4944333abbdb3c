// Under as_cuda(), rules that are written in Python make an operator refuse or run as CUDA's does.
// This finds the few calls that need one.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <functional>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "backend/torch/stand_in.h"

namespace pinion {

// A rule sees a call that meets any of these, or every call if none is set.
struct Trigger {
  std::vector<c10::ScalarType> dtypes;  // of a tensor on the device
  bool deterministic = false;
  bool cpu_scalar = false;
};

// Runs the operator's rule at that position. Returns whether the stack then holds the results.
using RuleRunner = std::function<bool(const c10::OperatorHandle&, size_t, torch::jit::Stack&)>;

using Triggers = std::map<std::string, std::vector<Trigger>>;  // by the name of an overload

// Call it once. It makes stand_in::active() true.
void set_cuda_rules(const Triggers& triggers, RuleRunner run);

// Whether a rule sees each of the operator's calls, and so may be its only kernel.
bool is_always_ruled(const c10::OperatorHandle& op);

// Lives for one call of a kernel. The operators that it calls are not CUDA's, so they have no
// rules.
class CudaRules {
 public:
  CudaRules() : is_outermost_(stand_in::active() && !std::exchange(in_kernel_, true)) {}
  ~CudaRules() {
    if (is_outermost_) {
      in_kernel_ = false;
    }
  }
  CudaRules(const CudaRules&) = delete;
  CudaRules& operator=(const CudaRules&) = delete;

  // Whether a rule has computed the results. It throws what a rule throws.
  bool ran(const c10::OperatorHandle& op, torch::jit::Stack& stack) const {
    return is_outermost_ && apply(op, stack);
  }

 private:
  static bool apply(const c10::OperatorHandle& op, torch::jit::Stack& stack);

  static inline thread_local bool in_kernel_ = false;
  bool is_outermost_;
};

}  // namespace pinion
