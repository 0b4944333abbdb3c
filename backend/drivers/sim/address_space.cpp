#include "backend/drivers/sim/address_space.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <iterator>
#include <new>
#include <stdexcept>

#include "backend/drivers/common/pages.h"

namespace pinion::drivers {
namespace {

// New memory is poisoned to expose reads before writes. Only its start is, to keep that cheap.
constexpr size_t kPoisonedBytes = size_t{2} << 20U;

// The last entry at or before the address, or end().
template <class Map>
auto entry_at(Map& map, const std::byte* address) {
  const auto after = map.upper_bound(address);
  return after == map.begin() ? map.end() : std::prev(after);
}

size_t total(const auto& map) {
  size_t sum = 0;
  for (const auto& [key, size] : map) {
    sum += size;
  }
  return sum;
}

}  // namespace

void* AddressSpace::allocate(int32_t device, size_t bytes, size_t capacity) {
  const std::scoped_lock lock(mutex_);
  if (bytes > capacity || used_[device] > capacity - bytes) {
    throw std::bad_alloc();
  }
  const Bytes real(map_pages(bytes), [bytes](std::byte* address) { munmap(address, bytes); });
  std::memset(real.get(), 0xCD, std::min(bytes, kPoisonedBytes));
  void* address = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (address == MAP_FAILED) {
    throw std::bad_alloc();
  }
  allocations_[static_cast<std::byte*>(address)] = {.device = device, .size = bytes, .bytes = real};
  used_[device] += bytes;
  return address;
}

void AddressSpace::deallocate(int32_t device, void* address, size_t bytes) {
  const std::scoped_lock lock(mutex_);
  const auto entry = allocations_.find(static_cast<std::byte*>(address));
  if (entry == allocations_.end() || entry->second.device != device ||
      entry->second.size != bytes) {
    throw std::invalid_argument("that is not a live allocation of this device and size");
  }
  unmap_pages(address, bytes);
  allocations_.erase(entry);
  used_[device] -= bytes;
}

Bytes AddressSpace::resolve(int32_t device, const void* address, size_t bytes) {
  if (bytes == 0) {
    return nullptr;
  }
  const auto* first = static_cast<const std::byte*>(address);
  const std::scoped_lock lock(mutex_);
  const auto entry = entry_at(allocations_, first);
  if (entry == allocations_.end() || entry->second.device != device ||
      first + bytes > entry->first + entry->second.size) {
    throw std::invalid_argument("the range is not inside an allocation of this device");
  }
  return {entry->second.bytes, entry->second.bytes.get() + (first - entry->first)};
}

void AddressSpace::add_pinned(const void* address, size_t bytes) {
  const auto* first = static_cast<const std::byte*>(address);
  const std::scoped_lock lock(mutex_);
  const auto last = entry_at(pinned_, first + bytes - 1);
  if (last != pinned_.end() && last->first + last->second > first) {
    throw std::invalid_argument("part of the range is pinned already");
  }
  pinned_[first] = bytes;
}

void AddressSpace::remove_pinned(const void* address, size_t bytes) {
  const std::scoped_lock lock(mutex_);
  const auto entry = pinned_.find(static_cast<const std::byte*>(address));
  if (entry == pinned_.end() || entry->second != bytes) {
    throw std::invalid_argument("that range is not pinned, or was pinned with another size");
  }
  pinned_.erase(entry);
}

void AddressSpace::require_pinned(const void* address, size_t bytes) {
  const auto* at = static_cast<const std::byte*>(address);
  const std::scoped_lock lock(mutex_);
  for (const std::byte* end = at + bytes; at < end;) {
    const auto entry = entry_at(pinned_, at);
    if (entry == pinned_.end() || entry->first + entry->second <= at) {
      throw std::invalid_argument("a stream was given host memory that is not pinned");
    }
    at = entry->first + entry->second;
  }
}

size_t AddressSpace::device_bytes() {
  const std::scoped_lock lock(mutex_);
  return total(used_);
}

size_t AddressSpace::pinned_bytes() {
  const std::scoped_lock lock(mutex_);
  return total(pinned_);
}

}  // namespace pinion::drivers
