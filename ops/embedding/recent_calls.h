// Lets activation checkpointing repeat a training call exactly, although ids have come and gone.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <deque>
#include <utility>
#include <vector>

#include "ops/embedding/history.h"

namespace pinion::embedding {

// A repeat does not say which call it repeats, so a call is known by a checksum of its rows.
class RecentCalls {
 public:
  static constexpr size_t kRemembered = 1024;
  using Hidden = std::vector<std::pair<int64_t, int64_t>>;

  // Rows are vectors on the CPU. The caller excludes all other calls.
  // `hidden` has the positions that got no row although their ids have one now, with those rows.
  void add(const at::Tensor& rows, const Hidden& hidden, const History& history);
  // Takes the rows that the repeat has found, and hides those that were admitted after its call.
  // Returns false if no recent call had such rows. Several threads may call this at once.
  bool restore(const at::Tensor& found, const History& history);

 private:
  struct Call {
    uint64_t checksum;
    int64_t admissions;
    int repeated_in;  // the last backward pass that did; fork_safe_mutex() guards it
    Hidden hidden;
  };

  std::deque<Call> calls_;  // the latest first
};

}  // namespace pinion::embedding
