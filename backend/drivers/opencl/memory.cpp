#include "memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <map>
#include <mutex>
#include <string>

#include "streams.h"

namespace pinion::drivers::opencl {
namespace {

// Deleter for an allocation's range of host addresses.
struct Unmap {
  void operator()(void* start) const {
    if (pinned == nullptr) {
      (void)munmap(start, bytes);
    } else if (clEnqueueUnmapMemObject(queue, pinned, start, 0, nullptr, nullptr) == CL_SUCCESS) {
      (void)clFinish(queue);
    }
  }

  size_t bytes;
  cl_mem pinned;
  cl_command_queue queue;
};

struct Allocation {
  const Device* device;
  Owned<cl_mem> buffer;
  std::unique_ptr<void, Unmap> range;
};

struct Allocations {
  std::mutex mutex;  // guards the rest
  std::map<uintptr_t, Allocation> by_address;
  std::map<const Device*, uint64_t> device_bytes;
};

// Is never destroyed, as memory may be freed after main().
Allocations& allocations() {
  static auto& all = *new Allocations;
  return all;
}

// Returns the flags to report.
uint32_t lock_pages(void* address, size_t bytes) {
  if (mlock(address, bytes) == 0) {
    return 0;
  }
  (void)munlock(address, bytes);  // a failed mlock can leave a part locked
  return PINION_ALLOCATION_UNLOCKED;
}

void check_buffer_size(const Device& device, size_t bytes, size_t padding) {
  if (bytes > device.max_buffer_bytes - padding) {
    throw Failure(PINION_OUT_OF_MEMORY,
                  std::to_string(bytes) + " bytes do not fit in one OpenCL buffer: " +
                      "CL_DEVICE_MAX_MEM_ALLOC_SIZE is " + std::to_string(device.max_buffer_bytes) +
                      " bytes on '" + device.name + "'. Split the data into smaller tensors");
  }
}

// rusticl reports a lack of memory as CL_OUT_OF_RESOURCES, which has other causes in other calls.
void check_allocation(cl_int error, const char* call) {
  if (error == CL_OUT_OF_RESOURCES) {
    throw Failure(PINION_OUT_OF_MEMORY, std::string(call) + ": CL_OUT_OF_RESOURCES");
  }
  check(error, call);
}

Owned<cl_mem> create_buffer(const Device& device, cl_mem_flags flags, size_t bytes,
                            const void* contents) {
  cl_int error = CL_SUCCESS;
  Owned<cl_mem> buffer(clCreateBuffer(device.context, CL_MEM_READ_WRITE | flags, bytes,
                                      const_cast<void*>(contents), &error));
  check_allocation(error, "clCreateBuffer");
  return buffer;
}

Allocation allocate_on_device(const Device& device, size_t bytes) {
  Owned<cl_mem> buffer = make_buffer(device, bytes);
  // OpenCL may put off allocating until a buffer's first use, which is too late to report. This use
  // is a read, as Oclgrind loses track of uninitialised bytes after a write to part of a buffer.
  uint8_t byte = 0;
  const cl_int error = clEnqueueReadBuffer(device.queue.get(), buffer.get(), CL_TRUE, bytes - 1, 1,
                                           &byte, 0, nullptr, nullptr);
  check_allocation(error, "the first use of a new buffer");

  // With one more byte, the address of a buffer's end is never the start of another.
  void* start =
      mmap(nullptr, bytes + 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) {
    throw Failure(PINION_OUT_OF_MEMORY,
                  "the process has no range of " + std::to_string(bytes) + " addresses left");
  }
  return {&device, std::move(buffer),
          std::unique_ptr<void, Unmap>(start, {bytes + 1, nullptr, nullptr})};
}

// Pinned memory starts on a page, as the race checker cannot watch one that it shares with the
// heap.
size_t page_size() {
  return sysconf(_SC_PAGESIZE);
}

// Implementations pin such a buffer, and recognise its mapped addresses in a copy. Nothing else
// uses the buffer, so it can stay mapped. Other devices may treat it as any host memory.
Allocation allocate_pinned(const Device& device, size_t bytes) {
  check_buffer_size(device, bytes, page_size());
  const size_t padded = bytes + page_size();
  Owned<cl_mem> buffer = create_buffer(device, CL_MEM_ALLOC_HOST_PTR, padded, nullptr);
  cl_int error = CL_SUCCESS;
  void* start =
      clEnqueueMapBuffer(device.queue.get(), buffer.get(), CL_TRUE, CL_MAP_READ | CL_MAP_WRITE, 0,
                         padded, 0, nullptr, nullptr, &error);
  check_allocation(error, "clEnqueueMapBuffer");
  std::unique_ptr<void, Unmap> range(start, {padded, buffer.get(), device.queue.get()});
  return {&device, std::move(buffer), std::move(range)};
}

PinionStatus allocate(int32_t index, PinionMemoryKind kind, size_t bytes, void** address,
                      uint32_t* flags) {
  return to_status([&] {
    const Device& device = device_at(index);
    Allocation made = kind == PINION_MEMORY_DEVICE ? allocate_on_device(device, bytes)
                                                   : allocate_pinned(device, bytes);
    auto* start = static_cast<char*>(made.range.get());
    start += -reinterpret_cast<uintptr_t>(start) % page_size();
    if (kind == PINION_MEMORY_PINNED && device.is_cpu) {
      *flags = lock_pages(start, bytes);  // CPU implementations do not lock the pages
    }

    Allocations& all = allocations();
    const std::scoped_lock lock(all.mutex);
    uint64_t& used = all.device_bytes[&device];
    const uint64_t added = kind == PINION_MEMORY_DEVICE ? bytes : 0;
    // Some implementations swap instead of failing, so Pinion would never empty its cache.
    if (used + added > device.memory_bytes) {
      throw Failure(PINION_OUT_OF_MEMORY,
                    std::to_string(bytes) + " bytes do not fit beside the " + std::to_string(used) +
                        " in use: CL_DEVICE_GLOBAL_MEM_SIZE is " +
                        std::to_string(device.memory_bytes) + " bytes on '" + device.name + "'");
    }
    cl_mem buffer = made.buffer.get();
    all.by_address.emplace(reinterpret_cast<uintptr_t>(start), std::move(made));
    if (kind == PINION_MEMORY_DEVICE) {
      add_buffer(start, bytes, device.context, buffer);
    }
    used += added;
    *address = start;
  });
}

PinionStatus deallocate(int32_t /*device*/, PinionMemoryKind kind, size_t bytes, void* address) {
  return to_status([&] {
    Allocations& all = allocations();
    std::unique_lock lock(all.mutex);
    const auto freed = all.by_address.extract(reinterpret_cast<uintptr_t>(address));
    if (freed.empty()) {
      throw Failure(PINION_INVALID_ARGUMENT, "the address to free is not that of an allocation");
    }
    all.device_bytes[freed.mapped().device] -= kind == PINION_MEMORY_DEVICE ? bytes : 0;
    remove_buffer(address);
    lock.unlock();  // releasing the buffer may wait for the device
    if (kind == PINION_MEMORY_PINNED && freed.mapped().device->is_cpu) {
      (void)munlock(address, bytes);
    }
  });
}

// OpenCL copies any host memory asynchronously, pinning it during the copy if needed. A
// CL_MEM_USE_HOST_PTR buffer would avoid that pinning, but would own the application's memory.
PinionStatus register_host(int32_t /*device*/, void* address, size_t bytes, uint32_t* flags) {
  *flags = lock_pages(address, bytes);
  return PINION_OK;
}

PinionStatus unregister_host(int32_t /*device*/, void* address, size_t bytes) {
  (void)munlock(address, bytes);
  return PINION_OK;
}

PinionStatus copy(int32_t device, PinionStream* stream, PinionCopyKind kind, void* to,
                  const void* from, size_t bytes) {
  return on_stream(device, stream, [&](const Queue& queue) {
    if (kind == PINION_COPY_TO_DEVICE) {
      const Location target = locate(to, bytes);
      check(clEnqueueWriteBuffer(queue.handle, target.buffer, CL_FALSE, target.offset, bytes, from,
                                 0, nullptr, nullptr),
            "clEnqueueWriteBuffer");
    } else if (kind == PINION_COPY_TO_HOST) {
      const Location source = for_reading(from, bytes);
      check(clEnqueueReadBuffer(queue.handle, source.buffer, CL_FALSE, source.offset, bytes, to, 0,
                                nullptr, nullptr),
            "clEnqueueReadBuffer");
    } else {
      const Location source = for_reading(from, bytes);
      const Location target = locate(to, bytes);
      check(clEnqueueCopyBuffer(queue.handle, source.buffer, target.buffer, source.offset,
                                target.offset, bytes, 0, nullptr, nullptr),
            "clEnqueueCopyBuffer");
    }
    // A transfer is queued to overlap with other work, so it must not wait for the next flush.
    if (stream != nullptr && kind != PINION_COPY_ON_DEVICE) {
      check(clFlush(queue.handle), "clFlush");
    }
  });
}

}  // namespace

Owned<cl_mem> make_buffer(const Device& device, size_t bytes, const void* contents) {
  check_buffer_size(device, bytes, 0);
  return create_buffer(device, contents != nullptr ? CL_MEM_COPY_HOST_PTR : 0, bytes, contents);
}

void add_memory_functions(PinionDriver& driver) {
  driver.allocate = allocate;
  driver.deallocate = deallocate;
  driver.copy = copy;
  driver.register_host = register_host;
  driver.unregister_host = unregister_host;
}

}  // namespace pinion::drivers::opencl
