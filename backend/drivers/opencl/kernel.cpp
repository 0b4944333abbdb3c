#include "kernel.h"

#include <algorithm>
#include <bit>

#include "prelude.cl.h"

namespace pinion::drivers::opencl {
namespace {

std::string options_for(const Device& device) {
  const auto define = [](const char* name, size_t value) {
    return std::string(" -D") + name + "=" + std::to_string(value);
  };
  // Without -w, some implementations print their compiler's warnings on the application's stderr.
  return std::string("-cl-std=CL1.2 -w") +
         (device.has_exact_division ? " -cl-fp32-correctly-rounded-divide-sqrt" : "") +
         define("IS_CPU", device.is_cpu) + define("HAS_DOUBLES", device.has_doubles);
}

}  // namespace

void Kernel::enqueue(const Queue& queue, Grid grid, std::span<const Argument> arguments) {
  if (grid.count == 0) {
    return;
  }
  const std::scoped_lock lock(mutex_);
  const auto& [kernel, group_size] = built_for(queue.device);
  for (cl_uint index = 0; index < arguments.size(); ++index) {
    const auto [value, bytes] = arguments[index];
    if (const cl_int error = clSetKernelArg(kernel.get(), index, bytes, value); error != 0) {
      fail(error, "setting argument " + std::to_string(index) + " of the kernel '" + name_ + "'");
    }
  }
  const uint64_t wanted = ((grid.count - 1) / group_size) + 1;
  const size_t global_size = std::min(wanted, kMaxGroups) * group_size;
  const cl_int error = clEnqueueNDRangeKernel(queue.handle, kernel.get(), 1, nullptr, &global_size,
                                              &group_size, 0, nullptr, nullptr);
  if (error != CL_SUCCESS) {
    fail(error, "launching the kernel '" + name_ + "'");
  }
}

const Kernel::Built& Kernel::built_for(const Device& device) {
  if (const auto found = built_.find(&device); found != built_.end()) {
    return found->second;
  }
  const std::string call = "creating the kernel '" + name_ + "'";
  Owned<cl_kernel> kernel(
      create(call.c_str(), clCreateKernel, program_.built_for(device), name_.c_str()));
  const auto limit =
      info<size_t>(clGetKernelWorkGroupInfo, kernel.get(), device.id, CL_KERNEL_WORK_GROUP_SIZE);
  const size_t required = info<std::array<size_t, 3>>(
      clGetKernelWorkGroupInfo, kernel.get(), device.id, CL_KERNEL_COMPILE_WORK_GROUP_SIZE)[0];
  const size_t usual = std::bit_floor(std::min({kGroupSize, device.max_group_size, limit}));
  return built_[&device] = {std::move(kernel), required != 0 ? required : usual};
}

Kernel& Program::kernel(std::string_view name) {
  const std::scoped_lock lock(mutex_);
  if (const auto found = kernels_.find(name); found != kernels_.end()) {
    return found->second;
  }
  return kernels_.try_emplace(std::string(name), *this, std::string(name)).first->second;
}

cl_program Program::built_for(const Device& device) {
  const std::scoped_lock lock(mutex_);
  Owned<cl_program>& built = built_[&device];
  if (built != nullptr) {
    return built.get();
  }
  std::string text(embedded::prelude_cl);
  for (const std::string_view source : sources_) {
    text += source;
  }
  const char* start = text.c_str();
  Owned<cl_program> program(create("clCreateProgramWithSource", clCreateProgramWithSource,
                                   device.context, 1, &start, nullptr));
  const std::string options = options_for(device) + " " + options_;
  const cl_int error =
      clBuildProgram(program.get(), 1, &device.id, options.c_str(), nullptr, nullptr);
  if (error == CL_BUILD_PROGRAM_FAILURE) {
    throw Failure(PINION_ERROR, "the OpenCL program '" + name_ + "' does not build for '" +
                                    device.name + "' with the options '" + options +
                                    "'. The build log is:\n" +
                                    info<std::string>(clGetProgramBuildInfo, program.get(),
                                                      device.id, CL_PROGRAM_BUILD_LOG));
  }
  check(error, ("building the OpenCL program '" + name_ + "'").c_str());
  built = std::move(program);
  return built.get();
}

}  // namespace pinion::drivers::opencl
