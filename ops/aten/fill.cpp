// Fills on opaque devices, without staging.
#include <ATen/core/ivalue.h>
#include <ATen/ops/empty.h>

#include "backend/runtime/transfers.h"
#include "backend/torch/guard.h"
#include "ops/aten/routing.h"

namespace pinion {
namespace {

at::Tensor fill_dense(const at::Tensor& self, const at::Scalar& value) {
  if (!self.is_non_overlapping_and_dense() || self.is_conj() || self.is_neg()) {
    return {};
  }
  const auto elements = static_cast<int64_t>(FillPattern::extent / self.itemsize());
  const at::Tensor pattern = at::empty({elements}, self.scalar_type()).fill_(value);
  fill(current_stream(self.device()), self.mutable_data_ptr(), self.nbytes(),
       FillPattern(static_cast<const uint8_t*>(pattern.const_data_ptr()), FillPattern::extent));
  return self;
}

at::Tensor fill_scalar(std::span<const c10::IValue> arguments) {
  return fill_dense(arguments[0].toTensor(), arguments[1].toScalar());
}

at::Tensor zero(std::span<const c10::IValue> arguments) {
  return fill_dense(arguments[0].toTensor(), 0);
}

}  // namespace

void add_fills(Shortcuts& shortcuts) {
  shortcuts["aten::fill_.Scalar"] = fill_scalar;
  shortcuts["aten::zero_"] = zero;
}

}  // namespace pinion
