// The OpenCL platform that open() chose, and its devices.
#pragma once

#include <CL/cl.h>
#include <pinion/driver.h>

#include <cstdint>
#include <string>

#include "handles.h"

namespace pinion::drivers::opencl {

// Is never changed or destroyed, as memory may be freed after main() or after another open().
struct Device {
  cl_device_id id = nullptr;
  cl_context context = nullptr;   // its own, as rusticl puts a buffer on all of a context's devices
  Owned<cl_command_queue> queue;  // for the calls that have no stream
  std::string name;

  uint64_t memory_bytes = 0;
  uint64_t max_buffer_bytes = 0;
  size_t max_group_size = 0;

  // Kernels see these two as the macros IS_CPU and HAS_DOUBLES, each 0 or 1.
  bool is_cpu = false;
  bool has_doubles = false;
  bool has_exact_division = false;  // it can round float division and sqrt() correctly
};

PinionStatus open(const PinionConfig* config, int32_t* device_count);
PinionStatus describe_device(int32_t device, PinionDeviceInfo* info);

// Whether the option `clblast` asks for the products of a GPU on a CPU too.
bool always_uses_clblast();

// Throws if there is no such device.
const Device& device_at(int32_t index);

}  // namespace pinion::drivers::opencl
