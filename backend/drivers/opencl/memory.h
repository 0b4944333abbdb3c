// Pinion adds offsets to addresses, but OpenCL 1.2 has only buffer handles. So each buffer gets a
// range of the process's address space that faults when it is touched, and addresses in that range
// are translated back by buffers.h.
#pragma once

#include <CL/cl.h>
#include <pinion/driver.h>

#include <cstddef>

#include "buffers.h"
#include "handles.h"
#include "platform.h"

namespace pinion::drivers::opencl {

// A buffer for the driver's own use, which has no address. It starts as a copy of `contents`,
// unless that is NULL.
Owned<cl_mem> make_buffer(const Device& device, size_t bytes, const void* contents = nullptr);

void add_memory_functions(PinionDriver& driver);

}  // namespace pinion::drivers::opencl
