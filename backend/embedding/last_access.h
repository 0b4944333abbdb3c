// The eviction policy: the step at which each row was last used, and which rows go first.
#pragma once

#include <pinion/driver.h>

#include <algorithm>
#include <cstdint>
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

// No two threads may use it at once, unless both only call const members.
class LastAccess {
 public:
  explicit LastAccess(std::span<const int64_t> steps);

  [[nodiscard]] std::span<const int64_t> steps() const { return steps_; }
  [[nodiscard]] uint64_t nbytes() const;

  void reserve(uint64_t rows, uint64_t limit) { reserve_rows(steps_, rows, limit); }
  void compact(std::span<const int64_t> gaps, std::span<const int64_t> moved,
               uint64_t rows) noexcept;

  // One training call. Unless it is committed, the destructor undoes it.
  class Step {
   public:
    // `rows` are those that the call uses, or -1.
    Step(LastAccess& access, std::span<const int64_t> rows, const PinionThreads& threads);
    ~Step();
    Step(const Step&) = delete;
    Step& operator=(const Step&) = delete;

    // Takes the least recently used row, and of equals the lowest. -1 if the call uses them all.
    int64_t evict();
    // The rows up to this number, which must have been reserved, are new and used by the call.
    void commit(uint64_t rows) noexcept;

   private:
    void list_victims();

    LastAccess& access_;
    const int64_t now_;
    std::vector<std::vector<std::pair<int64_t, int64_t>>> earlier_;  // by thread: rows and steps
  };

 private:
  HugeVector<int64_t> steps_;
  int64_t clock_;
  // Some of the rows that were oldest at `listed_at_`, the next victim last.
  HugeVector<uint32_t> victims_;
  int64_t listed_at_ = 0;
};

}  // namespace pinion::embedding
