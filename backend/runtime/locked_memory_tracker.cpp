#include "backend/runtime/locked_memory_tracker.h"

#include <pinion/driver.h>
#include <sys/resource.h>

#include "allocator/format_bytes.h"

namespace pinion {

bool LockedMemoryTracker::admit(const void* address, size_t bytes, uint32_t flags) noexcept {
  if (strict_ && (flags & PINION_ALLOCATION_UNLOCKED) != 0) {
    return false;
  }
  enter(address, bytes, flags);
  return true;
}

void LockedMemoryTracker::enter(const void* address, size_t bytes, uint32_t flags) noexcept {
  if ((flags & PINION_ALLOCATION_UNLOCKED) == 0) {
    locked_bytes_ += bytes;
    return;
  }
  any_unlocked_ = true;
  const std::scoped_lock lock(mutex_);
  unlocked_.insert(address);
}

uint32_t LockedMemoryTracker::forget(const void* address, size_t bytes) noexcept {
  const std::scoped_lock lock(mutex_);
  if (unlocked_.erase(address) != 0) {
    return PINION_ALLOCATION_UNLOCKED;
  }
  locked_bytes_ -= bytes;
  return 0;
}

void LockedMemoryTracker::warn_if_due() {
  if (any_unlocked_ && !warned_ && warn_ && !warned_.exchange(true)) {
    warn_(
        "Pinion could not lock all of its pinned memory in RAM. That memory still works, but may "
        "be paged out; pinned_stats() shows how much is locked. " +
        advice());
  }
}

std::string LockedMemoryTracker::advice() {
  rlimit limit{};
  if (getrlimit(RLIMIT_MEMLOCK, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) {
    return "No lock limit is set, so the system may be short of RAM.";
  }
  return "This process may lock " + format_bytes(limit.rlim_cur) + "; raise that with `ulimit -l`.";
}

}  // namespace pinion
