// Runs PyTorch's kernel for any operator that Pinion does not implement: directly on the device's
// memory where CUDA or the CPU can address it, and else on a host copy.
#include "ops/aten/fallback.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/GradMode.h>

#include <optional>
#include <span>
#include <string>

#include "backend/torch/compat.h"
#include "backend/torch/cpu_redirect.h"
#include "backend/torch/cuda_bridge.h"
#include "backend/torch/generator.h"
#include "backend/torch/guard.h"
#include "backend/torch/process_state.h"
#include "ops/aten/aliases.h"
#include "ops/aten/boxed_tensors.h"
#include "ops/aten/cuda_rules.h"
#include "ops/aten/fallback_counts.h"
#include "ops/aten/parts/parts.h"

namespace pinion {
namespace {

std::optional<c10::Device> device_in(const c10::IValue& value) {
  if (value.isTensor()) {
    const at::Tensor& tensor = value.toTensor();
    return tensor.defined() && is_pinion(tensor) ? std::optional(tensor.device()) : std::nullopt;
  }
  if (value.isDevice() && value.toDevice().type() == kDeviceType) {
    return resolve_device(value.toDevice().index());
  }
  if (value.isGenerator() && value.toGenerator().device().type() == kDeviceType) {
    return value.toGenerator().device();
  }
  if (is_tensor_list(value)) {
    for (const c10::IValue& element : value.toListRef()) {
      if (const auto device = device_in(element)) {
        return device;
      }
    }
  }
  return std::nullopt;
}

c10::Device device_of_call(std::span<const c10::IValue> arguments) {
  for (const c10::IValue& value : arguments) {
    if (const auto device = device_in(value)) {
      return *device;
    }
  }
  return resolve_device();
}

// The key of `backend` for the layout that the dispatcher has chosen.
c10::DispatchKey key_on(c10::BackendComponent backend, c10::DispatchKeySet keys) {
  using c10::DispatchKey;
  for (const auto layout :
       {DispatchKey::NestedTensor, DispatchKey::SparseCsr, DispatchKey::Sparse}) {
    if (keys.has_any(c10::DispatchKeySet(layout))) {
      return c10::toRuntimePerBackendFunctionalityKey(layout, backend);
    }
  }
  return c10::toRuntimePerBackendFunctionalityKey(DispatchKey::Dense, backend);
}

// Turns one call's arguments into their counterparts on the kernel's device, `target`.
class Converter {
 public:
  Converter(const c10::FunctionSchema& schema, c10::Device device, c10::Device target,
            Aliases& aliases, Access writing)
      : schema_(schema), device_(device), target_(target), aliases_(aliases), writing_(writing) {}

  void convert(const c10::Argument& argument, c10::IValue& value) const {
    if (value.isDevice() && value.toDevice().type() == kDeviceType) {
      value = target_;
    } else if (value.isGenerator() && value.toGenerator().defined()) {
      const at::Generator generator = value.toGenerator();
      TORCH_CHECK(generator.device().type() == kDeviceType || !stand_in::active(),
                  "Expected a 'cuda' device type for generator but found '",
                  generator.device().type(), "'");
      TORCH_CHECK(generator.device().type() == kDeviceType, schema_.name(),
                  ": expected a generator of ", device_, ", but got one of ", generator.device(),
                  ". Make it with torch.Generator(device)");
      value = convert(generator);
    } else if (value.isGenerator() || (value.isNone() && argument.name() == "generator")) {
      value = convert(default_generator(device_));
    } else {
      const bool indices = value.isOptionalTensorList();
      replace_tensors(value,
                      [&](const at::Tensor& tensor) { return convert(argument, tensor, indices); });
    }
  }

 private:
  [[nodiscard]] at::Generator convert(const at::Generator& generator) const {
    return target_.is_cpu() ? cpu_generator_of(generator)
                            : cuda_generator_from(generator, target_.index());
  }

