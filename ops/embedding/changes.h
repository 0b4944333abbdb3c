// What has changed in a table since one publisher last read it.
//
// A row has changed if its hash has. Every row is hashed each time, because a write need not leave
// any other trace: a C++ extension or a CUDA graph may have the weight's address.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "allocator/pages.h"
#include "ops/embedding/history.h"
#include "ops/embedding/index.h"

namespace pinion::embedding {

// None is 0.
HugeVector<uint64_t> hashes_of_rows(const at::Tensor& weight);

// Members need the table's exclusive lock.
class Changes {
 public:
  // Call these before and after rows lose their ids. The first alone does no harm.
  void note_leaving(const Index& index, std::span<const int64_t> rows);
  void follow(const Moves& moves, int64_t rows) noexcept;
  // The table has other ids now, and must be published whole.
  void lose_track() noexcept { is_lost_ = true; }
  [[nodiscard]] bool is_lost() const { return is_lost_; }

  // The rows that are new or have changed, given the present hashes.
  [[nodiscard]] std::vector<int64_t> changed(std::span<const uint64_t> hashes) const;
  // The ids that were published, and that the table lacks now. Their type must not have changed.
  [[nodiscard]] Keys removed(const Index& index) const;
  // The table has been published as it is now.
  void accept(HugeVector<uint64_t> hashes) noexcept;

 private:
  HugeVector<uint64_t> hashes_;     // by row, as published; 0 or beyond the end if its id was not
  std::string left_bytes_;          // of published ids that have left: numbers, or text
  std::vector<int64_t> left_ends_;  // of each of them
  bool is_lost_ = true;
};

}  // namespace pinion::embedding
