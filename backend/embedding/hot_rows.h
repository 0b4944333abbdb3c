// Which of a table's rows a cache holds, and in which slots.
//
// Every row has a count of its recent uses, whether it is cached or not. A row displaces the least
// used one only if it has been used more, and more than once, so a pass over cold rows displaces
// nothing. Counts are halved when repeated misses show that the hot rows may have changed.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "allocator/pages.h"

namespace pinion::embedding {

class HotRows {
 public:
  static constexpr uint64_t kMaxSlots = INT32_MAX;
  static constexpr int64_t kAbsent = -1;

  HotRows(uint64_t row_count, uint64_t slot_count);

  // Writes each row's slot. A negative row is absent.
  void find(std::span<const int64_t> rows, std::span<int64_t> slots) const;

  // Together these count one batch, in which each row counts once. The second takes the distinct
  // rows that were absent, and writes the slot that each now has.
  void count_hits(std::span<const int64_t> slots);
  void admit(std::span<const int64_t> rows, std::span<int64_t> slots);

  // Frees the slots of those rows that have one. They keep their counts. Neither throws.
  void evict(std::span<const int64_t> rows);
  void evict_all();

 private:
  static constexpr uint32_t kMaxCount = 15;
  static constexpr uint32_t kNone = UINT32_MAX;

  struct Slot {
    uint32_t row = kNone;
    uint32_t next = kNone;  // in its list
    uint16_t batch = 0;     // the last that counted it
    uint8_t count = 0;
  };

  [[nodiscard]] uint32_t count_of_absent(uint64_t row) const;
  void set_absent(uint64_t row, uint32_t count);
  void vacate(uint32_t slot);
  void push(uint32_t slot);
  uint32_t take_slot_for(uint32_t count);
  void halve_counts();

  // For each row, its slot with the top bit set, or else its count and the era of that.
  HugeVector<uint32_t> states_;
  HugeVector<Slot> slots_;
  // Each slot below `used_` is in the list of a count that it once had. Hits and evict() do not
  // move it: take_slot_for() does, when it comes by.
  std::array<uint32_t, kMaxCount + 1> lists_{};
  std::vector<uint32_t> evicted_;  // and not yet used again
  uint32_t used_ = 0;              // slots from this one on have never had a row
  uint32_t era_ = 0;
  uint16_t batch_ = 0;
  uint64_t repeated_misses_ = 0;  // in this era
};

}  // namespace pinion::embedding
