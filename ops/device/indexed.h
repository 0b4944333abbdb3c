// The rows that an indexed operator touches.
#pragma once

#include <ATen/core/function_schema.h>

#include <optional>
#include <string_view>
#include <vector>

#include "backend/races/region.h"
#include "ops/aten/named_arguments.h"

namespace pinion {

struct Indexed {
  std::string_view argument;  // the tensor that is indexed
  // One index for each of its first dimensions, on the CPU. An undefined one takes all of it.
  std::vector<at::Tensor> (*indices)(const NamedArguments& call, const at::Tensor& tensor);
};

// Null for other operators.
const Indexed* indexed_by(const c10::FunctionSchema& schema);

struct Rows {
  bool none = false;
  std::optional<races::Footprint> footprint{};  // missing if all of the tensor must be assumed
};

// It reads the indices, so it waits for the device.
Rows rows_of(const Indexed& indexed, const NamedArguments& call, const at::Tensor& tensor);

}  // namespace pinion
