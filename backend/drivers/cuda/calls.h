// How each of the `cuda` driver's functions begins, and what it makes of CUDA's errors.
#pragma once

#include <cuda_runtime_api.h>
#include <pinion/driver.h>

#include <cstdint>

#include "backend/drivers/common/status.h"

namespace pinion::drivers::cuda {

// Throws a Failure unless `error` is cudaSuccess.
void check(cudaError_t error, const char* call);

// The same for a call that gives something back. After main() the runtime has done that itself.
void check_release(cudaError_t error, const char* call);

// The thread's current context is shared with PyTorch, so it is put back afterwards. A thread that
// had none gets none: selecting "its" device 0 again would make a context there.
class DeviceScope {
 public:
  explicit DeviceScope(int32_t device);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  void* previous_ = nullptr;         // a CUcontext
  int (*restore_)(void*) = nullptr;  // if the context was changed
};

// Calls on pinned memory need a context too, but any will do. This is the thread's device, or one
// that has a context already, or else device 0.
int32_t device_in_use();

template <class Body>
PinionStatus on_device(int32_t device, const Body& body) {
  return to_status([&] {
    const DeviceScope scope(device);
    body();
  });
}

// The driver's handles are CUDA's own.
inline cudaStream_t native(PinionStream* stream) {
  return reinterpret_cast<cudaStream_t>(stream);
}

// Calls body(cudaStream_t) to queue work. Without a stream, the work is finished on return.
template <class Body>
PinionStatus on_stream(int32_t device, PinionStream* stream, const Body& body) {
  return on_device(device, [&] {
    body(stream != nullptr ? native(stream) : cudaStreamPerThread);
    if (stream == nullptr) {
      check(cudaStreamSynchronize(cudaStreamPerThread), "cudaStreamSynchronize");
    }
  });
}

}  // namespace pinion::drivers::cuda
