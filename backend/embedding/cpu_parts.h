// What the CPU's embedding kernels share.
#pragma once

#include <algorithm>
#include <cstdint>

#include "backend/embedding/elements.h"

namespace pinion::embedding {

// How many rows ahead of their use the kernels ask for them.
inline constexpr uint64_t kRowsAhead = 32;

// The rows that are worth a thread.
inline uint64_t grain_for(uint64_t width) {
  constexpr uint64_t kElementsPerThread = 16384;
  return std::max<uint64_t>(1, kElementsPerThread / std::max<uint64_t>(width, 16));
}

// The processor's own prefetcher takes over in a longer row.
inline void prefetch_row(const void* row, uint64_t bytes) {
  constexpr uint64_t kMostBytes = 512;
  for (uint64_t byte = 0; byte < std::min(bytes, kMostBytes); byte += hash::kLineBytes) {
    __builtin_prefetch(static_cast<const char*>(row) + byte, 0, 2);
  }
  asm volatile("");  // GCC drops a call whose only effect is a prefetch
}

template <class Body>
void with_cpu_element(PinionType type, const Body& body) {
  if (!with_element(type, body)) {
    body(double());
  }
}

}  // namespace pinion::embedding
