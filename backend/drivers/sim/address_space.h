// The simulated devices' memory, and the host memory that they may use asynchronously.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>

namespace pinion::drivers {

// The real bytes behind a device address. They stay mapped while queued work holds this.
using Bytes = std::shared_ptr<std::byte>;

// Thread-safe. Misuse throws std::invalid_argument.
class AddressSpace {
 public:
  // The address faults if the host touches it. Throws std::bad_alloc beyond `capacity`.
  void* allocate(int32_t device, size_t bytes, size_t capacity);
  void deallocate(int32_t device, void* address, size_t bytes);
  // The range must lie in one of the device's allocations. Null for an empty range.
  Bytes resolve(int32_t device, const void* address, size_t bytes);

  void add_pinned(const void* address, size_t bytes);
  void remove_pinned(const void* address, size_t bytes);
  void require_pinned(const void* address, size_t bytes);

  size_t device_bytes();
  size_t pinned_bytes();

 private:
  struct Allocation {
    int32_t device;
    size_t size;
    Bytes bytes;
  };

  std::mutex mutex_;  // guards all below
  std::map<const std::byte*, Allocation> allocations_;
  std::map<int32_t, size_t> used_;             // by device
  std::map<const std::byte*, size_t> pinned_;  // sizes by address
};

}  // namespace pinion::drivers
