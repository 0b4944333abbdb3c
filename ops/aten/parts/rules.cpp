#include "ops/aten/parts/rules.h"

#include <ATen/EmptyTensor.h>
#include <ATen/OpMathType.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/native_batch_norm.h>
#include <ATen/ops/var_mean.h>
#include <c10/util/accumulate.h>

#include <array>
#include <map>

#include "ops/aten/driver/subscript.h"
#include "ops/aten/forms.h"
#include "ops/aten/kernels.h"
#include "ops/aten/parts/parts.h"

namespace pinion {
namespace rules {

at::Tensor widened(const at::Tensor& tensor) {
  return tensor.to(at::toOpMathType(tensor.scalar_type()));
}

namespace {

at::DimVector dims_from(int64_t first, size_t count) {
  at::DimVector dims;
  while (dims.size() < count) {
    dims.push_back(first++);
  }
  return dims;
}

template <class Tuple>
Results results_of(const Tuple& tuple) {
  return std::apply([](const auto&... each) { return Results{each...}; }, tuple);
}

// Two passes, as the mean of the squares would cancel where the mean is large.
Results var_mean(Values arguments, const ResultShapes& shapes) {
  const at::Tensor x = widened(arguments[0].toTensor());
  const at::DimVector dims = arguments[1].isNone() ? at::DimVector() : arguments[1].toDimVector();
  const at::Tensor mean = x.mean(at::IntArrayRef(dims), /*keepdim=*/true);
  const at::Tensor centred = x.sub(mean);
  const double correction = arguments[2].isNone() ? 1 : arguments[2].toScalar().toDouble();
  const int64_t count = x.numel() / mean.numel();
  const at::Tensor squares = centred.mul_(centred).sum(at::IntArrayRef(dims));
  return {squares.div_(static_cast<double>(count) - correction).view(shapes[0].sizes),
          mean.view(shapes[1].sizes)};
}

template <bool kRoot, bool kMean>
Results spread(Values arguments, const ResultShapes& /*shapes*/) {
  const at::Tensor& self = arguments[0].toTensor();
  const auto [variance, mean] =
      at::var_mean(widened(self), arguments[1].to<at::OptionalArray<int64_t>>(),
                   arguments[2].toOptional<at::Scalar>(), arguments[3].toBool());
  Results results{(kRoot ? variance.sqrt() : variance).to(self.scalar_type())};
  results.append(kMean ? 1 : 0, mean.to(self.scalar_type()));
  return results;
}

// The name that compiled graphs give to batch norm, with or without running statistics.
Results batch_norm(Values arguments, const ResultShapes& /*shapes*/) {
  const auto tensor = [&](size_t i) {
    return i + 3 < arguments.size() ? tensor_in(arguments[i]) : at::Tensor();
  };
  const Values options = arguments.last(3);
  return results_of(at::native_batch_norm(tensor(0), tensor(1), tensor(2), tensor(3), tensor(4),
                                          options[0].toBool(), options[1].toDouble(),
                                          options[2].toDouble()));
}

// The name that traced models give to convolution. Its further arguments are options of cuDNN.
Results traced_convolution(Values arguments, const ResultShapes& /*shapes*/) {
  static const c10::OperatorHandle kOperator =
      c10::Dispatcher::singleton().findSchemaOrThrow("aten::convolution", "");
  const Values own = arguments.first(kOperator.schema().arguments().size());
  torch::jit::Stack stack(own.begin(), own.end());
  kOperator.callBoxed(stack);
  return {stack[0].toTensor()};
}

// For a call that the driver's own kernel has declined.
Results rms_norm(Values arguments, const ResultShapes& /*shapes*/) {
  static const c10::OperatorHandle kOperator =
      c10::Dispatcher::singleton().findSchemaOrThrow("aten::_fused_rms_norm", "");
  torch::jit::Stack stack(arguments.begin(), arguments.end());
  kOperator.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, stack);
  return {stack[0].toTensor(), stack[1].toTensor()};
}

std::tuple<at::Tensor, at::Tensor> rms_norm_backward(const at::Tensor& gradient,
                                                     const at::Tensor& input, at::IntArrayRef shape,
                                                     const at::Tensor& rstd,
                                                     const std::optional<at::Tensor>& weight,
                                                     std::array<bool, 2> wanted) {
  const at::DimVector inner = dims_from(-std::ssize(shape), shape.size());
  const bool weighted = weight && weight->defined();
  const at::Tensor normal = widened(input).mul(rstd);
  const at::Tensor scaled = weighted ? widened(gradient).mul(*weight) : widened(gradient);
  const at::Tensor along = scaled.mul(normal).mean(at::IntArrayRef(inner), /*keepdim=*/true);
  return {wanted[0] ? scaled.sub(normal.mul(along)).mul_(rstd).to(input.dtype()) : at::Tensor(),
          wanted[1] && weighted ? normal.mul(gradient).sum_to_size(shape).to(weight->dtype())
                                : at::Tensor()};
}

// PyTorch's rule leaves out the second result, which the CPU's backward kernel reads.
Results log_sigmoid(Values arguments, const ResultShapes& /*shapes*/) {
  const at::Tensor& self = arguments[0].toTensor();
  if (!self.is_floating_point()) {
    return {};
  }
  const at::Tensor x = widened(self.contiguous());
  const at::Tensor small = x.abs().neg_().exp_();
  return {x.masked_fill(x.gt(0), 0).sub_(small.log1p()).to(self.dtype()), small.to(self.dtype())};
}

// Some of PyTorch's rules check their arguments with this. The CPU's kernel raises if it fails.
Results assertion(Values arguments, const ResultShapes& /*shapes*/) {
  return Results(arguments[0].toTensor().is_nonzero() ? 1 : 0);
}

at::Tensor moved_to_front(const at::Tensor& tensor, at::IntArrayRef dims) {
  return tensor.movedim(dims, dims_from(0, dims.size()));
}

// Adds to rows of a contiguous view of `self`, or replaces them. No other element is written, as
// other threads may be writing those. Unless the slices are contiguous, a row is one element.
Results index_put(Values arguments, const ResultShapes& /*shapes*/) {
  const at::Tensor& self = arguments[0].toTensor();
  const std::optional<Subscript> subscript = Subscript::of(self, arguments[1]);
  const at::Tensor values =
      subscript ? subscript->broadcast(self, arguments[2].toTensor()) : at::Tensor();
  if (!subscript || !values.defined() || values.is_alias_of(self)) {
    return {};
  }
  if (values.numel() == 0) {
    return {self};
  }
  at::DimVector indexed;
  for (int64_t d = 0; d < std::ssize(subscript->indices); ++d) {
    indexed.append(subscript->indices[d].defined() ? 1 : 0, d);
  }
  const at::Tensor target = moved_to_front(self, indexed);
  const int64_t row =
      target.is_contiguous() ? c10::multiply_integers(target.sizes().slice(indexed.size())) : 1;
  at::Tensor rows;
  at::Tensor faults;
  for (const int64_t d : indexed) {
    const at::Tensor& given = subscript->indices[d];
    const at::Tensor index = given.add(given.lt(0), self.size(d));
    const at::Tensor outside = index.lt(0).add_(index.gt(self.size(d) - 1));
    rows = rows.defined() ? rows.add(index, self.stride(d) / row) : index.mul(self.stride(d) / row);
    faults = faults.defined() ? faults.add_(outside) : outside;
  }
  if (faults.any().item<bool>()) {
    return {};
  }
  const at::DimVector placed = dims_from(subscript->place, rows.dim());
  for (int64_t d = std::ssize(indexed); row == 1 && d < target.dim(); ++d) {
    rows = rows.unsqueeze(-1).add(at::arange(target.size(d), rows.options()), target.stride(d));
  }
  const auto span = static_cast<int64_t>(
      at::detail::computeStorageNbytes(self.sizes(), self.strides(), /*itemsize=*/1));
  const at::Tensor table = self.as_strided({span / row, row}, {row, 1});
  const at::Tensor source = moved_to_front(values, placed).reshape({-1, row});
  arguments[3].toBool() ? table.index_add_(0, rows.flatten(), source)
                        : table.index_copy_(0, rows.flatten(), source);
  return {self};
}

}  // namespace
}  // namespace rules

