#include "backend/torch/hooks.h"

#include <ATen/Context.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>

#include "backend/torch/compat.h"
#include "backend/torch/cuda_bridge.h"
#include "backend/torch/device_allocator.h"
#include "backend/torch/generator.h"
#include "backend/torch/guard.h"
#include "backend/torch/pinned_allocator.h"
#include "backend/torch/process_state.h"

namespace pinion {
namespace {

const c10::impl::DeviceGuardImplInterface& guard() {
  return *c10::impl::getDeviceGuardImpl(kDeviceType);
}

class Hooks final : public at::PrivateUse1HooksInterface {
 public:
  [[nodiscard]] bool isBuilt() const override { return true; }
  [[nodiscard]] bool isAvailable() const override { return !in_forked_child(); }

  [[nodiscard]] bool hasPrimaryContext(c10::DeviceIndex /*index*/) const override {
    return !in_forked_child();
  }

  [[nodiscard]] c10::DeviceIndex deviceCount() const override { return guard().deviceCount(); }

  [[nodiscard]] c10::DeviceIndex getCurrentDevice() const override {
    return guard().getDevice().index();
  }

  void setCurrentDevice(c10::DeviceIndex index) const override {
    guard().setDevice({kDeviceType, index});
  }

  [[nodiscard]] c10::DeviceIndex exchangeDevice(c10::DeviceIndex index) const override {
    return guard().exchangeDevice({kDeviceType, index}).index();
  }

  [[nodiscard]] c10::DeviceIndex maybeExchangeDevice(c10::DeviceIndex index) const override {
    return exchangeDevice(index);
  }

  // Memory that was pinned before registration may be from CUDA's pool.
  bool isPinnedPtr(const void* address) const override {
    return is_pinned_address(address) || (runs_on_cuda() && is_cuda_pinned(address));
  }

  [[nodiscard]] at::Allocator* getPinnedMemoryAllocator() const override {
    return pinned_allocator();
  }

  at::Device getDeviceFromPtr(void* address) const override {
    for (int32_t index = 0; index < runtime().device_count(); ++index) {
      if (runtime().device(index).pool().owns(address)) {
        return {kDeviceType, static_cast<c10::DeviceIndex>(index)};
      }
    }
    TORCH_CHECK(false, "the address ", address, " is not live memory of ",
                c10::Device(kDeviceType));
  }

  [[nodiscard]] const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override {
    return default_generator(resolve_device(index));
  }

  [[nodiscard]] at::Generator getNewGenerator(c10::DeviceIndex index) const override {
    return make_generator(resolve_device(index));
  }

  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    resize_storage(storage, bytes);
  }
};

}  // namespace

bool hooks_are_taken() {
  return at::isPrivateUse1HooksRegistered();
}

void install_hooks() {
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  // Until this has run, ATen's is_pinned() does not call the hooks.
  at::globalContext().lazyInitDevice(kDeviceType);
}

}  // namespace pinion
