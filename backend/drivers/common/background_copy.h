// memcpy() for a thread that copies while others compute.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace pinion::drivers {

// From this size up, the source and the target together roughly fill a last-level cache.
inline constexpr size_t kUncachedCopyBytes = size_t{16} << 20U;

// A large copy bypasses the caches, so that it does not evict the other threads' data. The C
// library does so only above a threshold that it guesses, which on VMs can be 240 MiB.
inline void background_copy(void* to, const void* from, size_t bytes) {
  auto* target = static_cast<char*>(to);
  const auto* source = static_cast<const char*>(from);
  size_t done = 0;
#ifdef __SSE2__
  if (bytes >= kUncachedCopyBytes) {
    constexpr size_t kLine = 64;
    constexpr size_t kAhead = 1024;
    done = -reinterpret_cast<uintptr_t>(to) % kLine;
    std::memcpy(target, source, done);
    for (; done + kAhead < bytes; done += kLine) {
      _mm_prefetch(source + done + kAhead, _MM_HINT_NTA);
      for (size_t at = done; at < done + kLine; at += sizeof(__m128i)) {
        _mm_stream_si128(reinterpret_cast<__m128i*>(target + at),
                         _mm_loadu_si128(reinterpret_cast<const __m128i*>(source + at)));
      }
    }
    _mm_sfence();
  }
#endif
  if (done < bytes) {
    std::memcpy(target + done, source + done, bytes - done);
  }
}

}  // namespace pinion::drivers