Rule rule_for(std::string_view name) {
  using namespace rules;  // NOLINT(google-build-using-namespace)
  static const auto& all = *new std::map<std::string_view, Rule>{
      {"aten::_amp_foreach_non_finite_check_and_unscale_", unscale},
      {"aten::_amp_update_scale_", update_scale},
      {"aten::_assert_async", assertion},
      {"aten::_assert_async.msg", assertion},
      {"aten::_convolution", traced_convolution},
      {"aten::_fused_adam_", adam},
      {"aten::_fused_adam_.tensor_lr", adam},
      {"aten::_fused_adamw_", adamw},
      {"aten::_fused_adamw_.tensor_lr", adamw},
      {"aten::_fused_rms_norm", rms_norm},
      {"aten::_index_put_impl_", index_put},
      {"aten::_native_batch_norm_legit", batch_norm},
      {"aten::_native_batch_norm_legit.no_stats", batch_norm},
      {"aten::_scaled_dot_product_flash_attention_for_cpu", attention},
      {"aten::_scaled_dot_product_flash_attention_for_cpu_backward", attention_backward},
      {"aten::col2im", col2im},
      {"aten::convolution", convolution},
      {"aten::convolution_backward", convolution_backward},
      {"aten::im2col", im2col},
      {"aten::log_sigmoid_forward", log_sigmoid},
      {"aten::std.correction", spread<true, false>},
      {"aten::std_mean.correction", spread<true, true>},
      {"aten::var.correction", spread<false, false>},
      {"aten::var_mean.correction", var_mean}};
  const auto found = all.find(name);
  return found != all.end() ? found->second : nullptr;
}

void register_rms_norm_gradient() {
  const auto op = find_operator("aten::_fused_rms_norm_backward");
  if (op && !op->hasComputedKernelForDispatchKey(c10::DispatchKey::CPU)) {
    make_library("aten", c10::DispatchKey::CompositeExplicitAutograd)
        .impl("_fused_rms_norm_backward", TORCH_FN(rules::rms_norm_backward));
  }
}

}  // namespace pinion
