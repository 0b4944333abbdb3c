// What the stand-in's functions share.
#pragma once

#include <cuda_runtime_api.h>

#include <functional>

namespace stand_in {

// Thrown to make a call fail.
struct Refusal {
  cudaError_t error;
};

inline void require(bool condition, cudaError_t error = cudaErrorInvalidValue) {
  if (!condition) {
    throw Refusal{error};  // NOLINT(bugprone-std-exception-baseclass)
  }
}

// Runs the body of a call, unless all calls fail, and keeps its error for cudaGetLastError().
cudaError_t call(const std::function<void()>& body);

// For a call that needs a context. A thread that has none gets device 0's.
int current_device();

// While one lives, this thread may touch device memory. Otherwise that faults, where the processor
// has protection keys.
class DeviceAccess {
 public:
  DeviceAccess();
  ~DeviceAccess();
  DeviceAccess(const DeviceAccess&) = delete;
  DeviceAccess& operator=(const DeviceAccess&) = delete;
};

// Both need a stream of the current device.
void push(cudaStream_t stream, std::function<void()> work);
void wait_for(cudaStream_t stream);

}  // namespace stand_in
