#include "ops/aten/routing.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/native_dropout_native.h>

#include <algorithm>
#include <array>
#include <memory>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "backend/torch/compat.h"
#include "ops/aten/aliases.h"
#include "ops/aten/fallback.h"
#include "ops/aten/kernels.h"
#include "ops/aten/schemas.h"

namespace pinion {
namespace {

using c10::DispatchKey;
using c10::OperatorHandle;
using Operators = std::vector<OperatorHandle>;
using Names = std::span<const std::string_view>;

constexpr auto kSparseBookkeeping =
    std::to_array<std::string_view>({"aten::_coalesced_",
                                     "aten::_dimI",
                                     "aten::_dimV",
                                     "aten::_indices",
                                     "aten::_nnz",
                                     "aten::_sparse_coo_tensor_with_dims",
                                     "aten::_sparse_coo_tensor_with_dims_and_tensors",
                                     "aten::_values",
                                     "aten::ccol_indices",
                                     "aten::clone",
                                     "aten::col_indices",
                                     "aten::copy_",
                                     "aten::copy_sparse_to_sparse_",
                                     "aten::crow_indices",
                                     "aten::dense_dim",
                                     "aten::empty.memory_format",
                                     "aten::empty_like",
                                     "aten::indices",
                                     "aten::is_coalesced",
                                     "aten::is_pinned",
                                     "aten::resize_",
                                     "aten::resize_as_sparse_",
                                     "aten::row_indices",
                                     "aten::sparse_dim",
                                     "aten::sparse_resize_",
                                     "aten::sparse_resize_and_clear_",
                                     "aten::values",
                                     "aten::zero_"});

constexpr auto kNestedBookkeeping =
    std::to_array<std::string_view>({"aten::_to_copy", "aten::copy_", "aten::empty_like"});

// Composite kernels that branch on the device type. For our device, each calls the operator that it
// maps to here (if any), which only a vendor can supply.
const std::map<std::string_view, const char*>& device_aware_composites() {
  static const std::map<std::string_view, const char*> kComposites{
      {"aten::convolution", "aten::convolution_overrideable"},
      {"aten::_convolution", "aten::convolution_overrideable"},
      {"aten::convolution_backward", "aten::convolution_backward_overrideable"},
      {"aten::mode.values", nullptr}};
  return kComposites;
}

// The kernel of an operator that is routed by name. It tries the driver, a shortcut and the
// fallback, in that order. The operator's composite kernel would call `delegate`, so the composite
// runs instead once a vendor has registered a kernel for `delegate`.
class Route final : public c10::OperatorKernel {
 public:
  Route(const OperatorHandle& op, std::optional<OperatorHandle> delegate, Offer offer,
        Shortcut shortcut)
      : composite_(explicit_composite(op)),
        delegate_(std::move(delegate)),
        offer_(std::move(offer)),
        shortcut_(shortcut) {}

  void operator()(const OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    const CudaRules rules;
    if (rules.ran(op, *stack)) {
      return;
    }
    if (composite_ && delegate_ && has_device_kernel(*delegate_)) {
      op.callBoxedForDispatchKey(*composite_, *stack);
    } else if (!(offer_ && offer_(*stack)) &&
               !try_shortcut(op.schema().arguments().size(), *stack)) {
      run_elsewhere(op, keys, stack);
    }
  }

 private:
  bool try_shortcut(size_t count, torch::jit::Stack& stack) const {
    at::Tensor result =
        shortcut_ != nullptr ? shortcut_(std::span(stack).last(count)) : at::Tensor();
    if (!result.defined()) {
      return false;
    }
    torch::jit::drop(stack, count);
    stack.emplace_back(std::move(result));
    return true;
  }

  std::optional<DispatchKey> composite_;
  std::optional<OperatorHandle> delegate_;
  Offer offer_;
  Shortcut shortcut_;
};

// Dropout has no generator argument to replace, but on device tensors its CPU kernel calls
// operators that use the device's generator.
class Dropout final : public c10::OperatorKernel {
 public:
  explicit Dropout(Offer offer) : offer_(std::move(offer)) {}

  void operator()(const OperatorHandle& op, c10::DispatchKeySet /*keys*/,
                  torch::jit::Stack* stack) {
    const CudaRules rules;
    if (!rules.ran(op, *stack) && !(offer_ && offer_(*stack))) {
      const torch::jit::Stack given = torch::jit::pop(*stack, 3);
      auto [output, mask] = at::native::native_dropout_cpu(given[0].toTensor(), given[1].toDouble(),
                                                           given[2].toOptional<bool>());
      torch::jit::push(*stack, std::move(output), std::move(mask));
    }
  }

