// The tensors inside the arguments and results of a boxed call.
#pragma once

#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>
#include <ATen/core/jit_type.h>

#include <algorithm>
#include <span>
#include <utility>

namespace pinion {

// An optional tensor that is left out may be None, or undefined.
inline at::Tensor tensor_in(const c10::IValue& value) {
  return value.isTensor() ? value.toTensor() : at::Tensor();
}

// A list of tensors, of optional tensors, or of lists of tensors.
inline bool is_tensor_list(const c10::IValue& value) {
  if (!value.isList()) {
    return false;
  }
  const auto elements = value.toListRef();
  return value.isTensorList() || value.isOptionalTensorList() ||
         (!elements.empty() && elements[0].isTensorList());
}

// Schemas do not mark the outputs of collectives, nor always batch norm's running statistics.
inline bool is_written(const c10::FunctionSchema& schema, const c10::Argument& argument) {
  if (schema.name().starts_with("c10d::")) {
    return !argument.name().starts_with("input") && schema.name() != "c10d::send";
  }
  return (argument.alias_info() != nullptr && argument.alias_info()->isWrite()) ||
         argument.name().starts_with("running_");
}

// Whether the call changes in place only the elements of `self` that another argument selects.
inline bool patches_self(const c10::FunctionSchema& schema, std::span<const c10::IValue> values) {
  if (!schema.name().ends_with('_')) {
    return false;
  }
  for (size_t i = 1; i < values.size(); ++i) {
    const std::string& name = schema.arguments()[i].name();
    if (name == "index" || name == "indices" || name == "mask" ||
        (values[i].isTensor() && values[i].toTensor().is_sparse())) {
      return true;
    }
  }
  return false;
}

// Whether each defined tensor in the values passes the test.
template <class Test>
bool all_tensors(std::span<const c10::IValue> values, const Test& test) {
  return std::ranges::all_of(values, [&](const c10::IValue& value) {
    if (value.isTensor()) {
      return !value.toTensor().defined() || test(value.toTensor());
    }
    return !is_tensor_list(value) ||
           all_tensors({value.toListRef().data(), value.toListRef().size()}, test);
  });
}

// Copies each tensor of `from` to its counterpart in `to`, unless the two are one.
inline void copy_tensors(const c10::IValue& to, const c10::IValue& from) {
  if (from.isTensor() && !from.toTensor().is_same(to.toTensor())) {
    to.toTensor().copy_(from.toTensor());
  }
  for (size_t i = 0; from.isTensorList() && i < from.toListRef().size(); ++i) {
    copy_tensors(to.toListRef()[i], from.toListRef()[i]);
  }
}

// Replaces each defined tensor in the value. A list is rebuilt, as the caller may still hold it.
template <class Replace>
void replace_tensors(c10::IValue& value, const Replace& replace) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) {
      value = replace(value.toTensor());
    }
  } else if (is_tensor_list(value)) {
    const c10::impl::GenericList list = std::move(value).toList();
    c10::impl::GenericList rebuilt(list.elementType());
    rebuilt.reserve(list.size());
    for (size_t i = 0; i < list.size(); ++i) {
      // Moving out of a list that only we hold lets `replace` see that a result is unshared.
      c10::IValue element = list.use_count() == 1 ? list.extract(i) : list.get(i);
      replace_tensors(element, replace);
      rebuilt.push_back(std::move(element));
    }
    value = rebuilt;
  }
}

}  // namespace pinion
