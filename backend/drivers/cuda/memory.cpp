// Device and pinned memory, and copies between them.
#include <algorithm>
#include <cstddef>
#include <iterator>
#include <map>
#include <mutex>
#include <new>
#include <vector>

#include "backend/drivers/cuda/calls.h"
#include "backend/drivers/cuda/functions.h"

namespace pinion::drivers::cuda {
namespace {

// Beyond any address space, where CUDA's own rounding could wrap round.
constexpr size_t kImpossibleBytes = size_t{1} << 57U;

// The ranges given to register_host(). One CUDA copy may not cross the edge of any.
class Registrations {
 public:
  void add(const void* address, size_t bytes) {
    const std::scoped_lock lock(mutex_);
    sizes_[static_cast<const std::byte*>(address)] = bytes;
  }

  void remove(const void* address) {
    const std::scoped_lock lock(mutex_);
    sizes_.erase(static_cast<const std::byte*>(address));
  }

  // How many of the bytes come before the next edge.
  size_t first_piece(const std::byte* address, size_t bytes) {
    const std::scoped_lock lock(mutex_);
    const auto after = sizes_.upper_bound(address);
    if (after != sizes_.begin()) {
      if (const auto& [first, size] = *std::prev(after); address < first + size) {
        return std::min<size_t>(bytes, first + size - address);
      }
    }
    return after == sizes_.end() ? bytes : std::min<size_t>(bytes, after->first - address);
  }

 private:
  std::mutex mutex_;  // guards sizes_
  std::map<const std::byte*, size_t> sizes_;
};

// Never destroyed: tensors are unpinned until the very end.
Registrations& registrations() {
  static auto* const instance = new Registrations;
  return *instance;
}

// Freeing pinned memory would wait for the whole device, so the words of replies are kept.
struct IdleReplies {
  std::mutex mutex;  // guards `words`
  std::vector<int64_t*> words;
};

IdleReplies& idle_replies() {
  static auto* const instance = new IdleReplies;
  return *instance;
}

// Pinned memory is portable, so it belongs to no device in particular.
int32_t device_for(int32_t device, PinionMemoryKind kind) {
  return kind == PINION_MEMORY_PINNED ? device_in_use() : device;
}

PinionStatus allocate(int32_t device, PinionMemoryKind kind, size_t bytes, void** address,
                      uint32_t* /*flags*/) {
  return to_status([&] {
    if (bytes >= kImpossibleBytes) {
      throw std::bad_alloc();
    }
    const DeviceScope scope(device_for(device, kind));
    if (kind == PINION_MEMORY_PINNED) {
      check(cudaHostAlloc(address, bytes, cudaHostAllocPortable | cudaHostAllocMapped),
            "cudaHostAlloc");
    } else {
      check(cudaMalloc(address, bytes), "cudaMalloc");
    }
  });
}

PinionStatus deallocate(int32_t device, PinionMemoryKind kind, size_t /*bytes*/, void* address) {
  return to_status([&] {
    const DeviceScope scope(device_for(device, kind));
    if (kind == PINION_MEMORY_PINNED) {
      check_release(cudaFreeHost(address), "cudaFreeHost");
    } else {
      check_release(cudaFree(address), "cudaFree");
    }
  });
}

PinionStatus register_host(int32_t /*device*/, void* address, size_t bytes, uint32_t* /*flags*/) {
  return to_status([&] {
    const DeviceScope scope(device_in_use());
    constexpr unsigned kFlags = cudaHostRegisterPortable | cudaHostRegisterMapped;
    // A read-only mapping needs a flag, which would keep downloads out of any other memory.
    const cudaError_t error = cudaHostRegister(address, bytes, kFlags);
    const bool not_writable = error == cudaErrorInvalidValue || error == cudaErrorOperatingSystem;
    if (not_writable &&
        cudaHostRegister(address, bytes, kFlags | cudaHostRegisterReadOnly) == cudaSuccess) {
      (void)cudaGetLastError();
    } else {
      check(error, "cudaHostRegister");
    }
    registrations().add(address, bytes);
  });
}

PinionStatus unregister_host(int32_t /*device*/, void* address, size_t /*bytes*/) {
  return to_status([&] {
    const DeviceScope scope(device_in_use());
    check_release(cudaHostUnregister(address), "cudaHostUnregister");
    registrations().remove(address);
  });
}

PinionStatus copy(int32_t device, PinionStream* stream, PinionCopyKind kind, void* to,
                  const void* from, size_t bytes) {
  return on_stream(device, stream, [&](cudaStream_t queue) {
    if (kind == PINION_COPY_ON_DEVICE) {
      check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, queue), "cudaMemcpyAsync");
      return;
    }
    const bool upload = kind == PINION_COPY_TO_DEVICE;
    for (size_t done = 0, piece = 0; done < bytes; done += piece) {
      auto* target = static_cast<std::byte*>(to) + done;
      const auto* source = static_cast<const std::byte*>(from) + done;
      piece = registrations().first_piece(upload ? source : target, bytes - done);
      check(cudaMemcpyAsync(target, source, piece,
                            upload ? cudaMemcpyHostToDevice : cudaMemcpyDeviceToHost, queue),
            "cudaMemcpyAsync");
    }
  });
}

const std::byte* device_address_of(const std::byte* host) {
  void* address = nullptr;
  const cudaError_t error = cudaHostGetDevicePointer(&address, const_cast<std::byte*>(host), 0);
  if (error == cudaErrorInvalidValue) {
    (void)cudaGetLastError();
    throw Failure(PINION_UNSUPPORTED, "that memory is not pinned");
  }
  check(error, "cudaHostGetDevicePointer");
  return static_cast<const std::byte*>(address);
}

}  // namespace

// Registered memory may have other addresses on the device, and then its pieces may lie apart.
PinionStatus map_pinned(int32_t device, const void* host, size_t bytes, const void** address) {
  return on_device(device, [&] {
    const auto* first = static_cast<const std::byte*>(host);
    const std::byte* mapped = device_address_of(first);
    for (size_t done = 0; done < bytes;) {
      done += registrations().first_piece(first + done, bytes - done);
      if (device_address_of(first + done - 1) != mapped + done - 1) {
        throw Failure(PINION_UNSUPPORTED, "that memory is pinned in pieces");
      }
    }
    *address = mapped;
  });
}

Reply::Reply() {
  const std::scoped_lock lock(idle_replies().mutex);
  if (std::vector<int64_t*>& words = idle_replies().words; !words.empty()) {
    address_ = words.back();
    words.pop_back();
    return;
  }
  void* address = nullptr;
  check(cudaHostAlloc(&address, sizeof(int64_t), cudaHostAllocPortable | cudaHostAllocMapped),
        "cudaHostAlloc");
  address_ = static_cast<int64_t*>(address);
}

Reply::~Reply() {
  const std::scoped_lock lock(idle_replies().mutex);
  idle_replies().words.push_back(address_);
}

void add_memory_functions(PinionDriver& driver) {
  driver.allocate = allocate;
  driver.deallocate = deallocate;
  driver.register_host = register_host;
  driver.unregister_host = unregister_host;
  driver.copy = copy;
}

}  // namespace pinion::drivers::cuda
