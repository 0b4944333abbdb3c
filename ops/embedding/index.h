// Maps each key straight to a row. Unlike in a hash::Table, a row can pass to another key.
//
// The buckets are on the device if that can search them. The key of each row is on the host, where
// admission needs it, and so are the buckets of strings, whose queries start there.
#pragma once

#include <ATen/core/Tensor.h>
#include <pinion/keys.h>

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "ops/hash/columns.h"
#include "ops/hash/table.h"

namespace pinion::embedding {

inline constexpr int64_t kMaxRows = INT32_MAX;

// All keys that it takes or returns, except a query's, are vectors on the CPU.
class Index {
 public:
  struct Spare {
    int64_t keys;
    int64_t text_bytes;
    int64_t max_rows;
  };

  // Key i gets row i. Throws c10::ValueError for a duplicate.
  Index(const Keys& keys, std::string kind, at::Device device, Spare spare = {0, 0, kMaxRows});
  // The same, with capacity for `added` and for at least `spare` more keys in all.
  static Index with_capacity(const Keys& keys, const std::string& kind, at::Device device,
                             const Keys& added, int64_t spare, int64_t max_rows = kMaxRows);

  [[nodiscard]] hash::KeyType type() const { return {kind_, table_.keys().items.scalar_type()}; }
  [[nodiscard]] at::Device device() const { return device_; }
  [[nodiscard]] int64_t rows() const { return rows_; }
  [[nodiscard]] int64_t capacity() const { return slots_; }
  [[nodiscard]] int64_t nbytes() const;
  // Whether it can take these, and then have so many rows. A removed key keeps its slot and its
  // text, so even an index of constant size fills up.
  [[nodiscard]] bool fits(const Keys& added, int64_t rows) const;

  // A vector of rows, with -1 for a key that has none. It is where the buckets are.
  [[nodiscard]] at::Tensor find(const hash::Query& query) const;
  // The same for a query of each index.
  static std::vector<at::Tensor> find_all(std::span<const Index* const> indices,
                                          std::vector<hash::Query> queries);
  [[nodiscard]] Keys keys(const at::Tensor& rows) const;
  // Those of all rows. Numbers are not copied.
  [[nodiscard]] Keys keys() const;

  struct Entries {
    Keys keys;
    at::Tensor rows;
  };
  // Whether change() can instead make room in its own memory, and then have this many slots.
  [[nodiscard]] bool can_rebuild(int64_t rows, int64_t slots) const;
  // `added` must fit, unless it can rebuild. Afterwards there are `rows` rows. If this throws, no
  // key has changed.
  void change(const Entries& removed, const Entries& added, int64_t rows);
  // A new index with that change, in which `added` need not fit, and with capacity for `spare`
  // more.
  [[nodiscard]] Index changed(const Entries& added, int64_t rows, int64_t spare,
                              int64_t max_rows) const;

 private:
  [[nodiscard]] std::vector<std::string_view> strings(const at::Tensor& rows) const;
  void update_buckets(const Entries& entries, bool adds, int64_t rows) const;

  std::string kind_;
  at::Device device_;
  // Row r's string is the table's row 2r + 1. The row before it is empty or unused, and only tells
  // where the string starts.
  hash::Table table_;
  int64_t rows_;
  int64_t slots_;
  int64_t taken_slots_;
  int64_t text_used_ = 0;
};

}  // namespace pinion::embedding
