// One launch for the kernels of many tables.
#pragma once

#include <cstdint>

#include "backend/drivers/cuda/kernel_parts.h"

namespace pinion::drivers::cuda {

// Itself a kernel, whose items are those of the kernels in it, end to end. It is a launch's
// parameter, so that no copy to the device comes first. CUDA 12.1 lets that have 32,764 bytes.
template <class Kernel>
struct KernelList {
  static constexpr uint32_t kCapacity = 128;

  uint32_t size = 0;
  uint64_t starts[kCapacity + 1] = {};
  Kernel kernels[kCapacity] = {};

  [[nodiscard]] PINION_HOST_DEVICE uint32_t owner_of(uint64_t item) const {
    uint32_t owner = 0;
    for (uint32_t after = size; after - owner > 1;) {
      const uint32_t middle = (owner + after) / 2;
      owner = starts[middle] <= item ? middle : owner;
      after = starts[middle] <= item ? after : middle;
    }
    return owner;
  }

  PINION_HOST_DEVICE void operator()(uint64_t item) const {
    const uint32_t owner = owner_of(item);
    kernels[owner](item - starts[owner]);
  }

  [[nodiscard]] PINION_HOST_DEVICE auto prepare(uint64_t warp, uint32_t lane) const {
    const uint32_t owner = owner_of(warp);
    return kernels[owner].prepare(warp - starts[owner], lane);
  }

  template <class From>
  PINION_HOST_DEVICE void finish(uint64_t warp, uint32_t lane, const From& from) const {
    const uint32_t owner = owner_of(warp);
    kernels[owner].finish(warp - starts[owner], lane, from);
  }
};

// Collects kernels, whose items are threads or, with kByWarps, warps.
template <class Kernel, bool kByWarps = false>
class Batch {
 public:
  explicit Batch(cudaStream_t queue) : queue_(queue) {}

  void add(uint64_t count, const Kernel& kernel) {
    if (list_.size == KernelList<Kernel>::kCapacity) {
      launch();
    }
    if (count > 0) {
      list_.kernels[list_.size] = kernel;
      list_.starts[list_.size + 1] = list_.starts[list_.size] + count;
      ++list_.size;
    }
  }

  void launch() {
    const auto run = [&](const auto& kernel) {
      if constexpr (kByWarps) {
        check(launch_warps(queue_, list_.starts[list_.size], kernel), "launching a kernel");
      } else {
        check(launch_kernel(queue_, list_.starts[list_.size], kernel), "launching a kernel");
      }
    };
    if (list_.size == 1) {  // a small parameter launches faster
      run(list_.kernels[0]);
    } else if (list_.size > 1) {
      run(list_);
    }
    list_.size = 0;
  }

 private:
  cudaStream_t queue_;
  KernelList<Kernel> list_;
};

}  // namespace pinion::drivers::cuda
