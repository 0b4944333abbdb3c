// In place of backend/drivers/cuda/nvcc/sort_pairs.h.
#pragma once

#include <stand_in.h>

#include <algorithm>
#include <numeric>
#include <span>

namespace pinion::drivers::cuda {

inline cudaError_t sort_pairs(void* scratch, size_t& scratch_bytes, const uint32_t* keys,
                              uint32_t* sorted_keys, const uint64_t* values,
                              uint64_t* sorted_values, int count, int bits, cudaStream_t stream) {
  if (scratch == nullptr) {
    scratch_bytes = count * sizeof(uint32_t);
    return cudaSuccess;
  }
  return stand_in::queue(stream, [=] {
    const std::span order(static_cast<uint32_t*>(scratch), count);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(
        order, {}, [&](uint32_t i) { return std::pair(keys[i] & ((uint64_t{1} << bits) - 1), i); });
    std::ranges::transform(order, sorted_keys, [&](uint32_t i) { return keys[i]; });
    std::ranges::transform(order, sorted_values, [&](uint32_t i) { return values[i]; });
  });
}

}  // namespace pinion::drivers::cuda
