// Owners of OpenCL's objects, and readers of their properties. OpenCL keeps a released object until
// the work that was queued with it has finished.
#pragma once

#include <CL/cl.h>

#include <cstring>
#include <memory>
#include <string>
#include <type_traits>

#include "status.h"

namespace pinion::drivers::opencl {

struct Release {
  void operator()(cl_command_queue queue) const { (void)clReleaseCommandQueue(queue); }
  void operator()(cl_context context) const { (void)clReleaseContext(context); }
  void operator()(cl_event event) const { (void)clReleaseEvent(event); }
  void operator()(cl_kernel kernel) const { (void)clReleaseKernel(kernel); }
  void operator()(cl_mem buffer) const { (void)clReleaseMemObject(buffer); }
  void operator()(cl_program program) const { (void)clReleaseProgram(program); }
};

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Release>;

// Reads a property with one of the clGet...Info functions: info<cl_uint>(clGetDeviceInfo, id,
// NAME).
template <class Value, class Function, class... Arguments>
Value info(Function* function, Arguments... arguments) {
  constexpr const char* kCall = "reading a property of an OpenCL object";
  Value value{};
  if constexpr (std::is_same_v<Value, std::string>) {
    size_t bytes = 0;
    check(function(arguments..., 0, nullptr, &bytes), kCall);
    value.resize(bytes + 1);
    check(function(arguments..., value.size(), value.data(), nullptr), kCall);
    value.resize(std::strlen(value.c_str()));
  } else {
    check(function(arguments..., sizeof(value), &value, nullptr), kCall);
  }
  return value;
}

}  // namespace pinion::drivers::opencl
