// Shape rules for convolution, the norms, attention and the optimizers' fused steps. They also make
// the CPU's checks, so that a kernel can trust its arguments.
#include <ATen/ExpandUtils.h>
#include <ATen/OpMathType.h>
#include <c10/core/MemoryFormat.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <array>
#include <optional>

#include "ops/aten/driver/shapes.h"

namespace pinion {
namespace {

using Sizes = at::IntArrayRef;

ResultShape laid_out(Sizes sizes, at::ScalarType type, bool channels_last) {
  ResultShape shape{.sizes = at::DimVector(sizes), .type = type};
  if (channels_last) {
    const auto strides = sizes.size() == 4 ? c10::get_channels_last_strides_2d(sizes)
                                           : c10::get_channels_last_strides_3d(sizes);
    shape.strides.assign(strides.begin(), strides.end());
  }
  return shape;
}

bool is_channels_last(const at::Tensor& tensor) {
  return tensor.suggest_memory_format() != at::MemoryFormat::Contiguous;
}

ResultShapes masked(ResultShapes shapes, const c10::IValue& mask) {
  for (size_t i = 0; i < shapes.size(); ++i) {
    shapes[i].absent = !mask.toListRef()[i].toBool();
  }
  return shapes;
}

bool is_like(const at::Tensor& tensor, Sizes sizes, at::ScalarType type) {
  return tensor.defined() && tensor.sizes() == sizes && tensor.scalar_type() == type;
}

// The number of windows along a dimension, or 0.
int64_t count_windows(int64_t size, int64_t kernel, int64_t dilation, int64_t padding,
                      int64_t stride) {
  const int64_t spare = size + (2 * padding) - (dilation * (kernel - 1)) - 1;
  const bool valid = kernel > 0 && dilation > 0 && padding >= 0 && stride > 0 && spare >= 0;
  return valid ? (spare / stride) + 1 : 0;
}

// `window` is the arguments from `stride` to `groups`.
ResultShapes convolved(const at::Tensor& input, const at::Tensor& weight, Values window) {
  const bool transposed = window[3].toBool();
  const int64_t groups = window[5].toInt();
  if (input.dim() < 3 || input.dim() > 5 || weight.dim() != input.dim() || groups < 1 ||
      weight.dtype() != input.dtype() || weight.size(0) % groups != 0 ||
      input.size(1) != (transposed ? weight.size(0) : weight.size(1) * groups)) {
    return {};
  }
  at::DimVector sizes{input.size(0), transposed ? weight.size(1) * groups : weight.size(0)};
  const auto count = static_cast<size_t>(input.dim() - 2);
  for (size_t d = 0; d < count; ++d) {
    const auto at = [&](size_t argument) -> int64_t {
      const auto list = window[argument].toListRef();
      return list.size() == 1 || list.size() == count ? list[d % list.size()].toInt() : -1;
    };
    const auto [stride, padding, dilation, extra] = std::array{at(0), at(1), at(2), at(4)};
    const int64_t size = input.sizes()[d + 2];
    const int64_t kernel = weight.sizes()[d + 2];
    const int64_t spread =
        ((size - 1) * stride) - (2 * padding) + (dilation * (kernel - 1)) + extra + 1;
    const int64_t windows =
        count_windows(transposed ? spread : size, kernel, dilation, padding, stride);
    sizes.push_back(transposed ? spread : windows);
    if (sizes.back() < 1 || extra < 0 || (transposed && windows != size)) {
      return {};
    }
  }
  return {
      laid_out(sizes, input.scalar_type(), is_channels_last(input) || is_channels_last(weight))};
}

ResultShapes convolution_result(Values arguments) {
  const ResultShapes shapes =
      convolved(arguments[0].toTensor(), arguments[1].toTensor(), arguments.subspan(3));
  const at::Tensor bias = tensor_in(arguments[2]);
  return shapes.empty() || !bias.defined() || is_like(bias, shapes[0].sizes[1], shapes[0].type)
             ? shapes
             : ResultShapes();
}

ResultShapes convolution_gradients(Values arguments) {
  const at::Tensor& input = arguments[1].toTensor();
  const at::Tensor& weight = arguments[2].toTensor();
  const ResultShapes forward = convolved(input, weight, arguments.subspan(4));
  if (forward.empty() || !is_like(arguments[0].toTensor(), forward[0].sizes, forward[0].type)) {
    return {};
  }
  const auto& [sizes, type, strides, absent] = forward[0];
  return masked({laid_out(input.sizes(), type, !strides.empty()),
                 laid_out(weight.sizes(), type, !strides.empty()),
                 {.sizes = {sizes[1]}, .type = type}},
                arguments[10]);
}

// The elements of a window, and the number of windows in an image. `window` is the arguments from
// `kernel_size` to `stride`.
std::pair<int64_t, int64_t> window_counts(Sizes image, Values window) {
  std::pair<int64_t, int64_t> counts{1, 1};
  if (image.size() != 2 ||
      std::ranges::any_of(window, [](const auto& list) { return list.toListRef().size() != 2; })) {
    return {};
  }
  for (size_t d = 0; d < 2; ++d) {
    const auto at = [&](size_t argument) { return window[argument].toListRef()[d].toInt(); };
    counts.first *= at(0);
    counts.second *= image[d] > 0 ? count_windows(image[d], at(0), at(1), at(2), at(3)) : 0;
  }
  return counts;
}

ResultShapes image_columns(Values arguments) {
  const at::Tensor& self = arguments[0].toTensor();
  if (self.dim() != 3 && self.dim() != 4) {
    return {};
  }
  const auto [elements, windows] =
      window_counts(self.sizes().slice(self.dim() - 2), arguments.subspan(1));
  at::DimVector sizes(self.sizes().slice(0, self.dim() - 2));
  sizes.back() *= elements;
  sizes.push_back(windows);
  return windows > 0 ? ResultShapes{{.sizes = sizes, .type = self.scalar_type()}} : ResultShapes();
}

ResultShapes column_image(Values arguments) {
  const at::Tensor& self = arguments[0].toTensor();
  const at::DimVector image = arguments[1].toDimVector();
  const auto [elements, windows] = window_counts(image, arguments.subspan(2));
  if ((self.dim() != 2 && self.dim() != 3) || windows == 0 || self.size(-1) != windows ||
      self.size(-2) % elements != 0) {
    return {};
  }
  at::DimVector sizes(self.sizes().slice(0, self.dim() - 1));
  sizes.back() /= elements;
  sizes.append(image.begin(), image.end());
  return {{.sizes = sizes, .type = self.scalar_type()}};
}

// The dtype that a norm's parameters share, which is also that of its statistics. It is the
// input's, or float32 beside a 16-bit input. Nothing if a parameter has another dtype or other
// sizes.
std::optional<at::ScalarType> parameter_type(const at::Tensor& input, Sizes sizes,
                                             Values parameters) {
  std::optional<at::ScalarType> type;
  for (const c10::IValue& value : parameters) {
    if (const at::Tensor parameter = tensor_in(value); parameter.defined()) {
      type = type.value_or(parameter.scalar_type());
      if (!is_like(parameter, sizes, *type)) {
        return std::nullopt;
      }
    }
  }
  const at::ScalarType own = input.scalar_type();
  const bool fits = type.value_or(own) == own || type == at::toOpMathType(own);
  return fits && input.is_floating_point() ? std::optional(type.value_or(own)) : std::nullopt;
}

// Whether a backward call has a gradient for the input, and `count` elements in each statistic.
bool fits_backward(Values arguments, Values statistics, int64_t count) {
  const at::Tensor& input = arguments[1].toTensor();
  return is_like(arguments[0].toTensor(), input.sizes(), input.scalar_type()) &&
         std::ranges::all_of(statistics, [&](const c10::IValue& value) {
           return tensor_in(value).defined() && value.toTensor().numel() == count;
         });
}

// The input's sizes, with 1 in the normalised dimensions. Empty if it does not end in those.
at::DimVector outer_sizes(const at::Tensor& input, Sizes normalised) {
  at::DimVector sizes(input.sizes());
  if (normalised.empty() || normalised.size() > sizes.size() ||
      input.sizes().slice(sizes.size() - normalised.size()) != normalised) {
    return {};
  }
  std::fill_n(sizes.rbegin(), normalised.size(), 1);
  return sizes;
}

template <bool kRms>
ResultShapes layer_norm_results(Values arguments) {
  const at::Tensor& input = arguments[0].toTensor();
  const at::DimVector inner = arguments[1].toDimVector();
  const at::DimVector outer = outer_sizes(input, inner);
  const auto type = parameter_type(input, inner, arguments.subspan(2, kRms ? 1 : 2));
  if (!type || outer.empty()) {
    return {};
  }
  const ResultShape output = laid_out(input.sizes(), input.scalar_type(), false);
  const ResultShape statistic{.sizes = outer, .type = kRms ? at::toOpMathType(*type) : *type};
  return kRms ? ResultShapes{output, statistic} : ResultShapes{output, statistic, statistic};
}

template <bool kRms>
ResultShapes layer_norm_gradients(Values arguments) {
  constexpr size_t kPairs = kRms ? 1 : 2;  // of a statistic and a parameter
  const at::Tensor& input = arguments[1].toTensor();
  const at::DimVector inner = arguments[2].toDimVector();
  const at::DimVector outer = outer_sizes(input, inner);
  const auto type = parameter_type(input, inner, arguments.subspan(3 + kPairs, kPairs));
  if (!type || outer.empty() ||
      !fits_backward(arguments, arguments.subspan(3, kPairs), c10::multiply_integers(outer))) {
    return {};
  }
  ResultShapes shapes{laid_out(input.sizes(), input.scalar_type(), false)};
  shapes.append(kPairs, {.sizes = inner, .type = *type});
  return masked(shapes, arguments.back());
}

ResultShape normalised(const at::Tensor& input) {
  return laid_out(input.sizes(), input.scalar_type(), is_channels_last(input));
}

ResultShapes batch_norm_results(Values arguments) {
  const at::Tensor& input = arguments[0].toTensor();
  const bool training = arguments[5].toBool();
  const bool has_statistics = tensor_in(arguments[3]).defined();
  const auto type = input.dim() > 1 ? parameter_type(input, input.size(1), arguments.subspan(1, 4))
                                    : std::nullopt;
  if (!type || has_statistics != tensor_in(arguments[4]).defined() ||
      !(training ? input.numel() > input.size(1) : has_statistics)) {
    return {};
  }
  const ResultShape statistic{.sizes = {training ? input.size(1) : 0}, .type = *type};
  return {normalised(input), statistic, statistic};
}

ResultShapes batch_norm_gradients(Values arguments) {
  const at::Tensor& input = arguments[1].toTensor();
  const auto type = input.dim() > 1 ? parameter_type(input, input.size(1), arguments.subspan(2, 3))
                                    : std::nullopt;
  if (!type || !fits_backward(arguments, arguments.subspan(arguments[7].toBool() ? 5 : 3, 2),
                              input.size(1))) {
    return {};
  }
  const ResultShape parameter{.sizes = {input.size(1)}, .type = *type};
  return masked({normalised(input), parameter, parameter}, arguments[9]);
}

// `counts` is the arguments from `N` to `group`.
bool fits_groups(const at::Tensor& input, Values counts) {
  const int64_t channels = counts[1].toInt();
  return input.dim() > 1 && input.size(0) == counts[0].toInt() && input.size(1) == channels &&
         input.numel() == input.size(0) * channels * counts[2].toInt() && counts[3].toInt() > 0 &&
         channels % counts[3].toInt() == 0;
}

ResultShapes group_norm_results(Values arguments) {
  const at::Tensor& input = arguments[0].toTensor();
  const auto type = parameter_type(input, arguments[4].toInt(), arguments.subspan(1, 2));
  if (!type || !fits_groups(input, arguments.subspan(3))) {
    return {};
  }
  const ResultShape statistic{.sizes = {input.size(0), arguments[6].toInt()}, .type = *type};
  return {normalised(input), statistic, statistic};
}

ResultShapes group_norm_gradients(Values arguments) {
  const at::Tensor& input = arguments[1].toTensor();
  if (!parameter_type(input, arguments[6].toInt(), arguments.subspan(4, 1)) ||
      !fits_groups(input, arguments.subspan(5)) ||
      !fits_backward(arguments, arguments.subspan(2, 2), input.size(0) * arguments[8].toInt())) {
    return {};
  }
  const ResultShape parameter{.sizes = {input.size(1)},
                              .type = arguments[2].toTensor().scalar_type()};
  return masked({normalised(input), parameter, parameter}, arguments[9]);
}

// The sizes are (batch, heads, length, ...), and in memory the length comes before the heads.
ResultShape heads_inside(Sizes sizes, at::ScalarType type) {
  const int64_t width = sizes.size() > 3 ? sizes[3] : 1;
  at::DimVector strides{sizes[2] * sizes[1] * width, width, sizes[1] * width, 1};
  strides.resize(sizes.size());
  return {.sizes = at::DimVector(sizes), .type = type, .strides = strides};
}

// `inputs` is the query, the key and the value, and `options` the arguments from `dropout_p` on.
ResultShapes attended(Values inputs, Values options) {
  const at::Tensor& query = inputs[0].toTensor();
  const at::Tensor& key = inputs[1].toTensor();
  const at::Tensor mask = tensor_in(options[2]);
  const at::ScalarType type = query.scalar_type();
  if (query.dim() != 4 || key.dim() != 4 || !query.is_floating_point() || key.numel() == 0 ||
      !is_like(key, {query.size(0), key.size(1), key.size(2), query.size(3)}, type) ||
      !is_like(inputs[2].toTensor(), key.sizes(), type) || query.size(1) % key.size(1) != 0 ||
      options[0].toDouble() != 0) {
    return {};
  }
  const Sizes rows = query.sizes().slice(0, 3);
  if (mask.defined() &&
      !((mask.dim() == 2 || mask.dim() == 4) &&
        (mask.scalar_type() == type || mask.scalar_type() == at::toOpMathType(type)) &&
        at::is_expandable_to(mask.sizes(), {rows[0], rows[1], rows[2], key.size(2)}))) {
    return {};
  }
  return {shape_of(query), heads_inside(rows, at::toOpMathType(type))};
}

ResultShapes attention_results(Values arguments) {
  return attended(arguments.first(3), arguments.subspan(3));
}

ResultShapes attention_gradients(Values arguments) {
  const ResultShapes forward = attended(arguments.subspan(1, 3), arguments.subspan(6));
  const auto is_result = [&](size_t argument, size_t result) {
    return is_like(arguments[argument].toTensor(), forward[result].sizes, forward[result].type);
  };
  ResultShapes shapes;
  if (!forward.empty() && is_result(0, 0) && is_result(4, 0) && is_result(5, 1)) {
    for (const c10::IValue& input : arguments.subspan(1, 3)) {
      shapes.push_back(heads_inside(input.toTensor().sizes(), forward[0].type));
    }
  }
  return shapes;
}

bool is_one_number(const c10::IValue& value) {
  return !tensor_in(value).defined() || value.toTensor().numel() == 1;
}

ResultShapes adam_step(Values arguments) {
  const auto parameters = arguments[0].toListRef();
  const auto same_shape = [](const c10::IValue& one, const c10::IValue& other) {
    return is_like(one.toTensor(), other.toTensor().sizes(), other.toTensor().scalar_type());
  };
  const bool amsgrad = arguments[11].toBool();
  const bool fits =
      !parameters.empty() && parameters[0].toTensor().is_floating_point() &&
      std::ranges::all_of(arguments.subspan(1, amsgrad ? 4 : 3),
                          [&](const c10::IValue& list) {
                            return std::ranges::equal(list.toListRef(), parameters, same_shape);
                          }) &&
      (amsgrad || arguments[4].toListRef().empty()) &&
      arguments[5].toListRef().size() == parameters.size() &&
      std::ranges::all_of(arguments[5].toListRef(), is_one_number) &&
      std::ranges::all_of(arguments.subspan(6), is_one_number);
  return fits ? ResultShapes{{.absent = true}} : ResultShapes();
}

ResultShapes unscaling(Values arguments) {
  const auto gradients = arguments[0].toListRef();
  const bool fits = !gradients.empty() && std::ranges::all_of(gradients, [](const auto& each) {
    return each.toTensor().is_floating_point();
  }) && std::ranges::all_of(arguments.subspan(1), [](const c10::IValue& value) {
    return is_one_number(value) && value.toTensor().scalar_type() == at::kFloat;
  });
  return fits ? ResultShapes{{.absent = true}} : ResultShapes();
}

}  // namespace

void add_layer_shapes(ShapeRules& rules) {
  rules.insert({{"aten::_amp_foreach_non_finite_check_and_unscale_", unscaling},
                {"aten::_fused_adam_", adam_step},
                {"aten::_fused_adam_.tensor_lr", adam_step},
                {"aten::_fused_adamw_", adam_step},
                {"aten::_fused_adamw_.tensor_lr", adam_step},
                {"aten::_fused_rms_norm", layer_norm_results<true>},
                {"aten::_fused_rms_norm_backward", layer_norm_gradients<true>},
                {"aten::_scaled_dot_product_flash_attention_for_cpu", attention_results},
                {"aten::_scaled_dot_product_flash_attention_for_cpu_backward", attention_gradients},
                {"aten::col2im", column_image},
                {"aten::convolution", convolution_result},
                {"aten::convolution_backward", convolution_gradients},
                {"aten::im2col", image_columns},
                {"aten::native_batch_norm", batch_norm_results},
                {"aten::native_batch_norm_backward", batch_norm_gradients},
                {"aten::native_group_norm", group_norm_results},
                {"aten::native_group_norm_backward", group_norm_gradients},
                {"aten::native_layer_norm", layer_norm_results<false>},
                {"aten::native_layer_norm_backward", layer_norm_gradients<false>}});
}

}  // namespace pinion
