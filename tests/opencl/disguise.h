// Makes the installed OpenCL look like another. The test program defines some of OpenCL's functions
// itself, so the driver calls those, and they call the real ones.
#pragma once

#include <CL/cl.h>

#include <atomic>
#include <functional>

namespace pinion::opencl_test {

// A field that is zero changes nothing.
struct Disguise {
  cl_device_type type = 0;
  size_t max_group_size = 0;
  cl_ulong max_buffer_bytes = 0;
  cl_ulong memory_bytes = 0;
  const char* rusticl = nullptr;  // the platform is rusticl, from this version of Mesa
  bool twin_platform = false;     // only a twin that is listed first is rusticl, and has a GPU
  bool no_platform = false;
  bool no_compiler = false;
  bool no_extensions = false;  // and a program that uses doubles or 64-bit atomics does not build
  bool faulty_sources = false;
  bool early_markers = false;  // a marker ends at the time at which it was queued
  cl_int create_error = 0;     // of making a buffer
  cl_int map_error = 0;
  bool lazy_and_full = false;  // making a buffer works, but reading it does not
};

// Change these two only while no other thread calls OpenCL.
inline Disguise disguise;
inline std::function<void()> before_device_copy;

// How many commands of these kinds have been queued.
inline std::atomic<int> markers_and_barriers = 0;
inline std::atomic<int> fills = 0;

}  // namespace pinion::opencl_test
