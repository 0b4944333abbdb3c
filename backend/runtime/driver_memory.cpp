#include "backend/runtime/driver_memory.h"

#include <sys/resource.h>

#include <utility>

#include "allocator/format_bytes.h"
#include "allocator/pool.h"
#include "backend/runtime/stream.h"

namespace pinion {

static_assert(PINION_ALIGNMENT % Pool::kAlignment == 0);

void* DriverMemory::allocate(size_t bytes) {
  uint32_t flags = 0;
  return allocate_with_flags(bytes, flags);
}

void* DriverMemory::allocate_with_flags(size_t bytes, uint32_t& flags) {
  void* address = nullptr;
  const PinionStatus status = driver_.api().allocate(device_, kind_, bytes, &address, &flags);
  if (status == PINION_OUT_OF_MEMORY) {
    return nullptr;
  }
  driver_.check(status, "allocate");
  return address;
}

void DriverMemory::deallocate(void* address, size_t bytes) noexcept {
  // If this fails the memory is lost either way, and a lost device shows in the next call.
  driver_.api().deallocate(device_, kind_, bytes, address);
}

std::shared_ptr<Fence> DriverMemory::fence(StreamId stream) {
  const auto& target = *static_cast<const Stream*>(stream);
  if (target.idle()) {
    return nullptr;
  }
  auto event = std::make_shared<Event>(driver_, target.device());
  event->record(target);
  return event;
}

PinnedMemory::PinnedMemory(const Driver& driver, bool strict_lock, WarningHandler warn)
    : DriverMemory(driver, 0, PINION_MEMORY_PINNED),
      strict_lock_(strict_lock),
      warn_(std::move(warn)) {}

void* PinnedMemory::allocate(size_t bytes) {
  uint32_t flags = 0;
  void* address = allocate_with_flags(bytes, flags);
  if (address == nullptr) {
    return nullptr;
  }
  if ((flags & PINION_ALLOCATION_UNLOCKED) == 0) {
    locked_bytes_ += bytes;
    return address;
  }
  if (strict_lock_) {
    DriverMemory::deallocate(address, bytes);
    return nullptr;
  }
  try {
    if (warn_ && !warned_.exchange(true)) {
      warn_("Pinion could not lock " + format_bytes(bytes) +
            " of pinned memory in RAM. It still works, but may be paged out; pinned_stats() shows "
            "how much is locked. " +
            lock_advice());
    }
    const std::scoped_lock lock(mutex_);
    unlocked_.insert(address);
  } catch (...) {  // warnings may be errors
    DriverMemory::deallocate(address, bytes);
    throw;
  }
  return address;
}

void PinnedMemory::deallocate(void* address, size_t bytes) noexcept {
  {
    const std::scoped_lock lock(mutex_);
    if (unlocked_.erase(address) == 0) {
      locked_bytes_ -= bytes;
    }
  }
  DriverMemory::deallocate(address, bytes);
}

std::string PinnedMemory::lock_advice() {
  rlimit limit{};
  if (getrlimit(RLIMIT_MEMLOCK, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) {
    return "No lock limit is set, so the system may be short of RAM.";
  }
  return "This process may lock " + format_bytes(limit.rlim_cur) + "; raise that with `ulimit -l`.";
}

}  // namespace pinion
