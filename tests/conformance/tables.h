// Hash tables on the host, for a device to read or change, and to read what it wrote.
#pragma once

#include <cstdint>
#include <vector>

#include "backend/hash/layout.h"
#include "tests/conformance/subject.h"

namespace pinion::conformance {

using Words = std::vector<uint64_t>;
using Rows = std::vector<int64_t>;

inline constexpr uint64_t kTableSeed = 0xA5F152AB6E0C4D37;
inline constexpr size_t kKeyCount = 20001;

// kKeyCount distinct keys. They include the extremes, some that differ in their high half only, and
// a run that wraps round the end of any table.
Words awkward_keys();

struct Table {
  // Key i has row i.
  Table(uint64_t capacity, const Words& keys);

  [[nodiscard]] uint64_t bucket_count() const { return hash::bucket_count_for(capacity); }
  [[nodiscard]] const hash::Header& header() const;
  [[nodiscard]] const char* audit() const;
  [[nodiscard]] uint64_t taken_slots() const;
  // The rows of the live slots that a probe for the word finds, sorted.
  [[nodiscard]] Rows rows_of(uint64_t word) const;
  // The row of each word: -1 if it has none, and -2 if it has several.
  [[nodiscard]] Rows find(const Words& words) const;

  // The rows ascend.
  void append(const Words& keys, const Rows& rows);
  void erase(const Words& keys, const Rows& rows);

  uint64_t capacity;
  Bytes lines;
};

}  // namespace pinion::conformance
