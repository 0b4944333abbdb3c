// An opened driver with its devices and the pinned pool.
#pragma once

#include <pinion/threads.hpp>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "allocator/pool.h"
#include "backend/runtime/device.h"
#include "backend/runtime/driver.h"
#include "backend/runtime/driver_memory.h"
#include "backend/runtime/options.h"

namespace pinion {

class Runtime {
 public:
  static constexpr int32_t kMaxDevices = 16;

  Runtime(const Driver& driver, const Options& options,
          const PinionThreads& threads = kCallingThread, WarningHandler warn = nullptr);

  [[nodiscard]] const Driver& driver() const { return driver_; }
  [[nodiscard]] const PinionHashExtension* hash_extension() const { return hash_extension_; }

  [[nodiscard]] int32_t device_count() const { return static_cast<int32_t>(devices_.size()); }
  [[nodiscard]] const std::vector<std::unique_ptr<Device>>& devices() const { return devices_; }
  // Throws std::invalid_argument if there is no such device.
  Device& device(int32_t index);

  Pool& pinned_pool() { return pinned_pool_; }
  // pinned_pool().allocate(), with an error that also covers the lock limit.
  void* allocate_pinned(size_t bytes);
  [[nodiscard]] size_t locked_bytes() const { return pinned_memory_.locked_bytes(); }

  // For pthread_atfork: the locks of all pools.
  void lock_pools();
  void unlock_pools();

 private:
  Driver driver_;
  bool strict_lock_;
  const PinionHashExtension* hash_extension_ = nullptr;
  std::vector<std::unique_ptr<Device>> devices_;
  PinnedMemory pinned_memory_;
  Pool pinned_pool_;  // last, as it waits for the devices' streams when destroyed
};

}  // namespace pinion
