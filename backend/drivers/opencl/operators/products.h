// Batches of matrix products: result = alpha * a * b + beta * addend. The tensors have rank 3.
#pragma once

#include "call.h"

namespace pinion::drivers::opencl::operators {

struct Product {
  PinionTensor result;
  PinionTensor a;
  PinionTensor b;
  float alpha = 1;
  float beta = 0;  // if it is 0, `addend` is not read
  PinionTensor addend{};
};

void multiply_with_clblast(const Call& call, const Product& product);

}  // namespace pinion::drivers::opencl::operators
