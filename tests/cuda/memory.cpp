// The stand-in's memory. A free does not wait for queued work, as CUDA's need not.
#include <stand_in.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <iterator>
#include <map>
#include <mutex>
#include <optional>
#include <string>

#include "tests/cuda/state.h"

namespace stand_in {
namespace {

constexpr size_t kCapacity = size_t{16} << 30U;

enum class Kind : uint8_t { kDevice, kAllocatedHost, kRegisteredHost };

struct Range {
  size_t bytes;
  Kind kind;
};

struct Ranges {
  std::mutex mutex;  // guards `by_address`
  std::map<const std::byte*, Range> by_address;
};

Ranges& ranges() {
  static auto* const instance = new Ranges;  // memory is freed until exit
  return *instance;
}

int protection_key() {
  static const int kKey = pkey_alloc(0, PKEY_DISABLE_ACCESS);
  return kKey;
}

// Nothing if the bytes are all pageable. They may not cross the edge of any range.
std::optional<Kind> kind_of(const void* address, size_t bytes, cudaError_t error) {
  const auto* first = static_cast<const std::byte*>(address);
  const std::scoped_lock lock(ranges().mutex);
  const auto after = ranges().by_address.upper_bound(first + bytes - 1);
  if (after == ranges().by_address.begin()) {
    return std::nullopt;
  }
  const auto& [start, range] = *std::prev(after);
  if (start + range.bytes <= first) {
    return std::nullopt;
  }
  require(start <= first && first + bytes <= start + range.bytes, error);
  return range.kind;
}

std::optional<Kind> kind_of(const void* address, size_t bytes) {
  return kind_of(address, bytes, cudaErrorInvalidValue);
}

void add(const void* address, size_t bytes, Kind kind) {
  const std::scoped_lock lock(ranges().mutex);
  ranges().by_address[static_cast<const std::byte*>(address)] = {.bytes = bytes, .kind = kind};
}

// Each kind is given back by its own call, and at its base address.
size_t remove(const void* address, Kind kind, cudaError_t error) {
  current_device();
  const std::scoped_lock lock(ranges().mutex);
  const auto entry = ranges().by_address.find(static_cast<const std::byte*>(address));
  require(entry != ranges().by_address.end() && entry->second.kind == kind, error);
  return ranges().by_address.extract(entry).mapped().bytes;
}

bool is_writable(const void* address) {
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    const uintptr_t end = std::stoull(line.substr(line.find('-') + 1), nullptr, 16);
    if (reinterpret_cast<uintptr_t>(address) < end) {
      return line.at(line.find(' ') + 2) == 'w';
    }
  }
  return false;
}

// AddressSanitizer guards only the heap, and a protection key only whole pages.
void* allocate(size_t bytes, Kind kind) {
  current_device();
  require(bytes > 0);
  require(bytes <= kCapacity, cudaErrorMemoryAllocation);
  void* address = nullptr;
#ifdef __SANITIZE_ADDRESS__
  require(posix_memalign(&address, 256, bytes) == 0, cudaErrorMemoryAllocation);
#else
  address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  require(address != MAP_FAILED, cudaErrorMemoryAllocation);
  madvise(address, bytes, MADV_HUGEPAGE);  // or page faults are most of what large tests cost
  std::memset(address, 0xCD, std::min<size_t>(bytes, 1U << 20U));
  if (kind == Kind::kDevice && protection_key() >= 0) {
    pkey_mprotect(address, bytes, PROT_READ | PROT_WRITE, protection_key());
  }
#endif
  add(address, bytes, kind);
  return address;
}

void deallocate(void* address, Kind kind) {
  [[maybe_unused]] const size_t bytes = remove(address, kind, cudaErrorInvalidValue);
#ifdef __SANITIZE_ADDRESS__
  std::free(address);
#else
  munmap(address, bytes);
#endif
}

}  // namespace

DeviceAccess::DeviceAccess() {
  if (protection_key() >= 0) {
    pkey_set(protection_key(), 0);
  }
}

DeviceAccess::~DeviceAccess() {
  if (protection_key() >= 0) {
    pkey_set(protection_key(), PKEY_DISABLE_ACCESS);
  }
}

bool is_pinned(const void* address) {
  return kind_of(address, 1).value_or(Kind::kDevice) != Kind::kDevice;
}

}  // namespace stand_in

using stand_in::call;
using stand_in::Kind;
using stand_in::kind_of;
using stand_in::require;

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  return call([&] {
    require(device >= 0 && device < stand_in::device_count(), cudaErrorInvalidDevice);
    (void)std::snprintf(properties->name, sizeof(properties->name), "Stand-in GPU %d", device);
    properties->totalGlobalMem = stand_in::kCapacity;
    properties->hostNumaId = device;
  });
}

cudaError_t cudaMalloc(void** address, size_t bytes) {
  return call([&] { *address = stand_in::allocate(bytes, Kind::kDevice); });
}

cudaError_t cudaFree(void* address) {
  return call([&] { stand_in::deallocate(address, Kind::kDevice); });
}

// Without the portable flag, only one device would see the memory as pinned.
cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned flags) {
  return call([&] {
    require((flags & cudaHostAllocPortable) != 0);
    *address = stand_in::allocate(bytes, Kind::kAllocatedHost);
  });
}

cudaError_t cudaFreeHost(void* address) {
  return call([&] { stand_in::deallocate(address, Kind::kAllocatedHost); });
}

cudaError_t cudaHostRegister(void* address, size_t bytes, unsigned flags) {
  return call([&] {
    require(bytes > 0 && (flags & cudaHostRegisterPortable) != 0);
    stand_in::current_device();
    const auto kind = kind_of(address, bytes, cudaErrorHostMemoryAlreadyRegistered);
    require(kind != Kind::kRegisteredHost, cudaErrorHostMemoryAlreadyRegistered);
    require(!kind && ((flags & cudaHostRegisterReadOnly) != 0 || stand_in::is_writable(address)));
    stand_in::add(address, bytes, Kind::kRegisteredHost);
  });
}

cudaError_t cudaHostUnregister(void* address) {
  return call(
      [&] { stand_in::remove(address, Kind::kRegisteredHost, cudaErrorHostMemoryNotRegistered); });
}

cudaError_t cudaHostGetDevicePointer(void** address, void* host, unsigned flags) {
  return call([&] {
    require(flags == 0 && stand_in::is_pinned(host));
    *address = host;
  });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return call([&] {
    const std::optional<Kind> target = kind_of(to, bytes);
    const std::optional<Kind> source = kind_of(from, bytes);
    require((target == Kind::kDevice) == (kind != cudaMemcpyDeviceToHost) &&
            (source == Kind::kDevice) == (kind != cudaMemcpyHostToDevice));
    stand_in::push(stream, [=] { std::memcpy(to, from, bytes); });
    if (!target || !source) {  // with pageable memory, the copy blocks
      stand_in::wait_for(stream);
    }
  });
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  return call([&] {
    require(kind_of(to, bytes) == Kind::kDevice);
    stand_in::push(stream, [=] { std::memset(to, value, bytes); });
  });
}
