// What the CPU's embedding kernels share.
#pragma once

#include <pinion/embedding_extension.h>

#include <algorithm>
#include <cstdint>
#include <type_traits>
#include <utility>

#include "backend/embedding/elements.h"
#include "backend/hash/shared_work.h"
#include "backend/hash/vector_path.h"

namespace pinion::embedding {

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
[[gnu::target("avx512f,avx512bw,avx512dq,avx512vl,bmi,bmi2,prfchw"),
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

// A row's width, which is kConstantWidth unless that is 0, and the size of the vectors for it.
template <uint64_t kConstantWidth, uint64_t kBytes>
struct RowShape {
  static constexpr uint64_t kWidth = kConstantWidth;
  static constexpr uint64_t kVectorBytes = kBytes;

  [[nodiscard]] uint64_t width() const { return kWidth != 0 ? kWidth : given_width; }

  uint64_t given_width;
};

// Calls kernel(shape) as run_vectorised() does. For float rows of the commonest widths, the loops
// over a row vanish.
template <class Element, class Kernel>
void run_on_rows(hash::VectorPath path, uint64_t width, const Kernel& kernel) {
  const auto run = [&]<uint64_t kWidth>(std::integral_constant<uint64_t, kWidth>) {
    run_vectorised(path,
                   [&](auto bytes) { kernel(RowShape<kWidth, decltype(bytes)::value>{width}); });
    return true;
  };
  if constexpr (std::is_same_v<Element, float>) {
    if ([&]<uint64_t... kWidths>(std::integer_sequence<uint64_t, kWidths...>) {
          return ((width == kWidths && run(std::integral_constant<uint64_t, kWidths>())) || ...);
        }(std::integer_sequence<uint64_t, 16, 32, 64, 128>())) {
      return;
    }
  }
  run(std::integral_constant<uint64_t, 0>());
}

inline constexpr uint64_t kMostPrefetched = 512;  // of each row

// How far ahead of their use the kernels ask for rows. A pool's repeat, so it must look further to
// have as many on their way.
inline constexpr uint64_t kBytesAhead = 4096;
inline constexpr uint64_t kBytesAheadOfPool = 3 * kBytesAhead;

inline uint64_t rows_in(uint64_t bytes, uint64_t row_bytes) {
  return bytes / std::clamp<uint64_t>(row_bytes, hash::kLineBytes, kMostPrefetched);
}

// The processor's own prefetcher takes over in a longer row.
template <bool kWrites = false>
void prefetch_row(const void* row, uint64_t bytes) {
  for (uint64_t byte = 0; byte < std::min(bytes, kMostPrefetched); byte += hash::kLineBytes) {
    __builtin_prefetch(static_cast<const char*>(row) + byte, kWrites ? 1 : 0);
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
