// Lets a CPU kernel allocate its outputs in a device's pool, so that they need no copy.
#pragma once

#include <c10/core/Device.h>

#include <optional>

namespace pinion {

// While one lives, this thread's CPU allocations come from a CPU-addressable device. They are
// labelled as CPU memory, and is_device_memory() tells them apart.
class CpuRedirect {
 public:
  explicit CpuRedirect(c10::Device device);
  ~CpuRedirect();
  CpuRedirect(const CpuRedirect&) = delete;
  CpuRedirect& operator=(const CpuRedirect&) = delete;

 private:
  std::optional<c10::Device> previous_;
};

// Wraps PyTorch's CPU allocator. Outside a CpuRedirect the wrapper only delegates.
void install_cpu_redirect();

}  // namespace pinion
