// Pools the rows that a table will have once it has admitted a call's ids, without changing it.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "ops/embedding/kernels.h"

namespace pinion::embedding {

struct Preview {
  PoolJob job;  // its rows are on the CPU, and kFirstNewRow - i stands for new_rows[i]
  at::Tensor new_rows{};

  static constexpr int64_t kFirstNewRow = -2;
};

// Gives the bits that pool() will give afterwards. Each `out` is contiguous.
void pool_previews(std::vector<Preview> previews);

}  // namespace pinion::embedding
