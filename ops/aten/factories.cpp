// Operators that make a tensor. The others (zeros, randn, ...) are built on these by ATen.
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <c10/core/DeviceGuard.h>

#include "backend/torch/compat.h"
#include "backend/torch/guard.h"
#include "ops/aten/kernels.h"

namespace pinion {
namespace {

constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

c10::Device checked_device(std::optional<at::Device> device, std::optional<bool> pin_memory) {
  TORCH_CHECK(!pin_memory.value_or(false), "Only dense CPU tensors can be pinned");
  return resolve_device(device ? device->index() : c10::DeviceIndex{-1});
}

at::Tensor empty(at::IntArrayRef size, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout> /*layout*/, std::optional<at::Device> device,
                 std::optional<bool> pin_memory, std::optional<at::MemoryFormat> format) {
  const c10::DeviceGuard guard(checked_device(device, pin_memory));
  return at::detail::empty_generic(size, c10::GetAllocator(kDeviceType), kKeys,
                                   c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride,
                         std::optional<at::ScalarType> dtype, std::optional<at::Layout> /*layout*/,
                         std::optional<at::Device> device, std::optional<bool> pin_memory) {
  const c10::DeviceGuard guard(checked_device(device, pin_memory));
  return at::detail::empty_strided_generic(size, stride, c10::GetAllocator(kDeviceType), kKeys,
                                           c10::dtype_or_default(dtype));
}

// A ZeroTensor has a size but no memory, so the fallback could not move one to the device.
class NoMemory final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t /*bytes*/) override { return {nullptr, resolve_device()}; }
  void copy_data(void* /*to*/, const void* /*from*/, size_t /*bytes*/) const override {}
};

at::Tensor zero_tensor(at::IntArrayRef size, std::optional<at::ScalarType> dtype,
                       std::optional<at::Layout> /*layout*/, std::optional<at::Device> device,
                       std::optional<bool> pin_memory) {
  static auto* const allocator = new NoMemory;  // storages point at it until exit
  const c10::DeviceGuard guard(checked_device(device, pin_memory));
  return at::detail::empty_generic(size, allocator, kKeys.add(c10::DispatchKey::ZeroTensor),
                                   c10::dtype_or_default(dtype), std::nullopt);
}

}  // namespace

void register_factories(torch::Library& aten) {
  aten.impl("empty.memory_format", TORCH_FN(empty));
  aten.impl("empty_strided", TORCH_FN(empty_strided));
  aten.impl("_efficientzerotensor", TORCH_FN(zero_tensor));
}

}  // namespace pinion
