#include "ops/aten/driver/operators.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/native/Resize.h>
#include <ATen/record_function.h>
#include <c10/util/FunctionRef.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <deque>
#include <optional>
#include <span>
#include <utility>

#include "backend/torch/compat.h"
#include "ops/aten/boxed_tensors.h"
#include "ops/aten/driver/compute.h"
#include "ops/aten/driver/overload_group.h"
#include "ops/aten/driver/shape_cache.h"
#include "ops/aten/schemas.h"

namespace pinion {
namespace {

// For an operator that updates lists of tensors, side by side.
torch::jit::Stack without_empty_tensors(Values arguments) {
  const auto leading = arguments[0].toListRef();
  torch::jit::Stack kept(arguments.begin(), arguments.end());
  for (c10::IValue& value : kept) {
    if (value.isTensorList() && value.toListRef().size() == leading.size()) {
      c10::List<at::Tensor> list;
      for (size_t i = 0; i < leading.size(); ++i) {
        if (leading[i].toTensor().numel() > 0) {
          list.push_back(value.toListRef()[i].toTensor());
        }
      }
      value = list;
    }
  }
  return kept;
}

class Listed {
 public:
  explicit Listed(OverloadGroup group) : group_(std::move(group)) {}

  [[nodiscard]] const OverloadGroup& group() const { return group_; }
  [[nodiscard]] int64_t calls() const { return calls_; }

  bool offer(const c10::OperatorHandle& op, Form form, torch::jit::Stack& stack) {
    const size_t count = op.schema().arguments().size();
    const auto arguments = Values(stack).last(count);
    Results results;
    for (const c10::IValue& out : arguments.subspan(group_.roles.size())) {
      results.push_back(out.toTensor());
    }
    if (form == Form::kOut && allocating != nullptr && allocating->listed == this) {
      std::exchange(allocating, nullptr)->then(results);
    } else if (!(group_.updated[0] ? run(form, without_empty_tensors(arguments), results)
                                   : run(form, arguments, results))) {
      return false;
    }
    torch::jit::drop(stack, count);
    std::ranges::move(results, std::back_inserter(stack));
    return true;
  }

 private:
  // A structured operator's composite kernel checks the arguments and allocates the results in C++.
  // It then calls the out= form, which comes back to offer() and continues here.
  struct Allocating {
    const Listed* listed;
    c10::function_ref<void(const Results&)> then;
  };
  static thread_local Allocating* allocating;

  // For an out= form, `results` already contains the out tensors.
  bool run(Form form, Values arguments, Results& results) {
    const auto inputs = arguments.first(group_.roles.size());
    const std::optional<c10::Device> device = device_for(form, arguments);
    if (!device) {
      return false;
    }
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    if (group_.shapes) {
      const ResultShapes shapes = group_.shapes(inputs);
      return !shapes.empty() && run_with_shapes(form, inputs, shapes, *device, results);
    }
    ShapeCache& shape_cache = shape_caches_[static_cast<size_t>(form)];
    const auto simple = group_.elementwise() ? ShapeCache::simple_call(inputs) : std::nullopt;
    const ResultShapes known = simple ? shape_cache.shapes_of(*simple) : ResultShapes();
    if (!known.empty() && form == Form::kOut) {
      return run_with_shapes(form, inputs, known, *device, results);
    }
    at::Tensor out;
    if (!known.empty() && form == Form::kPlain) {
      out = known[0].allocate(*device);
    } else if (!known.empty() && !conflicts(group_, inputs.subspan(1), inputs[0].toTensor())) {
      out = inputs[0].toTensor();
    }
    const bool handled = run_structured(form, *device, inputs, out, results);
    if (handled && simple && known.empty() && results.size() == 1) {
      shape_cache.add(*simple, results[0].scalar_type());
    }
    return handled;
  }

