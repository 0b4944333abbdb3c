// In place of backend/drivers/cuda/nvcc/launch_kernel.h: the same kernels, on CPU threads.
#pragma once

#include <stand_in.h>

#include <array>
#include <cstdlib>

namespace pinion::drivers::cuda {

using Half = _Float16;

inline constexpr unsigned kWarpLanes = 32;

// From the last item to the first, as no kernel may count on an order.
template <class Kernel>
cudaError_t launch_kernel(cudaStream_t stream, uint64_t count, const Kernel& kernel) {
  (void)stand_in::queue_parallel(stream, count, [kernel](uint64_t begin, uint64_t end) {
    while (end > begin) {
      kernel(--end);
    }
  });
  return cudaGetLastError();
}

// On a GPU, lanes that do not all take part in an exchange hang or read rubbish.
template <class Kernel>
cudaError_t launch_warps(cudaStream_t stream, uint64_t count, const Kernel& kernel) {
  return launch_kernel(stream, count, [kernel](uint64_t warp) {
    std::array<decltype(kernel.prepare(0, 0)), kWarpLanes> prepared{};
    for (uint32_t lane = 0; lane < kWarpLanes; ++lane) {
      prepared.at(lane) = kernel.prepare(warp, lane);
    }
    std::array<uint32_t, kWarpLanes> exchanges{};
    for (uint32_t lane = 0; lane < kWarpLanes; ++lane) {
      kernel.finish(warp, lane, [&](uint32_t other) {
        ++exchanges.at(lane);
        return prepared.at(other);
      });
      if (exchanges.at(lane) != exchanges[0]) {
        std::abort();
      }
    }
  });
}

}  // namespace pinion::drivers::cuda
