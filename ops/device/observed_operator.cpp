#include "ops/device/observed_operator.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>
#include <optional>
#include <string>
#include <unordered_map>

#include "backend/torch/race_check.h"
#include "ops/aten/boxed_tensors.h"
#include "ops/aten/cuda_rules.h"
#include "ops/aten/routing.h"

namespace pinion {
namespace {

OperatorRole role_of(const c10::OperatorHandle& op) {
  const c10::FunctionSchema& schema = op.schema();
  const std::string& name = schema.name();
  if (name == "aten::copy_" || name == "aten::resolve_neg") {
    return name == "aten::copy_" ? OperatorRole::kCopy : OperatorRole::kExport;
  }
  if (name.starts_with("c10d::")) {
    return OperatorRole::kCollective;
  }
  // A custom operator's Python kernel for CUDA works through other operators.
  if (stand_in::active() && !name.starts_with("aten::") && !name.starts_with("pinion::") &&
      op.hasKernelForDispatchKey(c10::DispatchKey::CUDA) &&
      op.hasKernelForDispatchKey(c10::DispatchKey::PrivateUse1)) {
    return OperatorRole::kNone;
  }
  const bool has_sparse_kernel = (op.hasKernelForDispatchKey(c10::DispatchKey::SparseCPU) ||
                                  op.hasKernelForDispatchKey(c10::DispatchKey::SparseCsrCPU)) &&
                                 !is_sparse_bookkeeping(op.operator_name());
  const bool has_kernel = op.hasKernelForDispatchKey(c10::DispatchKey::CPU) ||
                          op.hasKernelForDispatchKey(c10::DispatchKey::PrivateUse1) ||
                          is_always_ruled(op) ||
                          (name.starts_with("pinion::") && name != "pinion::hash_copy");
  const bool is_view = std::ranges::any_of(schema.returns(), [](const c10::Argument& result) {
    return result.alias_info() != nullptr && !result.alias_info()->isWrite();
  });
  if (!(has_kernel || has_sparse_kernel) || is_view || op.hasTag(at::Tag::inplace_view) ||
      name.starts_with("aten::empty") || name == "aten::record_stream" ||
      name == "aten::is_set_to" || name == "aten::_copy_from" ||
      name == "aten::_has_compatible_shallow_copy_type") {
    return OperatorRole::kNone;
  }
  return has_kernel ? OperatorRole::kKernel : OperatorRole::kSparseKernel;
}

ObservedOperator classify(const c10::OperatorHandle& op) {
  const c10::FunctionSchema& schema = op.schema();
  const OperatorRole role = role_of(op);
  ObservedOperator result{.role = role,
                          .name = role == OperatorRole::kCopy     ? "a copy"
                                  : role == OperatorRole::kExport ? "tolist()"
                                  : schema.name() == "aten::_local_scalar_dense"
                                      ? "item()"
                                      : race_check::kept_for_ever(schema.name()),
                          .schema = schema,
                          .wait = wait_rule(op),
                          .indexed = indexed_by(schema)};
  // Batch norm's schemas do not say that it updates its statistics.
  const bool may_update =
      schema.argumentIndexWithName("momentum") && schema.name().find("_no_") == std::string::npos;
  for (const c10::Argument& argument : schema.arguments()) {
    const bool is_declared = argument.alias_info() != nullptr && argument.alias_info()->isWrite();
    result.written.push_back(argument.name().starts_with("running_")
                                 ? is_declared || may_update
                                 : is_written(schema, argument));
  }
  return result;
}

}  // namespace

const ObservedOperator& operator_of(const at::RecordFunction& function) {
  thread_local std::unordered_map<std::string, ObservedOperator> known;
  thread_local std::string key;
  key.assign(function.name()).append(".").append(function.overload_name());
  auto found = known.find(key);
  if (found == known.end()) {
    const auto name = function.operator_name();
    const auto op = name ? c10::Dispatcher::singleton().findSchema(*name) : std::nullopt;
    found = known.emplace(key, op ? classify(*op) : ObservedOperator()).first;
  }
  return found->second;
}

}  // namespace pinion
