// Pinion adds offsets to addresses, but OpenCL 1.2 has only buffer handles. So each buffer gets a
// range of the process's address space that faults when it is touched, and addresses in that range
// are translated back.
#pragma once

#include <CL/cl.h>
#include <pinion/driver.h>

#include <cstdint>

#include "handles.h"
#include "platform.h"

namespace pinion::drivers::opencl {

struct Location {
  cl_mem buffer = nullptr;
  uint64_t offset = 0;  // in bytes
};

// Translates a device address, or NULL to no buffer. Throws unless `bytes` from there are in one
// allocation.
Location locate(const void* address, uint64_t bytes = 0);

// An empty array may have any address, even one that locate() would refuse.
inline const void* unless_empty(const void* address, uint64_t count) {
  return count > 0 ? address : nullptr;
}

// A buffer for the driver's own use, which has no address. It starts as a copy of `contents`,
// unless that is NULL.
Owned<cl_mem> make_buffer(const Device& device, size_t bytes, const void* contents = nullptr);

void add_memory_functions(PinionDriver& driver);

}  // namespace pinion::drivers::opencl
