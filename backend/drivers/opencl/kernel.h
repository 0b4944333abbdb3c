// Programs that are built on first use, and launches of their kernels.
//
//   kernel void scale(BUFFER(x), ulong count, float by) {              // scale.cl
//     FOR_EACH(i, count) { AT(float, x)[i] *= by; }
//   }
//
//   static Program& program = *new Program("scale", {embedded::scale_cl});
//   static Kernel& scale = program.kernel("scale");
//   return on_stream(device, stream, [&](const Queue& queue) {
//     scale.launch(queue, items(count), address, uint64_t{count}, 2.0F);
//   });
#pragma once

#include <CL/cl.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "handles.h"
#include "memory.h"
#include "streams.h"

namespace pinion::drivers::opencl {

// The size of every work-group, unless the kernel requires another, or only a smaller power of two
// is allowed. It is fixed because some implementations compile a kernel again for each size.
inline constexpr size_t kGroupSize = 256;

// A launch has no more work-groups than this, so a kernel must loop over what is left.
inline constexpr uint64_t kMaxGroups = uint64_t{1} << 22U;

// The size of a launch, which has one dimension.
struct Grid {
  uint64_t count;
};

// For a kernel that uses FOR_EACH.
inline Grid items(uint64_t count) {
  return {count};
}

class Program;

class Kernel {
 public:
  Kernel(Program& program, std::string name) : program_(program), name_(std::move(name)) {}

  // Any thread may call this. A pointer is a device address or NULL. It fills a BUFFER() parameter,
  // as a Location does, and counts as written unless it is given as for_reading(pointer). Any other
  // argument is passed by value, and must have the parameter's size.
  template <class... Arguments>
  void launch(const Queue& queue, Grid grid, const Arguments&... arguments) {
    launch_located(queue, grid, located(arguments)...);
  }

  // One argument of clSetKernelArg().
  struct Argument {
    const void* value;
    size_t bytes;
  };

  // For a kernel whose number of arguments is known only at run time.
  void enqueue(const Queue& queue, Grid grid, std::span<const Argument> arguments);

 private:
  struct Built {
    Owned<cl_kernel> kernel;
    size_t group_size;
  };

  template <class Value>
  static decltype(auto) located(const Value& value) {
    if constexpr (std::is_pointer_v<Value> || std::is_null_pointer_v<Value>) {
      return locate(value);
    } else {
      static_assert(std::is_trivially_copyable_v<Value> && !std::is_same_v<Value, bool>);
      return value;
    }
  }

  template <class... Values>
  void launch_located(const Queue& queue, Grid grid, const Values&... values) {
    std::array<Argument, 2 * sizeof...(Values)> arguments;
    size_t count = 0;
    const auto add = [&]<class Value>(const Value& value) {
      if constexpr (std::is_same_v<Value, Location>) {
        arguments[count++] = {static_cast<const void*>(&value.buffer), sizeof(cl_mem)};
        arguments[count++] = {&value.offset, sizeof(value.offset)};
      } else {
        arguments[count++] = {&value, sizeof(value)};
      }
    };
    (add(values), ...);
    enqueue(queue, grid, {arguments.data(), count});
  }

  const Built& built_for(const Device& device);

  Program& program_;
  const std::string name_;
  std::mutex mutex_;  // guards `built_`, and its kernels' arguments until they are queued
  std::map<const Device*, Built> built_;
};

// Create with `new` and never destroy: at exit, OpenCL may shut down before static destructors run.
class Program {
 public:
  // The sources follow prelude.cl in order, and must outlive this. `options` are the compiler's.
  Program(std::string name, std::vector<std::string_view> sources, std::string options = {})
      : name_(std::move(name)), sources_(std::move(sources)), options_(std::move(options)) {}

  // The same object for the same name. Nothing is built before its first launch.
  Kernel& kernel(std::string_view name);

  // Throws, with the compiler's log, if the program does not build.
  cl_program built_for(const Device& device);

 private:
  const std::string name_;
  const std::vector<std::string_view> sources_;
  const std::string options_;
  std::mutex mutex_;  // guards the next two
  std::map<std::string, Kernel, std::less<>> kernels_;
  std::map<const Device*, Owned<cl_program>> built_;
};

}  // namespace pinion::drivers::opencl
