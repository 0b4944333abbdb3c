// Which id has which row, which ids wait for one, and which row is evicted next.
//
// An id is known here by its entry: the number that a hash table gave it. A table never reuses a
// number, so an id that leaves keeps a dead entry until the table is rebuilt from live_entries().
#pragma once

#include <pinion/driver.h>

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "allocator/pages.h"

namespace pinion::embedding {

inline constexpr int64_t kMaxRows = INT32_MAX;

struct Limits {
  int64_t min_count = 1;
  std::optional<int64_t> max_rows;
};

// No two threads may use it at once, unless both only call const members. Members that can fail
// do so before any change that shows.
class Roster {
 public:
  // Row i has entry i and the age ages[i], or 0. Waiting ids follow, the least recently seen first.
  explicit Roster(const Limits& limits, int64_t rows = 0, std::span<const int64_t> ages = {},
                  std::span<const int64_t> waiting_counts = {});

  [[nodiscard]] const Limits& limits() const { return limits_; }
  [[nodiscard]] int64_t rows() const { return rows_; }
  [[nodiscard]] int64_t waiting() const { return waiting_; }
  [[nodiscard]] int64_t entries() const { return direct_ ? rows_ : std::ssize(slots_); }
  // Whether each entry is its own row. Nothing is stored for the rows then.
  [[nodiscard]] bool is_direct() const { return direct_; }
  [[nodiscard]] uint64_t nbytes() const;

  // Replaces each entry, or -1, by its row or -1.
  void translate(std::span<int64_t> entries, const PinionThreads& threads) const;

  // Those of the rows, and then those of the waiting ids, in the constructor's order.
  void live_entries(int64_t* entries) const;
  void ages(int64_t* ages) const;
  void waiting_counts(int64_t* counts) const;

  // For a table that was rebuilt from live_entries(), with room for `capacity` entries.
  void renumber(int64_t capacity);

  // One training call. It changes nothing unless it is committed.
  class Call {
   public:
    // `rows` has the rows that the call found, or -1. It must outlive this, and may be empty if
    // the roster is direct.
    Call(Roster& roster, std::span<const int64_t> rows, const PinionThreads& threads);
    ~Call();
    Call(const Call&) = delete;
    Call& operator=(const Call&) = delete;

    // Decides on the distinct ids without a row. `entries` has their entries, or -1, and
    // `occurrences` an index into that for each occurrence. Returns false if they need more rows
    // than there may be.
    [[nodiscard]] bool admit(std::span<const int64_t> entries,
                             std::span<const int64_t> occurrences);

    // For each of those ids, its row or -1. Appended rows are given out before evicted ones.
    [[nodiscard]] std::vector<int64_t>& new_rows() { return new_rows_; }
    [[nodiscard]] std::vector<int64_t>& evicted() { return evicted_; }
    [[nodiscard]] int64_t appended() const { return appended_; }

    // Now every one of those ids has an entry.
    void commit(std::span<const int64_t> entries) noexcept;

   private:
    template <class Change>
    void change_ages(std::span<const int64_t> rows, const Change& change) noexcept;

    Roster& roster_;
    std::span<const int64_t> rows_;
    const PinionThreads& threads_;
    std::vector<int64_t> counts_;
    std::vector<int64_t> new_rows_;
    std::vector<int64_t> evicted_;
    std::vector<int64_t> left_waiting_;  // the most recently seen first
    int64_t appended_ = 0;
    bool committed_ = false;
  };

  struct Erasure {
    std::vector<int64_t> erased;  // sorted rows
    std::vector<int64_t> moved;   // the last rows that stay; moved[i] fills the gap erased[i]
  };

  // `entries` may have duplicates and -1.
  Erasure plan_erasure(std::span<const int64_t> entries);
  // Forgets the waiting ids among the entries too.
  void erase(std::span<const int64_t> entries, const Erasure& erasure) noexcept;

 private:
  // A slot is a row, kNoSlot, or kFirstWaiter minus a position in `waiters_`.
  static constexpr int32_t kNoSlot = -1;
  static constexpr int32_t kFirstWaiter = -2;
  // Marks the age of a row that the present call uses.
  static constexpr uint64_t kInUse = uint64_t{1} << 63U;

  struct Waiter {
    uint32_t entry;
    uint32_t count;  // 0 if the id has left, or has been seen again since
  };

  [[nodiscard]] bool needs_slots() const { return limits_.min_count > 1 || limits_.max_rows; }
  void number_in_order(int64_t capacity);
  void pack_waiters() noexcept;
  void make_room(int64_t entries, int64_t rows, int64_t waiters);
  void release(int64_t entry) noexcept;
  std::optional<int64_t> next_victim(const PinionThreads& threads);
  void list_victims(const PinionThreads& threads);

  Limits limits_;
  bool direct_ = true;
  int64_t rows_;
  HugeVector<int32_t> slots_;     // by entry
  HugeVector<uint32_t> entries_;  // by row

  // With max_rows: by row, the number of its last training call.
  HugeVector<uint64_t> ages_;
  uint64_t clock_ = 0;
  // Some of the rows that were oldest at `listed_at_`, the next victim last.
  HugeVector<uint32_t> victims_;
  uint64_t listed_at_ = 0;

  HugeVector<Waiter> waiters_;  // the least recently seen first
  uint64_t first_waiter_ = 0;   // all before it have left
  int64_t waiting_ = 0;
};

}  // namespace pinion::embedding
