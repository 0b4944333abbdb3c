// Compiles a CPU kernel once for each instruction set, and chooses between them at run time.
#pragma once

#include <cstdint>

#include "backend/hash/probe.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace pinion::hash {

// Only the embedding kernels have a use for AVX-512. All others then take the AVX2 path.
enum class VectorPath : uint8_t { kPortable, kAvx2, kAvx512 };

inline VectorPath best_vector_path() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi") &&
      __builtin_cpu_supports("bmi2")) {
    const bool is_wide = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    return is_wide ? VectorPath::kAvx512 : VectorPath::kAvx2;
  }
#endif
  return VectorPath::kPortable;
}

// A matcher implements slots_with() for one instruction set.
struct PortableMatcher {
  static uint32_t match(const Bucket& bucket, uint64_t key) { return slots_with(bucket, key); }
};

template <class Kernel>
[[gnu::flatten]] void run_portable(const Kernel& kernel) {
  kernel(PortableMatcher{});
}

#ifdef __x86_64__
struct Avx2Matcher {
  [[gnu::target("avx2,bmi,bmi2")]] static uint32_t match(const Bucket& bucket, uint64_t key) {
    const __m256i wanted = _mm256_set1_epi64x(static_cast<int64_t>(key));
    const auto* first_four = reinterpret_cast<const __m256i*>(bucket.keys);
    const auto* last_four = reinterpret_cast<const __m256i*>(bucket.keys + 1);
    const __m256i first = _mm256_cmpeq_epi64(_mm256_loadu_si256(first_four), wanted);
    const __m256i last = _mm256_cmpeq_epi64(_mm256_loadu_si256(last_four), wanted);
    return static_cast<uint32_t>(_mm256_movemask_pd(_mm256_castsi256_pd(first))) |
           static_cast<uint32_t>(_mm256_movemask_pd(_mm256_castsi256_pd(last))) << 1U;
  }
};

// Attributes, not a file built with -mavx2: that would let the linker pick an AVX2 copy of an
// inline function for portable callers too.
template <class Kernel>
[[gnu::target("avx2,bmi,bmi2"), gnu::flatten]] void run_avx2(const Kernel& kernel) {
  kernel(Avx2Matcher{});
}
#endif

// Calls kernel(matcher), with all that it calls inlined and compiled for `path`.
template <class Kernel>
void run_on([[maybe_unused]] VectorPath path, const Kernel& kernel) {
#ifdef __x86_64__
  if (path >= VectorPath::kAvx2) {
    run_avx2(kernel);
    return;
  }
#endif
  run_portable(kernel);
}

}  // namespace pinion::hash
