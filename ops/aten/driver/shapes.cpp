#include "ops/aten/driver/shapes.h"

#include <ATen/ExpandUtils.h>
#include <ATen/WrapDimUtilsMulti.h>
#include <ATen/native/TypeProperties.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>

#include <algorithm>
#include <cmath>
#include <exception>

#include "ops/aten/boxed_tensors.h"

namespace pinion {
namespace {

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
  shape.strides = like != arguments.end() ? shape_of(like->toTensor()).strides : at::DimVector();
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

// The CPU's kernel warns if there are too few elements for the correction.
ResultShapes variance_and_mean(Values arguments) {
  const at::Tensor& self = arguments[0].toTensor();
  const at::DimVector dims = arguments[1].isNone() ? at::DimVector() : arguments[1].toDimVector();
  const auto reduced = at::dim_list_to_bitset(at::IntArrayRef(dims), self.dim());
  ResultShape shape{.type = self.scalar_type()};
  int64_t count = 1;
  for (int64_t d = 0; d < self.dim(); ++d) {
    const bool kept = !dims.empty() && !reduced[d];
    count *= kept ? 1 : self.size(d);
    shape.sizes.append(kept || arguments[3].toBool() ? 1 : 0, kept ? self.size(d) : 1);
  }
  const double correction = arguments[2].isNone() ? 1 : arguments[2].toScalar().toDouble();
  const bool fits = self.is_floating_point() && static_cast<double>(count) > correction;
  return fits ? ResultShapes{shape, shape} : ResultShapes();
}

// The indices and values are checked as they are normalised.
ResultShapes patched(Values arguments) {
  return {same_as(arguments[0].toTensor())};
}

// For an operator that fills `self`. `valid` gets its first two numbers.
ShapeRule drawn(bool real, bool (*valid)(double first, double second)) {
  return [=](Values arguments) {
    const auto number = [&](size_t i) {
      return i < arguments.size() && arguments[i].isDouble() ? arguments[i].toDouble() : 0;
    };
    const at::Tensor& self = arguments[0].toTensor();
    const double largest = self.scalar_type() == at::kHalf ? 65504 : 3e38;
    const bool fits = (self.is_floating_point() || !real) && valid(number(1), number(2)) &&
                      std::abs(number(1)) + std::abs(number(2)) <= largest;
    return fits ? ResultShapes{same_as(self)} : ResultShapes();
  };
}

// The CPU's kernel has rules of its own for a range that the dtype cannot hold.
ResultShapes integer_range(Values arguments) {
  const at::Tensor& self = arguments[0].toTensor();
  const int64_t from = arguments[1].toInt();
  const int64_t to = arguments[2].isInt() ? arguments[2].toInt() : from;
  const bool holds = self.scalar_type() == at::kLong ||
                     (self.scalar_type() == at::kInt && from >= INT32_MIN && to <= INT32_MAX);
  return holds && from < to ? ResultShapes{same_as(self)} : ResultShapes();
}

ResultShapes dropout_results(Values arguments) {
  const at::Tensor& input = arguments[0].toTensor();
  const double p = arguments[1].toDouble();
  ResultShapes shapes(2, shape_of(input));
  shapes[1].type = at::kBool;
  const bool trains = arguments[2].isNone() || arguments[2].toBool();
  return trains && p > 0 && p < 1 && input.is_floating_point() ? shapes : ResultShapes();
}

ShapeRules all_shape_rules() {
  const auto positive_second = [](double /*first*/, double second) { return second > 0; };
  ShapeRules rules{
      {"aten::_index_put_impl_", patched},
      {"aten::abs", elementwise},
      {"aten::arange.start_out", number_range},
      {"aten::bernoulli_.float",
       drawn(false, [](double p, double /*none*/) { return p >= 0 && p <= 1; })},
      {"aten::bincount", bin_counts},
      {"aten::cauchy_", drawn(true, positive_second)},
      {"aten::dot", dot_product},
      {"aten::embedding_dense_backward", embedding_gradient},
      {"aten::exponential_", drawn(true, [](double rate, double /*none*/) { return rate > 0; })},
      {"aten::geometric_", drawn(false, [](double p, double /*none*/) { return p > 0 && p < 1; })},
      {"aten::hardswish", elementwise},
      {"aten::hardswish_backward", elementwise},
      {"aten::hardtanh", elementwise},
      {"aten::hardtanh_backward", elementwise},
      {"aten::index_select", selected},
      {"aten::isnan", predicate},
      {"aten::log_normal_", drawn(true, positive_second)},
      {"aten::logical_and", predicate},
      {"aten::logical_not", predicate},
      {"aten::logical_or", predicate},
      {"aten::logical_xor", predicate},
      {"aten::masked_fill.Scalar", elementwise},
      {"aten::max", one_element},
      {"aten::min", one_element},
      {"aten::mse_loss_backward", loss_gradient},
      {"aten::native_dropout", dropout_results},
      {"aten::native_dropout_backward", dropout_gradient},
      {"aten::nonzero", nonzero_positions},
      {"aten::normal_", drawn(true, positive_second)},
      {"aten::random_.from", integer_range},
      {"aten::relu", elementwise},
      {"aten::uniform_", drawn(true, [](double from, double to) { return from < to; })},
      {"aten::var_mean.correction", variance_and_mean},
      {"aten::where.self", elementwise}};
  add_layer_shapes(rules);
  return rules;
}

}  // namespace

at::Tensor ResultShape::allocate(c10::Device device) const {
  const auto options = at::TensorOptions(device).dtype(type);
  if (absent) {
    return {};
  }
  return strides.empty() ? at::empty(sizes, options) : at::empty_strided(sizes, strides, options);
}

ResultShape shape_of(const at::Tensor& tensor) {
  ResultShape shape = same_as(tensor);
  if (tensor.is_non_overlapping_and_dense()) {
    shape.strides = at::DimVector(tensor.strides());
  } else {
    const auto strides = at::infer_dense_strides(tensor.sizes(), tensor.strides());
    shape.strides.assign(strides.begin(), strides.end());
  }
  return shape;
}

const ShapeRules& shape_rules() {
  static const auto& rules = *new ShapeRules(all_shape_rules());
  return rules;
}

ShapeRule meta_rule(const c10::OperatorHandle& op) {
  return [op](Values arguments) {
    torch::jit::Stack stack(arguments.begin(), arguments.end());
    for (c10::IValue& value : stack) {
      replace_tensors(value, [](const at::Tensor& tensor) {
        return tensor.is_cpu() ? tensor
                               : at::empty_strided(tensor.sizes(), tensor.strides(),
                                                   tensor.options().device(at::kMeta));
      });
    }
    try {
      op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::Meta), &stack);
    } catch (const std::exception&) {
      return ResultShapes();
    }
    ResultShapes shapes;
    for (const c10::IValue& result : stack) {
      const at::Tensor tensor = tensor_in(result);
      shapes.push_back(tensor.defined() ? shape_of(tensor) : ResultShape{.absent = true});
    }
    return shapes;
  };
}

}  // namespace pinion