  bool run_with_shapes(Form form, Values inputs, const ResultShapes& shapes, c10::Device device,
                       Results& results) {
    if (form == Form::kOut) {
      return fit_outs(inputs, shapes, results) && compute(form, device, inputs, results);
    }
    if (form == Form::kPlain) {
      for (const ResultShape& shape : shapes) {
        results.push_back(shape.allocate(device));
      }
    } else if (!shapes[0].absent) {
      const at::Tensor& self = results.emplace_back(inputs[0].toTensor());
      if (self.sizes() != at::IntArrayRef(shapes[0].sizes) ||
          (self.scalar_type() != shapes[0].type && group_.pattern != Pattern::kPredicate) ||
          conflicts(group_, inputs.subspan(1), self)) {
        return false;
      }
    }
    return compute(form, device, inputs, results);
  }

  // Returns nothing if a tensor is unsuitable for a driver's kernel, or is on the wrong device.
  [[nodiscard]] std::optional<c10::Device> device_for(Form form, Values arguments) const {
    std::optional<c10::Device> device;
    for (size_t i = 0; i < arguments.size(); ++i) {
      const bool out = i >= group_.roles.size();
      const Role role = out ? Role::kOther : group_.roles[i];
      const bool written = out || (form == Form::kInPlace && i == 0) || group_.updated[i];
      const bool usable = all_tensors(arguments.subspan(i, 1), [&](const at::Tensor& tensor) {
        if (!is_describable(tensor) ||
            (tensor.numel() == 0 && !out && group_.pattern != Pattern::kJoins &&
             role != Role::kParameter) ||
            (written && at::has_internal_overlap(tensor) == at::MemOverlap::Yes)) {
          return false;
        }
        if (!is_pinion(tensor)) {
          const bool number =
              arguments[i].isTensor() && tensor.dim() == 0 &&
              (group_.elementwise() || group_.pattern == Pattern::kPuts || role == Role::kCounter);
          return tensor.is_cpu() && !written && (number || arguments[i].isOptionalTensorList());
        }
        device = device.value_or(tensor.device());
        return device == tensor.device();
      });
      if (!usable) {
        return std::nullopt;
      }
    }
    return device;
  }

  // A defined `out` (after a shape cache hit) skips the composite kernel's checks. The call still
  // goes through the out= form, where a kernel from torch.library may have replaced ours.
  bool run_structured(Form form, c10::Device device, Values inputs, const at::Tensor& out,
                      Results& results) {
    std::optional<bool> handled;
    // RecordFunctionGuard is slow, so use it only while an observer such as the profiler is active.
    const bool recording = at::hasCallbacks() && at::isRecordFunctionEnabled();
    const auto record = [&](bool on) {
      return recording ? std::make_optional<at::RecordFunctionGuard>(on) : std::nullopt;
    };
    const auto then = [&](const Results& allocated) {
      const auto again = record(true);
      handled = form == Form::kOut ? fit_outs(inputs, shapes_of(allocated), results) &&
                                         compute(form, device, inputs, results)
                                   : compute(form, device, inputs, allocated);
      // The composite may substitute a temporary for `self`. It copies that back even on a decline.
      if (form == Form::kInPlace && !*handled && !allocated[0].is_same(inputs[0].toTensor())) {
        allocated[0].copy_(inputs[0].toTensor());
      }
    };
    torch::jit::Stack stack;
    stack.reserve(inputs.size() + 1);
    stack.assign(inputs.begin(), inputs.end());
    if (out.defined()) {
      stack.emplace_back(out);
    }
    {
      Allocating call{.listed = this, .then = then};
      Allocating* outer = std::exchange(allocating, &call);
      const auto restore = c10::make_scope_exit([&] { allocating = outer; });
      const auto once = record(false);  // or a profile would count each call twice
      // NOLINTBEGIN(bugprone-unchecked-optional-access): a structured operator has these forms.
      if (out.defined()) {
        group_.out->redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::PrivateUse1), &stack);
      } else {
        (form == Form::kInPlace ? *group_.in_place : *group_.plain)
            .callBoxedForDispatchKey(kStructuredComposite, stack);
      }
      // NOLINTEND(bugprone-unchecked-optional-access)
    }
    if (form != Form::kOut) {
      for (c10::IValue& result : stack) {
        results.push_back(std::move(result).toTensor());
      }
    }
    // If we were not called back, a kernel from torch.library has done the work.
    return handled.value_or(form != Form::kOut);
  }

