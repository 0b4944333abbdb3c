// Finds the table of a C++ module's weight, as the class of a Python weight does.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>

#include "ops/embedding/table.h"

namespace pinion::embedding {

// Null for any other tensor.
std::shared_ptr<Table> table_of(const at::Tensor& weight);

}  // namespace pinion::embedding
