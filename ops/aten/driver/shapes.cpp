#include "ops/aten/driver/shapes.h"

#include <ATen/ExpandUtils.h>
#include <ATen/native/TypeProperties.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>

namespace pinion {
namespace {

using Values = std::span<const c10::IValue>;

bool is_tensor(const c10::IValue& value) {
  return value.isTensor() && value.toTensor().defined();
}

ResultShape same_as(const at::Tensor& tensor) {
  return {.sizes = at::DimVector(tensor.sizes()), .type = tensor.scalar_type()};
}

// A bool tensor never affects type promotion, so masks need no special case.
ResultShapes elementwise(Values arguments) {
  ResultShape shape{};
  at::native::ResultTypeState types;
  for (const c10::IValue& value : arguments) {
    if (is_tensor(value)) {
      shape.sizes = at::infer_size_dimvector(shape.sizes, value.toTensor().sizes());
      types = at::native::update_result_type_state(value.toTensor(), types);
    }
  }
  shape.type = at::native::result_type(types);
  const auto like = std::ranges::find_if(arguments, [&](const c10::IValue& value) {
    return is_tensor(value) && value.toTensor().sizes() == at::IntArrayRef(shape.sizes);
  });
  shape.like = like != arguments.end() ? &like->toTensor() : nullptr;
  return {shape};
}

ResultShapes predicate(Values arguments) {
  ResultShapes shapes = elementwise(arguments);
  shapes[0].type = at::kBool;
  return shapes;
}

// The mean is over the elements of `self`, which the kernel cannot count once they are broadcast.
ResultShapes loss_gradient(Values arguments) {
  ResultShapes shapes = elementwise(arguments);
  const at::Tensor& self = arguments[1].toTensor();
  const bool fits =
      self.sizes() == at::IntArrayRef(shapes[0].sizes) && self.scalar_type() == shapes[0].type;
  return fits ? shapes : ResultShapes();
}

// Integer gradients are left to the CPU, as multiplying by the scale makes the result floating.
ResultShapes dropout_gradient(Values arguments) {
  return arguments[0].toTensor().is_floating_point() ? elementwise(arguments) : ResultShapes();
}

ResultShapes one_element(Values arguments) {
  return {{.sizes = {}, .type = arguments[0].toTensor().scalar_type()}};
}

ResultShapes dot_product(Values arguments) {
  const at::Tensor& self = arguments[0].toTensor();
  const bool fits = self.dim() == 1 && self.sizes() == arguments[1].toTensor().sizes();
  return fits ? one_element(arguments) : ResultShapes();
}

ResultShapes selected(Values arguments) {
  const at::Tensor& self = arguments[0].toTensor();
  const at::Tensor& index = arguments[2].toTensor();
  if (self.dim() == 0 || index.dim() != 1) {
    return {};
  }
  ResultShape shape = same_as(self);
  shape.sizes[c10::maybe_wrap_dim(arguments[1].toInt(), self.dim())] = index.numel();
  return {shape};
}

ResultShapes embedding_gradient(Values arguments) {
  const at::Tensor& gradient = arguments[0].toTensor();
  const at::Tensor& indices = arguments[1].toTensor();
  if (gradient.dim() != indices.dim() + 1 ||
      gradient.sizes().slice(0, indices.dim()) != indices.sizes() || arguments[2].toInt() < 0) {
    return {};
  }
  return {{.sizes = {arguments[2].toInt(), gradient.size(-1)}, .type = gradient.scalar_type()}};
}

// The sizes of bincount and nonzero depend on the data, which these rules reduce on the device.

ResultShapes bin_counts(Values arguments) {
  const at::Tensor& self = arguments[0].toTensor();
  const int64_t least = arguments[2].toInt();
  if (self.dim() != 1 || !at::isIntegralType(self.scalar_type(), /*includeBool=*/false) ||
      least < 0 || self.amin().item<int64_t>() < 0) {
    return {};
  }
  const auto largest = self.amax().item<int64_t>();
  at::ScalarType type = at::kLong;
  if (is_tensor(arguments[1])) {
    type = arguments[1].toTensor().scalar_type();
    if (arguments[1].toTensor().sizes() != self.sizes() ||
        (type != at::kFloat && type != at::kDouble)) {
      return {};
    }
  }
  return largest < INT64_MAX ? ResultShapes{{.sizes = {std::max(largest + 1, least)}, .type = type}}
                             : ResultShapes();
}

ResultShapes nonzero_positions(Values arguments) {
  const at::Tensor& self = arguments[0].toTensor();
  return {{.sizes = {self.to(at::kBool).sum().item<int64_t>(), self.dim()}, .type = at::kLong}};
}

// arange has only an out= form, so the dtype comes from `out`.
ResultShapes number_range(Values arguments) {
  constexpr double kLargestExact = 0x1p53;
  const auto number = [&](size_t i) { return arguments[i].toScalar().toDouble(); };
  const double count = std::ceil((number(1) - number(0)) / number(2));
  const bool exact = std::abs(number(0)) + std::abs(number(1)) < kLargestExact;
  if (!(exact && count > 0 && count < kLargestExact)) {
    return {};
  }
  return {{.sizes = {static_cast<int64_t>(count)}, .type = at::ScalarType::Undefined}};
}

// This list is documented for driver authors, so entries must never be removed.
const std::map<std::string_view, ShapeRule>& shape_rules() {
  static const std::map<std::string_view, ShapeRule> kRules{
      {"aten::abs", elementwise},
      {"aten::arange.start_out", number_range},
      {"aten::bincount", bin_counts},
      {"aten::dot", dot_product},
      {"aten::embedding_dense_backward", embedding_gradient},
      {"aten::hardswish", elementwise},
      {"aten::hardswish_backward", elementwise},
      {"aten::hardtanh", elementwise},
      {"aten::hardtanh_backward", elementwise},
      {"aten::index_select", selected},
      {"aten::isnan", predicate},
      {"aten::logical_and", predicate},
      {"aten::logical_not", predicate},
      {"aten::logical_or", predicate},
      {"aten::logical_xor", predicate},
      {"aten::masked_fill.Scalar", elementwise},
      {"aten::max", one_element},
      {"aten::min", one_element},
      {"aten::mse_loss_backward", loss_gradient},
      {"aten::native_dropout_backward", dropout_gradient},
      {"aten::nonzero", nonzero_positions},
      {"aten::relu", elementwise},
      {"aten::where.self", elementwise}};
  return kRules;
}

}  // namespace

ShapeRule shape_rule(std::string_view name) {
  const auto found = shape_rules().find(name);
  return found != shape_rules().end() ? found->second : nullptr;
}

std::string names_with_shape_rules() {
  std::string names;
  for (const auto& [name, rule] : shape_rules()) {
    names.append(names.empty() ? "" : ", ").append(name);
  }
  return names;
}

}  // namespace pinion