  static ResultShapes shapes_of(const Results& tensors) {
    ResultShapes shapes;
    for (const at::Tensor& tensor : tensors) {
      shapes.push_back(shape_of(tensor));
    }
    return shapes;
  }

  // Resizes the tensors of an out= form. Returns false, leaving the call to the CPU, if one has
  // another dtype than the result, or overlaps an input in a way that may be an error.
  bool fit_outs(Values inputs, const ResultShapes& shapes, const Results& outs) const {
    for (size_t i = 0; i < outs.size(); ++i) {
      const at::Tensor& out = outs[i];
      const auto apart = [&](const at::Tensor& input) { return !input.is_alias_of(out); };
      const bool sized = out.sizes() == at::IntArrayRef(shapes[i].sizes);
      if (shapes[i].absent ||
          (out.scalar_type() != shapes[i].type && shapes[i].type != at::ScalarType::Undefined) ||
          !(sized ? !conflicts(group_, inputs, out) : all_tensors(inputs, apart))) {
        return false;
      }
    }
    for (size_t i = 0; i < outs.size(); ++i) {
      if (at::native::resize_output(outs[i], shapes[i].sizes) && !shapes[i].strides.empty()) {
        outs[i].as_strided_(shapes[i].sizes, shapes[i].strides);
      }
    }
    return true;
  }

  bool compute(Form form, c10::Device device, Values inputs, const Results& results) {
    const bool handled = run_kernel(group_, form, device, inputs, results);
    calls_.fetch_add(handled ? 1 : 0, std::memory_order_relaxed);
    return handled;
  }

  OverloadGroup group_;
  std::array<ShapeCache, 3> shape_caches_;  // for each form
  std::atomic<int64_t> calls_ = 0;
};

thread_local Listed::Allocating* Listed::allocating = nullptr;

// Filled once, at registration. Never destroyed, as kernels point into it.
std::deque<Listed>& all_listed() {
  static auto* const instance = new std::deque<Listed>;
  return *instance;
}

}  // namespace

void check_operators(const Driver& driver) {
  listing_of(driver);
}

std::vector<std::string> unknown_operators(const Driver& driver) {
  return listing_of(driver).unknown;
}

Offers offers_for(const Driver& driver) {
  Offers offers;
  Listing listing = listing_of(driver);
  for (OverloadGroup& each : listing.groups) {
    Listed& listed = all_listed().emplace_back(std::move(each));
    const OverloadGroup& group = listed.group();
    for (const auto& [op, form] : {std::pair(group.plain, Form::kPlain),
                                   {group.in_place, Form::kInPlace},
                                   {group.out, Form::kOut}}) {
      if (op) {
        offers[name_of(op)] = [&listed, op = *op, form = form](torch::jit::Stack& stack) {
          return listed.offer(op, form, stack);
        };
      }
    }
  }
  return offers;
}

std::vector<ListedOperator> listed_operators() {
  std::vector<ListedOperator> operators;
  for (const Listed& listed : all_listed()) {
    const OverloadGroup& group = listed.group();
    std::vector<at::ScalarType> types;
    for (uint16_t index = 0; index < c10::NumScalarTypes; ++index) {
      if (const auto type = static_cast<at::ScalarType>(index); group.takes(type)) {
        types.push_back(type);
      }
    }
    operators.push_back({.plain = name_of(group.plain),
                         .in_place = name_of(group.in_place),
                         .out = name_of(group.out),
                         .dtypes = types,
                         .calls = listed.calls()});
  }
  return operators;
}

}  // namespace pinion
