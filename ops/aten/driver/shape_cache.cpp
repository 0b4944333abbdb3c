#include "ops/aten/driver/shape_cache.h"

#include <c10/core/DefaultDtype.h>

#include <algorithm>
#include <bit>

#include "backend/torch/compat.h"

namespace pinion {

std::optional<ShapeCache::Call> ShapeCache::simple_call(Values inputs) {
  enum Kind : uint8_t { kTensor, kNoDimensions, kNumber, kNone, kBool, kInteger, kReal };
  Call call{.signature = {static_cast<uint64_t>(c10::get_default_dtype_as_scalartype())},
            .shape = nullptr};
  for (const c10::IValue& value : inputs) {
    if (value.isTensor() && value.toTensor().defined()) {
      const at::Tensor& tensor = value.toTensor();
      const bool number = compat::is_wrapped_number(tensor);
      call.shape = call.shape != nullptr || number ? call.shape : &tensor;
      if (!number && (tensor.sizes() != call.shape->sizes() || !tensor.is_contiguous() ||
                      compat::has_names(tensor))) {
        return std::nullopt;
      }
      call.signature.append({number ? kNumber : (tensor.dim() == 0 ? kNoDimensions : kTensor),
                             static_cast<uint64_t>(tensor.scalar_type())});
    } else if (value.isNone()) {
      call.signature.push_back(kNone);
    } else if (value.isBool()) {
      call.signature.append({kBool, value.toBool()});
    } else if (value.isInt()) {
      call.signature.append({kInteger, static_cast<uint64_t>(value.toInt())});
    } else if (value.isDouble()) {
      call.signature.append({kReal, std::bit_cast<uint64_t>(value.toDouble())});
    } else {
      return std::nullopt;
    }
  }
  return call.shape != nullptr ? std::optional(std::move(call)) : std::nullopt;
}

ResultShapes ShapeCache::shapes_of(const Call& call) {
  const std::scoped_lock lock(mutex_);
  const auto* found = std::ranges::find(latest_, call.signature, &Entry::signature);
  if (found == latest_.end()) {
    return {};
  }
  return {{.sizes = at::DimVector(call.shape->sizes()), .type = found->result}};
}

void ShapeCache::add(const Call& call, at::ScalarType result) {
  const std::scoped_lock lock(mutex_);
  latest_[added_++ % latest_.size()] = {.signature = call.signature, .result = result};
}

}  // namespace pinion
