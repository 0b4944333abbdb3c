#include "backend/runtime/pinned_space.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "allocator/format_bytes.h"
#include "backend/runtime/numa.h"

namespace pinion {
namespace {

std::string strict_lock_note() {
  return " With strict_lock, all of it must be locked in RAM. " + LockedMemoryTracker::advice();
}

size_t registration_unit(const Driver& driver) {
  const bool exact = (driver.describe(0).flags & PINION_DEVICE_REGISTERS_BYTES) != 0;
  return exact ? 1 : static_cast<size_t>(sysconf(_SC_PAGESIZE));
}

}  // namespace

std::optional<int32_t> PinnedSpace::Memory::nearest_node() {
  const int32_t device = current_device_ != nullptr ? current_device_() : 0;
  const std::scoped_lock lock(mutex_);
  if (!nodes_.contains(device)) {
    const PinionDeviceInfo info = driver().describe(device);
    const bool known = (info.flags & PINION_DEVICE_HAS_NUMA_NODE) != 0;
    nodes_[device] = known ? std::optional(info.numa_node) : std::nullopt;
  }
  return nodes_[device];
}

void* PinnedSpace::Memory::allocate(size_t bytes) {
  const NodePreference preference(nearest_node());
  uint32_t flags = 0;
  void* address = allocate_with_flags(bytes, flags);
  if (address != nullptr && (flags & PINION_ALLOCATION_UNLOCKED) != 0) {
    preference.apply_to(address, bytes);  // locking would have touched every page
  }
  if (address != nullptr && !tracker_.admit(address, bytes, flags)) {
    DriverMemory::deallocate(address, bytes);
    return nullptr;
  }
  return address;
}

void PinnedSpace::Memory::deallocate(void* address, size_t bytes) {
  // Untrack it first: once it is freed, another thread may be given the same address.
  const uint32_t flags = tracker_.forget(address, bytes);
  try {
    DriverMemory::deallocate(address, bytes);
  } catch (...) {
    tracker_.enter(address, bytes, flags);
    throw;
  }
}

PinnedSpace::PinnedSpace(Driver driver, WarningHandler warn, CurrentDevice current_device)
    : driver_(std::move(driver)),
      tracker_(std::move(warn)),
      memory_(driver_, tracker_, current_device),
      pool_("Pinion's pinned pool", memory_),
      ranges_(registration_unit(driver_)) {}

void PinnedSpace::configure(const Options& options) {
  pool_.set_limit(options.pinned_memory_limit.value_or(Pool::kNoLimit));
  tracker_.set_strict(options.strict_lock);
}

void* PinnedSpace::allocate(size_t bytes) {
  void* address = nullptr;
  try {
    address = pool_.allocate(bytes);
    tracker_.warn_if_due();
    return address;
  } catch (const OutOfMemory& error) {
    throw OutOfMemory(error.what() + (tracker_.strict() ? strict_lock_note() : ""));
  } catch (...) {
    pool_.deallocate(address);
    throw;
  }
}

void PinnedSpace::trim() {
  driver_.deferred_frees().retry();
  pool_.trim();
}

PinnedRange& PinnedSpace::pin(void* address, size_t bytes) {
  driver_.deferred_frees().retry();  // a failed unpin may still cover some of these pages
  auto* first = static_cast<std::byte*>(address);
  const std::scoped_lock changing(change_mutex_);
  std::unique_lock index(index_mutex_);
  const std::vector<PageSpan> spans = ranges_.missing(first, bytes);
  index.unlock();

  size_t reserved = 0;
  for (const PageSpan& span : spans) {
    reserved += span.size;
  }
  pool_.charge(bytes, reserved);
  size_t acquired = 0;
  try {
    for (; acquired < spans.size(); ++acquired) {
      acquire(spans[acquired]);
    }
    tracker_.warn_if_due();
  } catch (...) {
    for (size_t i = 0; i < acquired; ++i) {
      release(spans[i], nullptr);
    }
    pool_.refund(bytes, reserved);
    throw;
  }
  index.lock();
  return ranges_.add(first, bytes);
}

void PinnedSpace::unpin(PinnedRange& range, const std::shared_ptr<void>& owner) noexcept {
  driver_.deferred_frees().attempt([this, &range, owner] {
    std::unique_lock index(index_mutex_);
    const std::vector<StreamId> users = range.users;
    index.unlock();
    for (const StreamId stream : users) {
      if (const auto fence = memory_.fence(stream)) {
        fence->wait();
      }
    }

    const size_t requested = range.size;
    const std::scoped_lock changing(change_mutex_);
    index.lock();
    const std::vector<PageSpan> spans = ranges_.remove(range);
    index.unlock();
    size_t reserved = 0;
    for (const PageSpan& span : spans) {
      release(span, owner);
      reserved += span.size;
    }
    pool_.refund(requested, reserved);
  });
}

void PinnedSpace::acquire(const PageSpan& span) {
  uint32_t flags = 0;
  if (const auto register_host = driver_.api().register_host) {
    driver_.check(register_host(0, span.address, span.size, &flags), "register_host");
  } else if (mlock(span.address, span.size) != 0) {
    munlock(span.address, span.size);  // a failed mlock can leave a part locked
    flags = PINION_ALLOCATION_UNLOCKED;
  }
  if (!tracker_.admit(span.address, span.size, flags)) {
    unregister(span, nullptr);
    throw OutOfMemory("cannot pin " + format_bytes(span.size) + " in place." + strict_lock_note());
  }
}

void PinnedSpace::release(const PageSpan& span, const std::shared_ptr<void>& owner) noexcept {
  tracker_.forget(span.address, span.size);
  unregister(span, owner);
}

void PinnedSpace::unregister(const PageSpan& span, const std::shared_ptr<void>& owner) noexcept {
  if (driver_.api().unregister_host == nullptr) {
    munlock(span.address, span.size);
    return;
  }
  driver_.deferred_frees().attempt([this, span, owner] {
    driver_.check(driver_.api().unregister_host(0, span.address, span.size), "unregister_host");
  });
}

bool PinnedSpace::contains(const void* address) {
  if (pool_.owns(address)) {
    return true;
  }
  const std::scoped_lock index(index_mutex_);
  return !ranges_.find(address, 1).empty();
}

bool PinnedSpace::record_use(const void* address, size_t bytes, const Stream& stream) {
  if (pool_.owns(address, bytes)) {
    return pool_.record_use(address, &stream);
  }
  if (driver_.api().register_host == nullptr) {
    return false;
  }
  const std::scoped_lock index(index_mutex_);
  const std::vector<PinnedRange*> ranges = ranges_.find(address, bytes);
  for (PinnedRange* range : ranges) {
    if (std::ranges::find(range->users, &stream) == range->users.end()) {
      range->users.push_back(&stream);
    }
  }
  return !ranges.empty();
}

}  // namespace pinion
