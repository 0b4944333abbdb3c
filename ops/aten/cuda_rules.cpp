#include "ops/aten/cuda_rules.h"

#include <ATen/Context.h>
#include <ATen/core/LegacyTypeDispatch.h>

#include <algorithm>
#include <span>
#include <unordered_map>
#include <utility>

#include "backend/torch/compat.h"
#include "ops/aten/boxed_tensors.h"
#include "ops/aten/schemas.h"

namespace pinion {
namespace {

// Set once, before stand_in::active() is true. Never destroyed, as threads may outlive main().
const struct RuleBook {
  std::unordered_map<c10::OperatorHandle, std::vector<Trigger>> triggers;
  RuleRunner run;
}* rule_book = nullptr;

bool is_unconditional(const Trigger& trigger) {
  return trigger.dtypes.empty() && !trigger.deterministic && !trigger.cpu_scalar;
}

bool meets(const Trigger& trigger, std::span<const c10::IValue> arguments) {
  const auto is_ordinary = [&](const at::Tensor& tensor) {
    return tensor.is_cpu() ? !trigger.cpu_scalar || tensor.dim() > 0 ||
                                 tensor.unsafeGetTensorImpl()->is_wrapped_number()
                           : std::ranges::count(trigger.dtypes, tensor.scalar_type()) == 0;
  };
  return is_unconditional(trigger) ||
         (trigger.deterministic && at::globalContext().deterministicAlgorithms()) ||
         !all_tensors(arguments, is_ordinary);
}

}  // namespace

void set_cuda_rules(const Triggers& triggers, RuleRunner run) {
  auto* book = new RuleBook{.triggers = {}, .run = std::move(run)};
  for (const c10::OperatorHandle& op : aten_operators()) {
    if (const auto found = triggers.find(c10::toString(op.operator_name()));
        found != triggers.end()) {
      book->triggers.emplace(op, found->second);
    }
  }
  rule_book = book;
  stand_in::is_on = true;
}

bool is_always_ruled(const c10::OperatorHandle& op) {
  return stand_in::active() && rule_book->triggers.contains(op) &&
         std::ranges::any_of(rule_book->triggers.at(op), is_unconditional);
}

bool CudaRules::apply(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  const auto found = rule_book->triggers.find(op);
  for (size_t i = 0; found != rule_book->triggers.end() && i < found->second.size(); ++i) {
    if (meets(found->second[i], std::span(stack).last(op.schema().arguments().size()))) {
      const at::AutoDispatchBelowADInplaceOrView below_autograd;
      const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
      if (rule_book->run(op, i, stack)) {
        return true;
      }
    }
  }
  return false;
}

}  // namespace pinion
