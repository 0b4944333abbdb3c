// The `cuda` driver: NVIDIA GPUs, through a CUDA runtime that is linked in. Nothing calls CUDA
// before open().
#include <pinion/cuda_extension.h>
#include <pinion/driver.h>

#include <cstdio>
#include <stdexcept>
#include <string>
#include <string_view>

#include "backend/drivers/cuda/calls.h"
#include "backend/drivers/cuda/functions.h"

namespace pinion::drivers::cuda {
namespace {

PinionStatus open(const PinionConfig* config, int32_t* count) {
  return to_status([&] {
    refuse_options(*config);
    int found = 0;
    const cudaError_t error = cudaGetDeviceCount(&found);
    if (error == cudaErrorInsufficientDriver || error == cudaErrorStubLibrary) {
      (void)cudaGetLastError();
      throw Failure(PINION_UNSUPPORTED,
                    "no NVIDIA driver was found, or none as new as CUDA " +
                        std::to_string(CUDART_VERSION / 1000) +
                        ". Install one, or use the driver 'host', which needs no GPU");
    }
    if (error == cudaErrorNoDevice) {
      (void)cudaGetLastError();
      throw Failure(PINION_UNSUPPORTED,
                    "no NVIDIA GPU was found. Check CUDA_VISIBLE_DEVICES, or use the driver "
                    "'host', which needs none");
    }
    check(error, "cudaGetDeviceCount");
    *count = found;
  });
}

// Selecting the device would make a context on it, which costs it memory.
PinionStatus describe_device(int32_t device, PinionDeviceInfo* info) {
  return to_status([&] {
    cudaDeviceProp properties{};
    check(cudaGetDeviceProperties(&properties, device), "cudaGetDeviceProperties");
    (void)std::snprintf(info->name, sizeof(info->name), "%.63s", properties.name);
    info->total_bytes = properties.totalGlobalMem;
    // CUDA refuses a copy that is partly in registered memory, so a neighbour must stay wholly out.
    info->flags = PINION_DEVICE_REGISTERS_BYTES;
#if CUDART_VERSION >= 13000
    if (properties.hostNumaId >= 0) {
      info->flags |= PINION_DEVICE_HAS_NUMA_NODE;
      info->numa_node = properties.hostNumaId;
    }
#endif
  });
}

PinionStream* borrow_stream(void* stream) {
  return static_cast<PinionStream*>(stream != nullptr ? stream : cudaStreamLegacy);
}

const void* get_extension(const char* name) {
  static constexpr PinionCudaExtension kCuda{.struct_size = sizeof(PinionCudaExtension),
                                             .borrow_stream = borrow_stream,
                                             .map_pinned = map_pinned};
  if (std::string_view(name) == PINION_CUDA_EXTENSION) {
    return &kCuda;
  }
  if (std::string_view(name) == PINION_EMBEDDING_EXTENSION) {
    return &embedding_extension();
  }
  return std::string_view(name) == PINION_HASH_EXTENSION ? &hash_extension() : nullptr;
}

PinionDriver make_driver() {
  PinionDriver driver = blank_driver("cuda");
  driver.open = open;
  driver.describe_device = describe_device;
  driver.get_extension = get_extension;
  add_memory_functions(driver);
  add_stream_functions(driver);
  add_move_kernels(driver);
  add_strided_copy(driver);
  return driver;
}

}  // namespace
}  // namespace pinion::drivers::cuda

const PinionDriver* pinion_driver() {
  static const PinionDriver kDriver = pinion::drivers::cuda::make_driver();
  return &kDriver;
}
