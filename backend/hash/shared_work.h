// Shares the items of several jobs among threads, so that one large job and many small ones both
// use them all.
#pragma once

#include <pinion/threads.hpp>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace pinion {

class SharedWork {
 public:
  struct Size {
    uint64_t items;
    uint64_t cost = 1;  // of each item
  };

  // One thread's items of one job.
  struct Piece {
    size_t job;
    uint64_t begin;
    uint64_t end;
    int32_t part;  // the thread's number
  };

  // size_of(job) gives a Size. A thread gets items that cost at least `grain`.
  template <class Jobs, class SizeOf>
  SharedWork(const PinionThreads& threads, const Jobs& jobs, uint64_t grain, const SizeOf& size_of)
      : partition_(threads, add_up(jobs, size_of), grain) {}

  [[nodiscard]] int32_t parts() const { return partition_.parts(); }

  // Calls body(piece) for each piece that has items. The body must not throw.
  template <class Body>
  void run(const Body& body) const {
    partition_.run([&](int32_t part, uint64_t begin, uint64_t end) {
      for (uint64_t job = 0, start = 0; job < sizes_.size() && start < end; ++job) {
        const Size size = sizes_[job];
        const auto item_at = [&](uint64_t edge) {
          return std::min((std::max(edge, start) - start + size.cost - 1) / size.cost, size.items);
        };
        if (item_at(begin) < item_at(end)) {
          body(Piece{job, item_at(begin), item_at(end), part});
        }
        start += size.items * size.cost;
      }
    });
  }

 private:
  template <class Jobs, class SizeOf>
  uint64_t add_up(const Jobs& jobs, const SizeOf& size_of) {
    uint64_t total = 0;
    sizes_.reserve(jobs.size());
    for (const auto& job : jobs) {
      const Size size = sizes_.emplace_back(size_of(job));
      total += size.items * size.cost;
    }
    return total;
  }

  std::vector<Size> sizes_;
  Partition partition_;
};

}  // namespace pinion
