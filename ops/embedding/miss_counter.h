#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <atomic>
#include <cstdint>
#include <utility>
#include <vector>

#include "backend/runtime/table_locks.h"
#include "ops/embedding/vectors.h"
#include "ops/hash/launch.h"

namespace pinion::embedding {

// Counts the rows that are -1. A GPU's counts are read only now and then, as each read is a wait.
class MissCounter {
 public:
  void add(int64_t misses) { total_ += misses; }

  void add(const at::Tensor& rows) {
    constexpr size_t kMostUnread = 256;
    if (hash::working_device(rows.device()).is_cpu()) {
      add(count_misses(span_of(rows.cpu())));
      return;
    }
    Count count(rows.lt(0).sum(),
                c10::impl::VirtualGuardImpl(rows.device().type()).getStream(rows.device()));
    std::unique_lock lock(fork_safe_mutex());
    unread_.push_back(std::move(count));
    if (unread_.size() >= kMostUnread) {
      lock.unlock();
      (void)total();
    }
  }

  [[nodiscard]] int64_t total() {
    std::unique_lock lock(fork_safe_mutex());
    const std::vector<Count> counts = std::exchange(unread_, {});
    lock.unlock();
    for (const auto& [count, stream] : counts) {
      stream.synchronize();
      add(count.item<int64_t>());
    }
    return total_;
  }

 private:
  using Count = std::pair<at::Tensor, c10::Stream>;

  std::atomic<int64_t> total_ = 0;
  std::vector<Count> unread_;  // fork_safe_mutex() guards it
};

}  // namespace pinion::embedding
