// The tests have a header of this name that sorts on the CPU.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cub/device/device_radix_sort.cuh>

namespace pinion::drivers::cuda {

// Queues a stable sort by the keys' low `bits`. Without `scratch`, it only sets `scratch_bytes`.
inline cudaError_t sort_pairs(void* scratch, size_t& scratch_bytes, const uint32_t* keys,
                              uint32_t* sorted_keys, const uint64_t* values,
                              uint64_t* sorted_values, int count, int bits, cudaStream_t stream) {
  return cub::DeviceRadixSort::SortPairs(scratch, scratch_bytes, keys, sorted_keys, values,
                                         sorted_values, count, 0, bits, stream);
}

}  // namespace pinion::drivers::cuda
