// The ids that wait for admission, and how often each has occurred.
#pragma once

#include <ATen/core/Tensor.h>
#include <pinion/keys.h>

#include <cstdint>
#include <string>
#include <utility>

#include "allocator/pages.h"
#include "ops/embedding/index.h"

namespace pinion::embedding {

// An id that is seen again moves to a new last row of the index, so the rows are in order of last
// access. Keys are vectors on the CPU, and distinct.
class Candidates {
 public:
  // The least recently seen first.
  Candidates(const Keys& keys, const at::Tensor& counts, const std::string& kind);

  [[nodiscard]] int64_t size() const { return size_; }
  [[nodiscard]] int64_t nbytes() const;
  // As the constructor takes them.
  [[nodiscard]] std::pair<Keys, at::Tensor> contents() const;

  // For each id its place, or -1. A place is valid until reserve() or replace().
  [[nodiscard]] at::Tensor find(const hash::Query& ids) const { return index_.find(ids); }
  [[nodiscard]] int64_t count_at(int64_t place) const { return place < 0 ? 0 : counts_[place]; }

  void reserve(const Keys& added);
  // Forgets the ids at `places`, which may repeat. Then adds reserved ids as the most recently
  // seen, and forgets the least recently seen until at most `limit` remain.
  void replace(const at::Tensor& places, const Keys& added, const at::Tensor& counts,
               int64_t limit);

 private:
  Index index_;
  HugeVector<uint32_t> counts_;  // 0 where the id has left
  int64_t first_ = 0;            // all before it have left
  int64_t size_;
};

}  // namespace pinion::embedding
