// What the CPU's embedding kernels share.
#pragma once

#include <pinion/embedding_extension.h>

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "backend/embedding/elements.h"
#include "backend/hash/shared_work.h"
#include "backend/hash/vector_path.h"

namespace pinion::embedding {

// How many rows ahead of their use the kernels ask for them.
inline constexpr uint64_t kRowsAhead = 32;

// The least work that is worth a thread.
inline constexpr uint64_t kElementsPerThread = 16384;

// A narrow row costs as much as a cache line.
inline uint64_t row_cost(uint64_t width) {
  return std::max<uint64_t>(width, 16);
}

inline uint64_t grain_for(uint64_t width) {
  return std::max<uint64_t>(1, kElementsPerThread / row_cost(width));
}

#ifdef __x86_64__
template <class Kernel>
[[gnu::target("avx512f,avx512bw,avx512dq,avx512vl,bmi,bmi2"),
  gnu::flatten]] void run_avx512(const Kernel& kernel) {
  kernel(std::integral_constant<uint64_t, 64>());
}
#endif

// As hash::run_on(), but the kernel gets the size of a vector in bytes, as a constant.
template <class Kernel>
void run_vectorised(hash::VectorPath path, const Kernel& kernel) {
#ifdef __x86_64__
  if (path == hash::VectorPath::kAvx512) {
    run_avx512(kernel);
    return;
  }
#endif
  hash::run_on(path, [&](auto) { kernel(std::integral_constant<uint64_t, 32>()); });
}

// Does all of a pool on the calling thread, and allocates nothing.
void pool_alone(const PinionEmbeddingPool& pool, hash::VectorPath path);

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
