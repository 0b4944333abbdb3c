// The `host` driver: ordinary RAM as device memory, and a thread for each stream that copies.
#include <pinion/driver.h>
#include <pinion/hash_extension.h>
#include <pinion/threads.hpp>

#include <cstdio>
#include <cstring>
#include <exception>
#include <new>
#include <stdexcept>
#include <string_view>

#include "backend/drivers/host/event.h"
#include "backend/drivers/host/pages.h"
#include "backend/drivers/host/work_queue.h"
#include "backend/hash/cpu_kernels.h"

struct PinionStream : pinion::host::WorkQueue {};

struct PinionEvent : pinion::host::Event {
  using Event::Event;
};

namespace pinion::host {
namespace {

constexpr uint64_t kCopyBytesPerThread = uint64_t{256} << 10U;

// Both are written by open() alone.
PinionThreads threads = kCallingThread;
int32_t device_count = 0;

// Not a std::string, which would already be destroyed for a call late in a thread's exit.
thread_local char error_message[256];

PinionStatus fail(PinionStatus status, const char* message) {
  (void)std::snprintf(error_message, sizeof(error_message), "%s", message);
  return status;
}

// Runs the body of a call, and turns what it throws into a status.
template <class Body>
PinionStatus call(int32_t device, const Body& body) noexcept {
  if (device < 0 || device >= device_count) {
    return fail(PINION_INVALID_ARGUMENT, "no such device");
  }
  try {
    body();
    return PINION_OK;
  } catch (const std::bad_alloc&) {
    return fail(PINION_OUT_OF_MEMORY, "the system has no more memory to give");
  } catch (const std::invalid_argument& error) {
    return fail(PINION_INVALID_ARGUMENT, error.what());
  } catch (const std::exception& error) {
    return fail(PINION_ERROR, error.what());
  }
}

PinionStatus open(const PinionConfig* config, int32_t* count) {
  if (config->option_count > 0) {
    (void)std::snprintf(error_message, sizeof(error_message),
                        "unknown option '%s'; this driver has none of its own",
                        config->options[0].name);
    return PINION_INVALID_ARGUMENT;
  }
  threads = config->threads;
  *count = device_count = config->devices > 0 ? config->devices : 1;
  return PINION_OK;
}

PinionStatus describe_device(int32_t device, PinionDeviceInfo* info) {
  return call(device, [&] {
    (void)std::snprintf(info->name, sizeof(info->name), "Pinion host device %d", device);
    info->total_bytes = physical_memory();
    info->flags = PINION_DEVICE_CPU_ADDRESSABLE;
  });
}

PinionStatus allocate(int32_t device, PinionMemoryKind kind, size_t bytes, void** address,
                      uint32_t* flags) {
  return call(device, [&] {
    *address = map_pages(bytes);
    if (kind == PINION_MEMORY_PINNED && !lock_pages(*address, bytes)) {
      *flags |= PINION_ALLOCATION_UNLOCKED;
    }
  });
}

PinionStatus deallocate(int32_t device, PinionMemoryKind /*kind*/, size_t bytes, void* address) {
  return call(device, [&] { unmap_pages(address, bytes); });
}

PinionStatus copy(int32_t device, PinionStream* stream, PinionCopyKind /*kind*/, void* to,
                  const void* from, size_t bytes) {
  return call(device, [&] {
    if (stream != nullptr) {
      stream->push([=] { std::memcpy(to, from, bytes); });
      return;
    }
    Partition(threads, bytes, kCopyBytesPerThread).run([&](int32_t, uint64_t begin, uint64_t end) {
      std::memcpy(static_cast<char*>(to) + begin, static_cast<const char*>(from) + begin,
                  end - begin);
    });
  });
}

PinionStatus stream_create(int32_t device, PinionStream** stream) {
  return call(device, [&] { *stream = new PinionStream; });
}

PinionStatus stream_destroy(int32_t device, PinionStream* stream) {
  return call(device, [&] { delete stream; });
}

PinionStatus stream_query(int32_t device, PinionStream* stream, int32_t* done) {
  return call(device, [&] { *done = stream->idle() ? 1 : 0; });
}

PinionStatus stream_synchronize(int32_t device, PinionStream* stream) {
  return call(device, [&] { stream->drain(); });
}

PinionStatus stream_wait_event(int32_t device, PinionStream* stream, PinionEvent* event) {
  return call(device, [&] {
    if (const Mark mark = event->mark(); !mark.reached()) {
      stream->push([mark] { mark.wait(); });
    }
  });
}

PinionStatus event_create(int32_t device, uint32_t flags, PinionEvent** event) {
  return call(device, [&] { *event = new PinionEvent((flags & PINION_EVENT_TIMING) != 0); });
}

PinionStatus event_destroy(int32_t device, PinionEvent* event) {
  return call(device, [&] { delete event; });
}

PinionStatus event_record(int32_t device, PinionEvent* event, PinionStream* stream) {
  return call(device, [&] { event->record(*stream); });
}

PinionStatus event_query(int32_t device, PinionEvent* event, int32_t* done) {
  return call(device, [&] { *done = event->mark().reached() ? 1 : 0; });
}

PinionStatus event_synchronize(int32_t device, PinionEvent* event) {
  return call(device, [&] { event->mark().wait(); });
}

PinionStatus event_elapsed(int32_t device, PinionEvent* start, PinionEvent* end,
                           double* milliseconds) {
  return call(device, [&] {
    *milliseconds = std::chrono::duration<double, std::milli>(end->time() - start->time()).count();
  });
}

// Kernels run on the caller's threads, so they take their place in the stream by waiting for it.
template <class Kernel>
PinionStatus launch(int32_t device, const PinionStream* stream, const Kernel& kernel) {
  return call(device, [&] {
    if (stream != nullptr) {
      stream->drain();
    }
    kernel();
  });
}

PinionStatus hash_build(int32_t device, PinionStream* stream, const PinionHashBuild* build,
                        int64_t* duplicate) {
  return launch(device, stream, [&] { *duplicate = hash::cpu_build(*build, threads); });
}

PinionStatus hash_lookup(int32_t device, PinionStream* stream, const PinionHashLookup* lookup) {
  return launch(device, stream, [&] { hash::cpu_lookup(*lookup, threads); });
}

constexpr PinionHashExtension kHashExtension{
    .struct_size = sizeof(PinionHashExtension),
    .layout_version = PINION_HASH_LAYOUT_VERSION,
    .build = hash_build,
    .lookup = hash_lookup,
};

const char* last_error() {
  return error_message;
}

const void* get_extension(const char* name) {
  return std::string_view(name) == PINION_HASH_EXTENSION ? &kHashExtension : nullptr;
}

constexpr PinionDriver kDriver{
    .struct_size = sizeof(PinionDriver),
    .abi_major = PINION_ABI_MAJOR,
    .abi_minor = PINION_ABI_MINOR,
    .name = "host",
    .open = open,
    .describe_device = describe_device,
    .allocate = allocate,
    .deallocate = deallocate,
    .copy = copy,
    .last_error = last_error,
    .get_extension = get_extension,
    .stream_create = stream_create,
    .stream_destroy = stream_destroy,
    .stream_query = stream_query,
    .stream_synchronize = stream_synchronize,
    .stream_wait_event = stream_wait_event,
    .event_create = event_create,
    .event_destroy = event_destroy,
    .event_record = event_record,
    .event_query = event_query,
    .event_synchronize = event_synchronize,
    .event_elapsed = event_elapsed,
};

}  // namespace
}  // namespace pinion::host

const PinionDriver* pinion_driver() {
  return &pinion::host::kDriver;
}
