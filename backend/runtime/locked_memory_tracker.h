// Tracks which pinned memory is locked in RAM, and refuses or warns about memory that is not.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <mutex>
#include <string>
#include <unordered_set>
#include <utility>

namespace pinion {

using WarningHandler = std::function<void(const std::string&)>;

class LockedMemoryTracker {
 public:
  explicit LockedMemoryTracker(WarningHandler warn) : warn_(std::move(warn)) {}

  void set_strict(bool strict) { strict_ = strict; }
  [[nodiscard]] bool strict() const { return strict_; }

  // Records memory and its driver flags. In strict mode, refuses unlocked memory and returns false.
  bool admit(const void* address, size_t bytes, uint32_t flags) noexcept;
  void enter(const void* address, size_t bytes, uint32_t flags) noexcept;
  // Returns the flags that the memory was recorded with.
  uint32_t forget(const void* address, size_t bytes) noexcept;
  // Warns once if any unlocked memory was recorded. It is a separate call, as a warning may throw.
  void warn_if_due();

  [[nodiscard]] size_t locked_bytes() const { return locked_bytes_; }

  // How to get more memory locked, for messages.
  static std::string advice();

 private:
  WarningHandler warn_;
  std::atomic<bool> strict_ = false;
  std::atomic<bool> any_unlocked_ = false;
  std::atomic<bool> warned_ = false;
  std::atomic<size_t> locked_bytes_ = 0;
  std::mutex mutex_;  // guards unlocked_
  std::unordered_set<const void*> unlocked_;
};

}  // namespace pinion