  // As with CUDA, the CPU may supply only scalars and the indices of `x[i]`.
  [[nodiscard]] at::Tensor convert(const c10::Argument& argument, const at::Tensor& tensor,
                                   bool indices) const {
    const bool written = is_written(schema_, argument);
    if (tensor.device() == device_) {
      at::Tensor alias = aliases_.alias(tensor, written ? writing_ : Access::kRead);
      // Some kernels compute what their backward needs only if an input requires a gradient.
      if (tensor.requires_grad() && c10::GradMode::is_enabled() && !alias.is_inference()) {
        alias.set_requires_grad(true);
      }
      return alias;
    }
    TORCH_CHECK(tensor.is_cpu() && (indices || (tensor.dim() == 0 && !written)),
                "Expected all tensors to be on the same device, but found at least two devices, ",
                device_, " and ", tensor.device(), ", in ", schema_.name(), ". Move '",
                argument.name(), "' or the others with .to()");
    return tensor;
  }

  const c10::FunctionSchema& schema_;
  c10::Device device_;
  c10::Device target_;
  Aliases& aliases_;
  Access writing_;
};

void run_on_aliases(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Device device,
                    torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const size_t first = stack->size() - schema.arguments().size();
  const c10::DispatchKey cuda_key = key_on(c10::BackendComponent::CUDABit, keys);
  const bool on_cuda = runs_on_cuda() && op.hasComputedKernelForDispatchKey(cuda_key);
  const c10::DispatchKey key = on_cuda ? cuda_key : key_on(c10::BackendComponent::CPUBit, keys);
  const c10::Device target = on_cuda ? c10::Device(c10::kCUDA, device.index()) : c10::kCPU;
  TORCH_CHECK_NOT_IMPLEMENTED(!stand_in::active() || op.hasComputedKernelForDispatchKey(key),
                              "as_cuda() cannot stand in for ", op.operator_name(),
                              ", which has no ", key, " kernel");
  TORCH_CHECK_NOT_IMPLEMENTED(on_cuda || op.hasComputedKernelForDispatchKey(key),
                              op.operator_name(), " cannot run on ", device, ": PyTorch has no ",
                              key, " kernel for it");
  const bool staged = !on_cuda && is_opaque(device);
  Aliases aliases(target.type());
  std::optional<StagedCall> counted;
  if (staged) {
    counted.emplace(c10::toString(op.operator_name()), aliases);
  }
  const bool patches = staged && patches_self(schema, std::span(*stack).subspan(first));
  const Converter converter(schema, device, target, aliases,
                            patches ? Access::kPatch : Access::kUpdate);
  for (size_t i = 0; i < schema.arguments().size(); ++i) {
    converter.convert(schema.arguments()[i], (*stack)[first + i]);
  }
  const auto run = [&] {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    op.redispatchBoxed(c10::DispatchKeySet(key), stack);
  };
  if (on_cuda) {
    aliases.follow(device);  // alias() does this too, but a factory has no tensor arguments
    const c10::DeviceGuard current_device(target);
    run();
  } else if (staged) {
    run();
  } else {
    const CpuRedirect redirect(device);
    run();
  }
  aliases.write_back();
  if (op.hasTag(at::Tag::data_dependent_output)) {  // the host gets a value, as from item()
    current_stream(device).wake();
  }
  for (c10::IValue& result : std::span(*stack).subspan(first)) {
    replace_tensors(result,
                    [&](const at::Tensor& tensor) { return aliases.adopt(tensor, device); });
  }
}

}  // namespace

void run_device_neutral(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                        torch::jit::Stack* stack) {
  const auto given = std::span(*stack).last(op.schema().arguments().size());
  const c10::DeviceGuard guard(device_of_call(given));  // CPU kernels set no device guard
  op.redispatchBoxed(c10::DispatchKeySet(key_on(c10::BackendComponent::CPUBit, keys)), stack);
}

void run_elsewhere(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                   torch::jit::Stack* stack) {
  const CudaRules rules;
  if (rules.ran(op, *stack)) {
    return;
  }
  const c10::Device device = device_of_call(std::span(*stack).last(op.schema().arguments().size()));
  const auto run = [&] { run_on_aliases(op, keys, device, stack); };
  if (!runtime().driver().operators().empty() && is_opaque(device) && !runs_on_cuda() &&
      key_on(c10::BackendComponent::CPUBit, keys) == c10::DispatchKey::CPU) {
    run_from_parts_or(op, device, *stack, run);
  } else {
    run();
  }
}

}  // namespace pinion
