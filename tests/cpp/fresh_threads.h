// Threads for the CPU's kernels in tests without PyTorch. Each task gets a new one.
#pragma once

#include <pinion/threads.hpp>

#include <cstdint>
#include <thread>
#include <vector>

namespace pinion {

template <int32_t Count>
constexpr PinionThreads fresh_threads() {
  return {
      .count = [] { return Count; },
      .run =
          [](int32_t tasks, void (*task)(void*, int32_t), void* context) {
            std::vector<std::jthread> threads;
            threads.reserve(tasks);
            for (int32_t index = 0; index < tasks; ++index) {
              threads.emplace_back(task, context, index);
            }
          },
  };
}

}  // namespace pinion
