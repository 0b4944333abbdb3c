#include "ops/aten/driver/subscript.h"

#include <ATen/ExpandUtils.h>

#include <algorithm>
#include <functional>

#include "ops/aten/driver/shapes.h"

namespace pinion {

std::optional<Subscript> Subscript::of(const at::Tensor& x, const c10::IValue& indices) {
  std::vector<at::Tensor> all;
  for (const c10::IValue& element : indices.toListRef()) {
    const at::Tensor index = tensor_in(element);
    if (!index.defined() || index.scalar_type() == at::kLong || index.scalar_type() == at::kInt) {
      all.push_back(index.defined() ? index.to(x.device(), at::kLong) : index);
    } else if (index.scalar_type() == at::kBool && index.dim() > 0 &&
               std::ssize(all) + index.dim() <= x.dim() &&
               index.sizes() == x.sizes().slice(all.size(), index.dim())) {
      std::ranges::copy(index.nonzero().to(x.device()).unbind(1), std::back_inserter(all));
    } else {
      return std::nullopt;
    }
  }
  const auto is_given = std::mem_fn(&at::Tensor::defined);
  if (std::ssize(all) > x.dim() || std::ranges::none_of(all, is_given)) {
    return std::nullopt;
  }
  Subscript subscript;
  try {
    subscript.indices = at::expand_outplace(all);
  } catch (const c10::Error&) {
    return std::nullopt;
  }
  // The indices' dimensions replace the indexed ones if those are adjacent, and else come first.
  const auto& given = subscript.indices;
  const auto first = std::ranges::find_if(given, is_given);
  const bool adjacent =
      std::none_of(std::find_if_not(first, given.end(), is_given), given.end(), is_given);
  subscript.place = adjacent ? first - given.begin() : 0;
  for (int64_t d = 0; d < x.dim(); ++d) {
    if (d >= std::ssize(given) || !given[d].defined()) {
      subscript.sizes.push_back(x.size(d));
    }
  }
  subscript.sizes.insert(subscript.sizes.begin() + subscript.place, first->sizes().begin(),
                         first->sizes().end());
  return subscript;
}

at::Tensor Subscript::broadcast(const at::Tensor& x, const at::Tensor& values) const {
  const bool fits = values.dtype() == x.dtype() && at::is_expandable_to(values.sizes(), sizes) &&
                    (values.device() == x.device() || values.dim() == 0);
  return fits ? values.to(x.device()).expand(sizes) : at::Tensor();
}

}  // namespace pinion
