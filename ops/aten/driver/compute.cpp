#include "ops/aten/driver/compute.h"

#include <ATen/EmptyTensor.h>
#include <ATen/OpMathType.h>
#include <ATen/ops/empty.h>

#include <algorithm>

#include "backend/torch/compat.h"
#include "backend/torch/generator.h"
#include "ops/aten/boxed_tensors.h"
#include "ops/aten/driver/arguments.h"
#include "ops/aten/driver/launch.h"

namespace pinion {
namespace {

// Whether the tensors' address ranges, gaps included, intersect. Neither tensor may be empty.
bool may_overlap(const at::Tensor& one, const at::Tensor& other) {
  const auto begin = [](const at::Tensor& tensor) {
    return reinterpret_cast<uintptr_t>(tensor.const_data_ptr());
  };
  const auto end = [&](const at::Tensor& tensor) {
    return begin(tensor) +
           at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
  };
  return begin(one) < begin(other) ? begin(other) < end(one) : begin(one) < end(other);
}

bool is_same_view(const at::Tensor& one, const at::Tensor& other) {
  return one.is_same(other) ||
         (one.const_data_ptr() == other.const_data_ptr() && one.dtype() == other.dtype() &&
          one.sizes() == other.sizes() && one.strides() == other.strides());
}

// Undefined unless the operator is random, and its generator is one of the device's.
at::Generator generator_for(const OverloadGroup& group, c10::Device device, Values inputs) {
  if (!group.random) {
    return {};
  }
  if (!inputs.back().isGenerator() || !inputs.back().toGenerator().defined()) {
    return default_generator(device);
  }
  const at::Generator given = inputs.back().toGenerator();
  return given.device().type() == kDeviceType ? given : at::Generator();
}

// In `halves * s`, the CPU does not round a single number `s` to 16 bits, where it may be infinite.
bool has_wider_number(const OverloadGroup& group, at::ScalarType type, Values inputs) {
  const bool uploads =
      group.casts && group.takes(at::kFloat) && !group.takes(PINION_OPERATOR_NUMBERS);
  return group.widens && group.pattern == Pattern::kElementwise &&
         at::isReducedFloatingType(type) && !all_tensors(inputs, [&](const at::Tensor& tensor) {
           return tensor.dim() > 0 || tensor.scalar_type() == type ||
                  tensor.scalar_type() == at::kBool || (tensor.is_cpu() && !uploads);
         });
}

// The dtype in which a kernel for `type` writes a result.
at::ScalarType written_type(const OverloadGroup& group, at::ScalarType type, size_t place,
                            const at::Tensor& result) {
  if (group.elementwise()) {
    return group.pattern == Pattern::kPredicate ? at::kBool : type;
  }
  return group.pattern == Pattern::kNorm && place > 0 ? at::toOpMathType(type)
                                                      : result.scalar_type();
}

}  // namespace

bool is_describable(const at::Tensor& tensor) {
  return driver_type(tensor.scalar_type()) && tensor.dim() <= PINION_MAX_RANK && !tensor.is_neg() &&
         compat::is_plain(tensor);
}

bool conflicts(const OverloadGroup& group, Values inputs, const at::Tensor& result) {
  return result.numel() > 0 && !all_tensors(inputs, [&](const at::Tensor& input) {
           return input.numel() == 0 || !may_overlap(input, result) ||
                  (group.elementwise() && is_same_view(input, result));
         });
}

bool run_kernel(const OverloadGroup& group, Form form, c10::Device device, Values inputs,
                const Results& results) {
  const at::Tensor first = results.empty() ? at::Tensor() : results[0];
  const at::ScalarType promoted = working_type(group, inputs, first);
  const at::ScalarType type = has_wider_number(group, promoted, inputs) ? at::kFloat : promoted;
  const bool widens =
      !group.takes(type) && group.widens && group.casts && at::isReducedFloatingType(type);
  const auto widened = [&](at::ScalarType given) {
    return widens && given == type ? at::kFloat : given;
  };
  const auto is_empty = [](const at::Tensor& each) { return !each.defined() || each.numel() == 0; };
  const auto is_usable = [](const at::Tensor& each) {
    return !each.defined() || is_describable(each);
  };
  const at::Generator generator = generator_for(group, device, inputs);
  if (!group.takes(widened(type)) || group.random != generator.defined() ||
      !std::ranges::all_of(results, is_usable)) {
    return false;
  }
  if (!results.empty() && std::ranges::all_of(results, is_empty)) {
    return true;
  }
  c10::SmallVector<c10::IValue, 8> arguments(inputs.begin(), inputs.end());
  if (!normalise(group, arguments, type, first)) {
    return false;
  }
  const bool strided = group.takes(PINION_OPERATOR_STRIDED);
  for (size_t i = 0; (widens || !strided) && i < arguments.size(); ++i) {
    replace_tensors(arguments[i], [&](const at::Tensor& tensor) {
      const at::Tensor converted = widens ? tensor.to(widened(tensor.scalar_type())) : tensor;
      return strided ? converted : converted.contiguous();
    });
    if (widens && group.roles[i] == Role::kDtype && arguments[i].isInt()) {
      arguments[i] = int64_t{PINION_TYPE_FLOAT32};
    }
  }

  // What the kernel writes: each result, or a new tensor that is then copied to it.
  Results direct;
  Results written;
  for (const at::Tensor& result : results) {
    const at::Tensor& target = direct.emplace_back(with_kept_dims(group, arguments, result));
    if (!target.defined() || group.pattern == Pattern::kPuts) {
      written.push_back(target.defined() ? arguments[0].toTensor() : target);
      continue;
    }
    const at::ScalarType wanted = widened(written_type(group, type, written.size(), result));
    const bool suits = target.scalar_type() == wanted && (strided || target.is_contiguous()) &&
                       (form != Form::kInPlace || !conflicts(group, inputs.subspan(1), target));
    written.push_back(suits ? target : at::empty(target.sizes(), target.options().dtype(wanted)));
  }
  if (!launch_kernel(group, device, widened(type), arguments, written, generator)) {
    return false;
  }
  for (size_t i = 0; i < results.size(); ++i) {
    if (!written[i].is_same(direct[i])) {
      direct[i].copy_(written[i]);
    }
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (group.updated[i]) {
      copy_tensors(inputs[i], arguments[i]);
    }
  }
  return true;
}

}  // namespace pinion
