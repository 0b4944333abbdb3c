// The `host` driver: ordinary RAM as device memory, with one copying thread per stream.
#include <pinion/driver.h>
#include <pinion/threads.hpp>

#include <atomic>
#include <cstdio>
#include <cstring>
#include <stdexcept>

#include "backend/drivers/common/background_copy.h"
#include "backend/drivers/common/pages.h"
#include "backend/drivers/common/stream_functions.h"

namespace pinion::drivers {
namespace {

constexpr uint64_t kCopyBytesPerThread = uint64_t{256} << 10U;

// Only open() writes these. Pinning calls may run meanwhile, but they do not read `threads`.
PinionThreads threads = kCallingThread;
std::atomic<int32_t> device_count = 0;

void enter(int32_t device) {
  if (device < 0 || device >= device_count) {
    throw std::invalid_argument("no such device");
  }
}

using Call = Calls<enter>;

PinionStatus open(const PinionConfig* config, int32_t* count) {
  return to_status([&] {
    refuse_options(*config);
    threads = config->threads;
    *count = device_count = config->devices > 0 ? config->devices : 1;
  });
}

PinionStatus describe_device(int32_t device, PinionDeviceInfo* info) {
  return Call::run(device, [&] {
    (void)std::snprintf(info->name, sizeof(info->name), "Pinion host device %d", device);
    info->total_bytes = physical_memory();
    info->flags = PINION_DEVICE_CPU_ADDRESSABLE;
  });
}

PinionStatus allocate(int32_t device, PinionMemoryKind kind, size_t bytes, void** address,
                      uint32_t* flags) {
  return Call::run(device, [&] {
    *address = map_pages(bytes);
    if (kind == PINION_MEMORY_PINNED) {
      *flags = lock_pages(*address, bytes);
    }
  });
}

PinionStatus deallocate(int32_t device, PinionMemoryKind /*kind*/, size_t bytes, void* address) {
  return Call::run(device, [&] { unmap_pages(address, bytes); });
}

PinionStatus register_host(int32_t device, void* address, size_t bytes, uint32_t* flags) {
  return Call::run(device, [&] { *flags = lock_pages(address, bytes); });
}

PinionStatus unregister_host(int32_t device, void* address, size_t bytes) {
  return Call::run(device, [&] { munlock(address, bytes); });
}

PinionStatus copy(int32_t device, PinionStream* stream, PinionCopyKind /*kind*/, void* to,
                  const void* from, size_t bytes) {
  return Call::run(device, [&] {
    if (stream != nullptr) {
      stream->push([=] { background_copy(to, from, bytes); });
      return;
    }
    Partition(threads, bytes, kCopyBytesPerThread).run([&](int32_t, uint64_t begin, uint64_t end) {
      std::memcpy(static_cast<char*>(to) + begin, static_cast<const char*>(from) + begin,
                  end - begin);
    });
  });
}

const void* get_extension(const char* /*name*/) {
  return nullptr;
}

// Fills, strided copies, row moves and hash tables are left out: the CPU can do those in place.
constexpr PinionDriver make_driver() {
  PinionDriver driver = Call::driver_named("host");
  driver.open = open;
  driver.describe_device = describe_device;
  driver.allocate = allocate;
  driver.deallocate = deallocate;
  driver.copy = copy;
  driver.get_extension = get_extension;
  driver.register_host = register_host;
  driver.unregister_host = unregister_host;
  return driver;
}

}  // namespace
}  // namespace pinion::drivers

const PinionDriver* pinion_driver() {
  static constexpr PinionDriver kDriver = pinion::drivers::make_driver();
  return &kDriver;
}
