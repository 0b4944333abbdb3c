// When and how often each row was used, and so which rows are evicted first and which expire.
#pragma once

#include <pinion/driver.h>

#include <algorithm>
#include <cstdint>
#include <deque>
#include <map>
#include <span>
#include <utility>
#include <vector>

#include "allocator/pages.h"

namespace pinion::embedding {

// Grows by a quarter, as spare capacity counts against the memory for each id.
template <class T>
void reserve_rows(HugeVector<T>& column, uint64_t rows, uint64_t limit) {
  if (rows > column.capacity()) {
    column.reserve(std::max(rows, std::min(column.size() + (column.size() / 4), limit)));
  }
}

// Copies row moved[i] to gaps[i], and keeps the first `rows`.
template <class T>
void compact_rows(HugeVector<T>& column, std::span<const int64_t> gaps,
                  std::span<const int64_t> moved, uint64_t rows) noexcept {
  for (size_t i = 0; i < moved.size(); ++i) {
    column[gaps[i]] = column[moved[i]];
  }
  column.resize(rows);
  if (rows < column.capacity() / 2) {
    column.shrink_to_fit();  // keeps the old memory if it gets no new
  }
}

// A row's score is its count, and below that the tick of its last use. The lowest score is evicted
// first, and of equals the lowest row. A tick is the number of a training call, and below that the
// number of an update() since. Checkpoints hold scores.
inline constexpr int64_t kTicksPerCall = 1024;
inline constexpr int64_t kOneUse = uint64_t{kTicksPerCall} << 40U;
inline constexpr int64_t kMostUses = 4095;
inline constexpr int64_t kHighestScore = ((kMostUses + 1) * kOneUse) - 1;

// Counts are halved whenever calls have had this many ids for each row of the limit.
inline constexpr int64_t kIdsPerHalving = 10;

struct Clock {
  int64_t tick = 0;
  int64_t ids_since_halving = 0;
  // In order, the numbers that no call has had, as a run of updates has carried over into them.
  std::vector<int64_t> carries{};
};

// Rows that are yet to get a call's tick as their score. A row may be -1.
struct Stamp {
  int64_t* scores = nullptr;
  std::span<const int64_t> rows;
  int64_t tick = 0;
};

// Every training step pays for this, so all of a call's tables share the threads.
void apply_stamps(std::span<const Stamp> stamps, const PinionThreads& threads);

// No two threads may use it at once, unless both only call const members.
class Usage {
 public:
  // Without `counts_uses`, every count is 0.
  Usage(std::span<const int64_t> scores, Clock clock, bool counts_uses);

  [[nodiscard]] std::span<const int64_t> scores() const { return scores_; }
  [[nodiscard]] const Clock& clock() const { return clock_; }
  [[nodiscard]] uint64_t nbytes() const;
  // The rows that none of so many last training calls has used, nor an update() since.
  [[nodiscard]] std::vector<int64_t> idle_rows(int64_t calls) const;

  void reserve(uint64_t rows, uint64_t limit) { reserve_rows(scores_, rows, limit); }
  void compact(std::span<const int64_t> gaps, std::span<const int64_t> moved,
               uint64_t rows) noexcept;

  // One training call or update(). Unless it is committed, the destructor undoes it.
  class Step {
   public:
    // `rows` are those that the call uses, or -1. The caller writes the new ids' rows there after
    // the last evict(), and before commit(). Each stands for its `uses`, unless those are empty.
    Step(Usage& usage, std::span<const int64_t> rows, std::span<const int64_t> uses,
         bool is_training, const PinionThreads& threads);
    ~Step();
    Step(const Step&) = delete;
    Step& operator=(const Step&) = delete;

    // Takes the row with the lowest score. -1 if the call uses them all.
    int64_t evict();
    // The rows up to this number, which must have been reserved, are new. Apply the result
    // before the next use.
    [[nodiscard]] Stamp commit(uint64_t rows, int64_t max_rows) noexcept;

   private:
    [[nodiscard]] bool carries() const { return !is_training_ && now_ % kTicksPerCall == 0; }
    void mark();
    void count_uses();
    void list_victims();

    Usage& usage_;
    const std::span<const int64_t> rows_;
    const std::span<const int64_t> uses_;
    const PinionThreads threads_;
    const bool is_training_;
    const int64_t now_;
    std::vector<std::vector<std::pair<int64_t, int64_t>>> earlier_;  // by thread: rows and scores
  };

 private:
  void forget_victims() noexcept;

  HugeVector<int64_t> scores_;
  Clock clock_;
  bool counts_uses_;
  // By count, and then in order of eviction: all rows whose scores are below `bound_`, some that
  // have that score, and some that have been used since they were listed.
  std::map<int64_t, std::deque<uint32_t>> victims_;
  uint64_t victim_count_ = 0;
  int64_t bound_ = -1;
};

}  // namespace pinion::embedding
