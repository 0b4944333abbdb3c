// All that needs nvcc. The tests have a header of this name that runs kernels on CPU threads.
#pragma once

#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>

namespace pinion::drivers::cuda {

using Half = __half;

inline constexpr unsigned kWarpLanes = 32;
inline constexpr unsigned kBlockThreads = 256;
inline constexpr unsigned kBlockWarps = kBlockThreads / kWarpLanes;

template <class Kernel>
__global__ void __launch_bounds__(kBlockThreads)
    for_each(const __grid_constant__ Kernel kernel, uint64_t count) {
  const uint64_t step = uint64_t{gridDim.x} * kBlockThreads;
  for (uint64_t i = (uint64_t{blockIdx.x} * kBlockThreads) + threadIdx.x; i < count; i += step) {
    kernel(i);
  }
}

template <class Kernel>
__global__ void __launch_bounds__(kBlockThreads)
    for_each_warp(const __grid_constant__ Kernel kernel, uint64_t count) {
  const uint64_t step = uint64_t{gridDim.x} * kBlockWarps;
  const uint32_t lane = threadIdx.x % kWarpLanes;
  for (uint64_t warp = (uint64_t{blockIdx.x} * kBlockWarps) + (threadIdx.x / kWarpLanes);
       warp < count; warp += step) {
    const auto own = kernel.prepare(warp, lane);
    kernel.finish(warp, lane, [own](uint32_t other) { return __shfl_sync(~0U, own, other); });
  }
}

inline unsigned blocks_for(uint64_t count, unsigned each) {
  return static_cast<unsigned>(std::min<uint64_t>((count + each - 1) / each, INT32_MAX));
}

// Queues kernel(i) for each i below `count`, which is not 0. They run in any order, or at once.
template <class Kernel>
cudaError_t launch_kernel(cudaStream_t stream, uint64_t count, const Kernel& kernel) {
  for_each<<<blocks_for(count, kBlockThreads), kBlockThreads, 0, stream>>>(kernel, count);
  return cudaGetLastError();
}

// Queues `count` warps. Each lane calls prepare(warp, lane), and then finish(warp, lane, from),
// where from(other) is the result of that lane's prepare(). All lanes must call it equally often.
template <class Kernel>
cudaError_t launch_warps(cudaStream_t stream, uint64_t count, const Kernel& kernel) {
  for_each_warp<<<blocks_for(count, kBlockWarps), kBlockThreads, 0, stream>>>(kernel, count);
  return cudaGetLastError();
}

}  // namespace pinion::drivers::cuda
