// An opened driver and its devices.
#pragma once

#include <pinion/options.h>
#include <pinion/threads.hpp>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "backend/runtime/device.h"
#include "backend/runtime/driver.h"
#include "backend/runtime/internal_api.h"

namespace pinion {

class Runtime {
 public:
  static constexpr int32_t kMaxDevices = 16;

  Runtime(const Driver& driver, const Options& options,
          const PinionThreads& threads = kCallingThread);

  [[nodiscard]] const Driver& driver() const { return driver_; }
  [[nodiscard]] const PinionThreads& threads() const { return threads_; }
  [[nodiscard]] const PinionHashExtension* hash_extension() const {
    return driver_.hash_extension();
  }
  [[nodiscard]] const PinionCudaExtension* cuda_extension() const {
    return driver_.cuda_extension();
  }

  [[nodiscard]] int32_t device_count() const { return static_cast<int32_t>(devices_.size()); }
  [[nodiscard]] const std::vector<std::unique_ptr<Device>>& devices() const { return devices_; }
  // Throws std::invalid_argument if there is no such device.
  PINION_INTERNAL Device& device(int32_t index);

  // Runs a kernel on device memory: the driver's, with `args`, or else on_cpu() if the CPU can
  // address that memory. Returns false if neither has run, and the caller must stage the call.
  template <class Function, class OnCpu, class... Args>
  bool launch(const Stream& stream, const char* name, Function* by_driver, const OnCpu& on_cpu,
              Args... args) {
    if (stream.offer(name, by_driver, args...)) {
      return true;
    }
    if (!device(stream.device()).cpu_addressable()) {
      return false;
    }
    stream.synchronize();
    on_cpu();
    return true;
  }

 private:
  Driver driver_;
  PinionThreads threads_;
  std::vector<std::unique_ptr<Device>> devices_;
};

}  // namespace pinion
