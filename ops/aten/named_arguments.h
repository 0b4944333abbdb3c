// A boxed call's arguments, by their names in the schema.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>

#include <string_view>

#include "ops/aten/boxed_tensors.h"

namespace pinion {

struct NamedArguments {
  const c10::FunctionSchema& schema;
  c10::ArrayRef<const c10::IValue> values;

  // None if this overload has no such argument.
  const c10::IValue& operator[](std::string_view name) const {
    static const c10::IValue kNone;
    const auto index = schema.argumentIndexWithName(name);
    return index && static_cast<size_t>(*index) < values.size() ? values[*index] : kNone;
  }

  // Undefined if it is not a tensor.
  [[nodiscard]] at::Tensor tensor(std::string_view name) const { return tensor_in((*this)[name]); }

  [[nodiscard]] bool is_true(std::string_view name) const {
    const c10::IValue& value = (*this)[name];
    return value.isBool() && value.toBool();
  }
};

inline bool is_mask(const at::Tensor& index) {
  return index.scalar_type() == at::kBool || index.scalar_type() == at::kByte;
}

}  // namespace pinion
