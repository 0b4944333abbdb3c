// C++ conveniences over PinionThreads. Not part of the binary interface.
#pragma once

#include <algorithm>
#include <cstdint>

#include "driver.h"

namespace pinion {

// Runs every task on the calling thread.
inline constexpr PinionThreads kCallingThread{
    .count = [] { return int32_t{1}; },
    .run =
        [](int32_t tasks, void (*task)(void*, int32_t), void* context) {
          for (int32_t i = 0; i < tasks; ++i) {
            task(context, i);
          }
        },
};

// [0, size) cut into nearly equal parts, one for each thread that has at least `grain` to do.
class Partition {
 public:
  Partition(const PinionThreads& threads, uint64_t size, uint64_t grain)
      : threads_(threads), size_(size) {
    if (const uint64_t most = size / grain; most > 1) {
      parts_ = static_cast<int32_t>(std::min(most, static_cast<uint64_t>(threads.count())));
    }
  }

  [[nodiscard]] int32_t parts() const { return parts_; }

  // Calls body(part, begin, end) for each part. The body must not throw.
  template <class Body>
  void run(const Body& body) const {
    auto task = [&](int32_t part) { body(part, edge(part), edge(part + 1)); };
    if (parts_ == 1) {
      task(0);
      return;
    }
    threads_.run(
        parts_, [](void* context, int32_t part) { (*static_cast<decltype(task)*>(context))(part); },
        &task);
  }

 private:
  [[nodiscard]] uint64_t edge(int32_t part) const {
    return size_ * static_cast<uint64_t>(part) / static_cast<uint64_t>(parts_);
  }

  PinionThreads threads_;
  uint64_t size_;
  int32_t parts_ = 1;
};

}  // namespace pinion
