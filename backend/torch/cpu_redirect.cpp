#include "backend/torch/cpu_redirect.h"

#include <c10/core/CPUAllocator.h>

#include <utility>

#include "backend/torch/device_allocator.h"
#include "backend/torch/guard.h"

namespace pinion {
namespace {

thread_local std::optional<c10::Device> target;
c10::Allocator* original = nullptr;  // set once, before the wrapper is installed

// oneDNN frees through raw_deleter(), which cannot know where the memory came from.
void free_either(void* address) {
  if (!try_free_device_memory(address)) {
    original->raw_deallocate(address);
  }
}

class RedirectingAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    if (!target) {
      return original->allocate(bytes);
    }
    const c10::Device device = *target;
    c10::DataPtr data = allocate_on(device, bytes);
    // The pool reuses a block in stream order, but the kernel writes at once. Another thread may
    // have queued a copy on the block and freed it since the kernel began.
    current_stream(device).synchronize();
    data.unsafe_set_device(c10::DeviceType::CPU);
    return data;
  }

  [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override {
    return original->raw_deleter() != nullptr ? free_either : nullptr;
  }

  [[nodiscard]] bool is_simple_data_ptr(const c10::DataPtr& data) const override {
    return original->is_simple_data_ptr(data);
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

}  // namespace

CpuRedirect::CpuRedirect(c10::Device device) : previous_(std::exchange(target, device)) {}

CpuRedirect::~CpuRedirect() {
  target = previous_;
}

void install_cpu_redirect() {
  original = c10::GetCPUAllocator();
  c10::SetCPUAllocator(new RedirectingAllocator);
}

}  // namespace pinion
