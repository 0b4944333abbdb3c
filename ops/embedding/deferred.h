// The gradients that backward passes leave for a fused optimizer, which sums them as it steps.
#pragma once

#include <ATen/core/Tensor.h>

#include <atomic>
#include <memory>
#include <vector>

#include "backend/runtime/internal_api.h"
#include "ops/embedding/gradients.h"
#include "ops/embedding/history.h"

namespace pinion::embedding {

// Keeps a result's gradient until the step, although whoever else has it may write to it by then.
class KeptGradient {
 public:
  // With `is_private`, nobody else has it.
  KeptGradient(const at::Tensor& gradient, bool is_private);

  // Returns a matrix that nobody else can change. Call it at the end of the backward pass: by then,
  // only a gradient that the caller gave is still shared.
  [[nodiscard]] at::Tensor secure() const;

 private:
  at::Tensor gradient_;
  bool is_own_;
  int64_t writes_;
};

struct DeferredGradient {
  LookupGradient lookup;
  Moment since;  // whose rows it has
  bool sparse;   // as its module is

  // With the rows as they are numbered now. The caller has a read guard.
  [[nodiscard]] LookupGradient followed(const History& history) const;
};

// Makes one gradient of each table's, which adds their sums in order. No table's list is empty.
std::vector<LookupGradient> merged(std::vector<std::vector<LookupGradient>> by_table);

// Any member may be called from any thread.
class DeferredGradients {
 public:
  // Backward passes defer for as long as `optimizer` lives. It may be null.
  PINION_INTERNAL void set_optimizer(const std::shared_ptr<void>& optimizer);
  [[nodiscard]] bool has_optimizer() const;

  [[nodiscard]] size_t size() const { return size_; }
  void add(std::vector<DeferredGradient> gradients);
  PINION_INTERNAL std::vector<DeferredGradient> take();

 private:
  std::atomic<size_t> size_ = 0;
  // fork_safe_mutex() guards these.
  std::weak_ptr<void> optimizer_;
  std::vector<DeferredGradient> gradients_;
};

}  // namespace pinion::embedding