 private:
  Offer offer_;
};

using ByName = std::multimap<std::string_view, OperatorHandle>;

std::optional<OperatorHandle> delegate_of(const OperatorHandle& op, const ByName& unrouted) {
  const auto aware = device_aware_composites().find(c10::toString(op.operator_name()));
  if (aware != device_aware_composites().end() && aware->second != nullptr) {
    return c10::Dispatcher::singleton().findSchemaOrThrow(aware->second, "");
  }
  for (auto [each, end] = unrouted.equal_range(base_name(op.schema())); each != end; ++each) {
    if (!has_outs(op.schema()) && has_outs(each->second.schema()) &&
        have_same_inputs(each->second.schema(), op.schema())) {
      return each->second;
    }
  }
  return std::nullopt;
}

// A composite kernel takes priority over a backend's fallback, though most only allocate and call
// the out= form. So operators with both a composite and a CPU kernel are routed by name.
void route_dense(const Operators& operators, const Offers& offers, const Shortcuts& shortcuts) {
  make_library("_", DispatchKey::PrivateUse1)
      .fallback(torch::CppFunction::makeFromBoxedFunction<&run_elsewhere>());
  torch::Library& aten = make_library("aten", DispatchKey::PrivateUse1);
  std::map<std::string, OperatorHandle> routed;
  ByName unrouted;
  for (const OperatorHandle& op : operators) {
    std::string name = c10::toString(op.operator_name());
    const bool by_name = offers.contains(name) || shortcuts.contains(name) ||
                         device_aware_composites().contains(name) ||
                         (op.hasKernelForDispatchKey(DispatchKey::CPU) && explicit_composite(op));
    if (name == "aten::native_dropout" && !has_device_kernel(op)) {
      aten.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Dropout>(
                                  offers.contains(name) ? offers.at(name) : nullptr)));
    } else if (by_name && !has_device_kernel(op)) {
      routed.emplace(std::move(name), op);
    } else {
      unrouted.emplace(op.schema().name(), op);
    }
  }
  for (const auto& [name, op] : routed) {
    const Shortcut shortcut = shortcuts.contains(name) ? shortcuts.at(name) : nullptr;
    const Offer offer = offers.contains(name) ? offers.at(name) : nullptr;
    aten.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Route>(
                                op, delegate_of(op, unrouted), offer, shortcut)));
  }
}

// Like route_dense(), for a layout whose dispatch keys are `own` on the device and `cpu`.
void route_layout(const Operators& operators, DispatchKey own, DispatchKey cpu, Names bookkeeping) {
  const auto fallback = torch::CppFunction::makeFromBoxedFunction<&run_elsewhere>;
  make_library("_", own).fallback(fallback());
  torch::Library& aten = make_library("aten", own);
  for (const OperatorHandle& op : operators) {
    if (!op.hasKernelForDispatchKey(cpu) || op.hasKernelForDispatchKey(own)) {
      continue;
    }
    const std::string name = c10::toString(op.operator_name());
    if (std::ranges::count(bookkeeping, name) > 0) {
      aten.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<&run_device_neutral>());
    } else if (explicit_composite(op) ||
               op.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd) ||
               op.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutogradNestedTensor)) {
      aten.impl(name.c_str(), fallback());
    }
  }
}

void refuse(const OperatorHandle& /*op*/, torch::jit::Stack* /*stack*/) {
  refuse_layout(kDeviceType);
}

}  // namespace

bool is_sparse_bookkeeping(const c10::OperatorName& name) {
  return std::ranges::count(kSparseBookkeeping, c10::toString(name)) > 0;
}

void register_fallback(const Offers& offers, const Shortcuts& shortcuts) {
  const Operators operators = aten_operators();
  route_dense(operators, offers, shortcuts);
  route_layout(operators, DispatchKey::SparsePrivateUse1, DispatchKey::SparseCPU,
               kSparseBookkeeping);
  route_layout(operators, DispatchKey::SparseCsrPrivateUse1, DispatchKey::SparseCsrCPU,
               kSparseBookkeeping);
  // nn.TransformerEncoder makes nested tensors of padded batches by itself.
  route_layout(operators, DispatchKey::NestedTensorPrivateUse1, DispatchKey::NestedTensorCPU,
               kNestedBookkeeping);
  make_library("_", DispatchKey::QuantizedPrivateUse1)
      .fallback(torch::CppFunction::makeFromBoxedFunction<&refuse>());
}

void stand_in_for_cuda(const Triggers& triggers, RuleRunner run) {
  set_cuda_rules(triggers, std::move(run));
  torch::Library& aten = make_library("aten", DispatchKey::PrivateUse1);
  for (const OperatorHandle& op : aten_operators()) {
    if (is_always_ruled(op) && explicit_composite(op) && !has_device_kernel(op)) {
      aten.impl(c10::toString(op.operator_name()).c_str(),
                torch::CppFunction::makeFromBoxedFunction<&run_elsewhere>());
    }
  }
}

}  // namespace pinion
