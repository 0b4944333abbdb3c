// The ids and bags of a call, as Python passes them.
#pragma once

#include <tuple>
#include <variant>

#include "ops/embedding/bags.h"
#include "ops/hash/columns.h"
#include "python_ext/bindings.h"

namespace pinion::python {

using embedding::BagInput;

using GivenIds = std::variant<at::Tensor, hash::Column>;
// The fields of BagInput.
using GivenBags = std::tuple<MaybeTensor, bool, MaybeTensor, bool, bool>;

// These copy tensors. Dropping the last reference to one beside Python's would take the GIL.

inline hash::Column column_of(GivenIds& ids) {
  const auto* numbers = std::get_if<at::Tensor>(&ids);
  if (numbers == nullptr) {
    return std::get<hash::Column>(std::move(ids));
  }
  TORCH_CHECK_TYPE(numbers->layout() == at::kStrided && !numbers->is_nested(),
                   "keys must be a dense tensor, not one with layout ", numbers->layout());
  return hash::column_of(numbers->requires_grad() ? numbers->detach() : *numbers,
                         hash::kNumberKind);
}

inline BagInput bags_of(const GivenBags& given) {
  const auto& [offsets, include_last_offset, weights, mean, is_window] = given;
  return {offsets, include_last_offset, weights, mean, is_window};
}

inline std::optional<BagInput> bags_of(const std::optional<GivenBags>& given) {
  return given ? std::optional(bags_of(*given)) : std::nullopt;
}

}  // namespace pinion::python
