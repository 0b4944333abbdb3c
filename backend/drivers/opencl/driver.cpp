// The `opencl` driver: any device that has OpenCL 1.2. Nothing calls OpenCL before open().
#include <pinion/driver.h>

#include <string_view>

#include "functions.h"
#include "memory.h"
#include "platform.h"
#include "status.h"
#include "streams.h"

namespace pinion::drivers::opencl {
namespace {

const void* get_extension(const char* name) {
  if (std::string_view(name) == PINION_HASH_EXTENSION) {
    return &hash_extension();
  }
  if (std::string_view(name) == PINION_EMBEDDING_EXTENSION) {
    return &embedding_extension();
  }
  if (std::string_view(name) == PINION_OPERATOR_EXTENSION) {
    return &operator_extension();
  }
  return nullptr;
}

PinionDriver make_driver() {
  PinionDriver driver{};
  driver.struct_size = sizeof(PinionDriver);
  driver.abi_major = PINION_ABI_MAJOR;
  driver.abi_minor = PINION_ABI_MINOR;
  driver.name = "opencl";
  driver.open = open;
  driver.describe_device = describe_device;
  driver.last_error = last_error;
  driver.get_extension = get_extension;
  add_memory_functions(driver);
  add_stream_functions(driver);
  add_move_functions(driver);
  add_strided_copy(driver);
  return driver;
}

}  // namespace
}  // namespace pinion::drivers::opencl

const PinionDriver* pinion_driver() {
  static const PinionDriver kDriver = pinion::drivers::opencl::make_driver();
  return &kDriver;
}
