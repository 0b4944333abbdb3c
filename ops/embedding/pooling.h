// pool() under autograd.
#pragma once

#include <ATen/core/Tensor.h>
#include <pinion/keys.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "backend/runtime/use_lock.h"
#include "backend/torch/compat.h"
#include "ops/embedding/kernels.h"

namespace pinion::embedding {

// The rows of the forward passes that await their backward pass. A RowChange renumbers them, so
// that each gradient still reaches its own id. Any thread may use it.
class PendingRows {
 public:
  void add(const at::Tensor& rows, std::optional<Keys> ids);
  [[nodiscard]] std::vector<at::Tensor> rows() const;
  // A copy of those of the latest pass that had these ids; undefined if there is none.
  [[nodiscard]] at::Tensor rows_of(const Keys& ids) const;

 private:
  struct Pass {
    compat::WeakTensor rows;
    std::optional<Keys> ids;  // on the CPU
  };

  [[nodiscard]] std::vector<Pass> passes() const;

  std::vector<Pass> passes_;  // fork_safe_mutex() guards it
};

// The backward pass reads `rows` and the weight's size as they are then. It holds the lock of the
// embedding `core_id` until the gradient has reached the weight.
at::Tensor pool_with_gradient(const at::Tensor& weight, const at::Tensor& rows, const Bags& bags,
                              bool sparse, int64_t core_id);

// These two use only PyTorch's operators, and so can be traced and differentiated.

// The sum of each bag of a matrix that has a row for each position.
at::Tensor weighted_sums(const at::Tensor& found, const at::Tensor& rows, const Bags& bags);
// The gradient of each position's row, from that of pool()'s result.
at::Tensor spread_gradient(const at::Tensor& gradient, const at::Tensor& rows, const Bags& bags);

}  // namespace pinion::embedding
