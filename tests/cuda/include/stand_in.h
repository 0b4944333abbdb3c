// What tests can do to the stand-in for the CUDA runtime, beyond CUDA's own calls.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <functional>

#pragma GCC visibility push(default)

namespace stand_in {

inline constexpr int kDevices = 2;

// kDevices, or 1 where the environment has STAND_IN_ONE_GPU.
int device_count();

// As with CUDA, selecting a device or using it makes a context there.
bool has_context(int device);
// Only for a test that then runs on a new thread.
void forget_contexts();

// Queues work that may touch the current device's memory, as a kernel launch does.
cudaError_t queue(cudaStream_t stream, std::function<void()> work);

// Queues body(begin, end) over the parts of [0, count), which run at once.
cudaError_t queue_parallel(cudaStream_t stream, uint64_t count,
                           std::function<void(uint64_t, uint64_t)> body);

// Makes every call fail so, until it is given cudaSuccess.
void fail_with(cudaError_t error);

// Python's tests call these two.
extern "C" {
// The kernels and copies so far.
uint64_t launches();
// Calls that waited for a stream, or would have had to.
uint64_t host_waits();
}

// While one lives, this thread's waits are not counted. It counts as `waits` itself.
class CountAs {
 public:
  explicit CountAs(uint64_t waits);
  ~CountAs();
  CountAs(const CountAs&) = delete;
  CountAs& operator=(const CountAs&) = delete;
};

// Calls that made, used or asked about an event, or asked about a stream.
uint64_t ordering_calls();

bool is_pinned(const void* address);

}  // namespace stand_in

#pragma GCC visibility pop
