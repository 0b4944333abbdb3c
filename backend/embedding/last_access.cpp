#include "backend/embedding/last_access.h"

#include <pinion/threads.hpp>

#include <array>
#include <atomic>
#include <numeric>

#include "backend/embedding/cpu_kernels.h"
#include "backend/embedding/cpu_parts.h"

namespace pinion::embedding {

LastAccess::LastAccess(std::span<const int64_t> steps)
    : steps_(steps.begin(), steps.end()), clock_(steps.empty() ? 0 : std::ranges::max(steps)) {}

uint64_t LastAccess::nbytes() const {
  return (steps_.capacity() * sizeof(int64_t)) + (victims_.capacity() * sizeof(uint32_t));
}

void LastAccess::compact(std::span<const int64_t> gaps, std::span<const int64_t> moved,
                         uint64_t rows) noexcept {
  compact_rows(steps_, gaps, moved, rows);
  victims_ = HugeVector<uint32_t>();
}

LastAccess::Step::Step(LastAccess& access, std::span<const int64_t> rows,
                       const PinionThreads& threads)
    : access_(access), now_(access.clock_ + 1) {
  constexpr uint64_t kRowsPerThread = 4096;
  constexpr uint64_t kAhead = 96;
  const Partition parts(threads, rows.size(), kRowsPerThread);
  earlier_.resize(parts.parts() + 1);  // the last is for the victims
  for (auto& earlier : std::span(earlier_).first(parts.parts())) {
    earlier.reserve((rows.size() / parts.parts()) + 1);
  }
  parts.run([&, rows, steps = access.steps_.data()](int32_t part, uint64_t begin, uint64_t end) {
    auto earlier = std::move(earlier_[part]);  // the threads' vectors share a cache line
    for (uint64_t i = begin; i < end; ++i) {
      __builtin_prefetch(steps + std::max<int64_t>(rows[std::min(i + kAhead, end - 1)], 0));
      if (rows[i] >= 0) {
        // Threads meet at a popular row. Writing it only once keeps it in all their caches.
        const std::atomic_ref step(steps[rows[i]]);
        if (const int64_t old = step.load(std::memory_order_relaxed); old != now_) {
          earlier.emplace_back(rows[i], old);
          step.store(now_, std::memory_order_relaxed);
        }
      }
    }
    earlier_[part] = std::move(earlier);
  });
}

LastAccess::Step::~Step() {
  if (access_.clock_ != now_) {
    for (const auto& earlier : earlier_) {
      for (const auto& [row, step] : earlier) {
        access_.steps_[row] = step;
      }
    }
    access_.victims_.clear();
  }
}

int64_t LastAccess::Step::evict() {
  auto& victims = access_.victims_;
  for (;; victims.pop_back()) {
    if (victims.empty()) {
      list_victims();
    }
    if (victims.empty()) {
      return -1;
    }
    int64_t* steps = access_.steps_.data();
    __builtin_prefetch(steps + victims[victims.size() - std::min<size_t>(victims.size(), 64)]);
    if (const int64_t row = victims.back(); steps[row] <= access_.listed_at_) {  // not used since
      earlier_.back().emplace_back(row, steps[row]);
      steps[row] = now_;
      return row;
    }
  }
}

void LastAccess::Step::commit(uint64_t rows) noexcept {
  access_.steps_.resize(rows, now_);
  access_.clock_ = now_;
}

// Lists about an eighth of the rows, so that the scan costs each victim a constant. The sample
// decides only how long the list is, and not its order.
void LastAccess::Step::list_victims() {
  constexpr int64_t kSamples = 1024;
  constexpr int64_t kShare = 8;
  const std::span steps = access_.steps();
  const int64_t rows = std::ssize(steps);
  int64_t oldest = now_;
  run_vectorised(best_vector_path(), [&](auto) {
    oldest = std::accumulate(steps.begin(), steps.end(), now_,
                             [](int64_t a, int64_t b) { return std::min(a, b); });
  });
  if (oldest == now_) {
    return;
  }
  std::vector<int64_t> sample{oldest};
  for (int64_t row = 0; row < rows; row += 1 + (rows / kSamples)) {
    sample.push_back(std::min(steps[row], access_.clock_));
  }
  const auto quantile = sample.begin() + (std::ssize(sample) / kShare);
  std::ranges::nth_element(sample, quantile);
  const int64_t last = std::min(*quantile, oldest + UINT32_MAX);

  // Whether a row is old is unpredictable, so each is written, and is kept only if it is.
  HugeVector<uint64_t> items;
  items.reserve(rows / (kShare - 2));
  std::array<uint64_t, 1024> block;
  for (int64_t row = 0, ties = 1 + (rows / kShare); row < rows;) {
    size_t kept = 0;
    const int64_t bound = last + (ties > 0 ? 1 : 0);
    for (const int64_t end = std::min(row + std::ssize(block), rows); row < end; ++row) {
      block[kept] = static_cast<uint64_t>(steps[row] - oldest) << 32U | static_cast<uint64_t>(row);
      kept += steps[row] < bound ? 1 : 0;
      ties -= steps[row] == last ? 1 : 0;
    }
    items.insert(items.end(), block.begin(), block.begin() + kept);
  }
  HugeVector<uint64_t> spare(items.size());
  const std::span sorted = sort_by_high_half(items, spare, last - oldest + 1);
  access_.victims_ = HugeVector<uint32_t>(sorted.rbegin(), sorted.rend());
  access_.listed_at_ = access_.clock_;
}

}  // namespace pinion::embedding
