// A driver's device or pinned memory, as a Pool wants it. A StreamId is a `const Stream*`.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_set>

#include "allocator/memory_source.h"
#include "backend/runtime/driver.h"

namespace pinion {

using WarningHandler = std::function<void(const std::string&)>;

class DriverMemory : public MemorySource {
 public:
  DriverMemory(const Driver& driver, int32_t device, PinionMemoryKind kind)
      : driver_(driver), device_(device), kind_(kind) {}

  void* allocate(size_t bytes) override;
  void deallocate(void* address, size_t bytes) noexcept override;
  std::shared_ptr<Fence> fence(StreamId stream) override;

 protected:
  void* allocate_with_flags(size_t bytes, uint32_t& flags);

 private:
  const Driver& driver_;
  int32_t device_;
  PinionMemoryKind kind_;
};

// Also keeps account of what the driver could not lock in RAM.
class PinnedMemory final : public DriverMemory {
 public:
  // With `strict_lock`, memory that cannot be locked is refused. Otherwise it is used, and `warn`
  // is called the first time.
  PinnedMemory(const Driver& driver, bool strict_lock, WarningHandler warn);

  void* allocate(size_t bytes) override;
  void deallocate(void* address, size_t bytes) noexcept override;

  [[nodiscard]] size_t locked_bytes() const { return locked_bytes_; }

  // How to get more memory locked, for messages.
  static std::string lock_advice();

 private:
  bool strict_lock_;
  WarningHandler warn_;
  std::atomic<bool> warned_ = false;
  std::atomic<size_t> locked_bytes_ = 0;
  std::mutex mutex_;  // guards unlocked_
  std::unordered_set<void*> unlocked_;
};

}  // namespace pinion
