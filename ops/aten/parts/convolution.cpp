// Convolutions as matrix products of the weight and the input's windows, which im2col lists.
#include <ATen/ops/cat.h>
#include <ATen/ops/col2im.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/im2col.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <vector>

#include "ops/aten/parts/rules.h"

namespace pinion::rules {
namespace {

// Where the windows lie in a batch of images. Each list has an entry for each spatial dimension.
struct Windows {
  at::DimVector kernel;
  at::DimVector dilation;
  at::DimVector padding;
  at::DimVector stride;

  [[nodiscard]] int64_t rank() const { return std::ssize(kernel); }
  [[nodiscard]] int64_t elements() const { return c10::multiply_integers(kernel); }

  // A view whose dimensions are the sample, the channel, the place in a window, and the window.
  [[nodiscard]] at::Tensor of(const at::Tensor& padded) const {
    at::DimVector sizes(padded.sizes().slice(0, 2));
    at::DimVector strides(padded.strides().slice(0, 2));
    for (int64_t d = 0; d < rank(); ++d) {
      sizes.push_back(kernel[d]);
      strides.push_back(padded.stride(d + 2) * dilation[d]);
    }
    for (int64_t d = 0; d < rank(); ++d) {
      sizes.push_back(((padded.size(d + 2) - (dilation[d] * (kernel[d] - 1)) - 1) / stride[d]) + 1);
      strides.push_back(padded.stride(d + 2) * stride[d]);
    }
    return padded.as_strided(sizes, strides);
  }

  [[nodiscard]] at::Tensor copy_columns(const at::Tensor& images) const {
    at::DimVector margins;
    for (int64_t d = rank(); d-- > 0;) {
      margins.append(2, padding[d]);
    }
    const bool pads = std::ranges::max(padding) > 0;
    return of(pads ? at::constant_pad_nd(images, margins) : images)
        .reshape({images.size(0), images.size(1) * elements(), -1});
  }

  // The windows overlap, but the elements at one place in them do not.
  [[nodiscard]] at::Tensor add_columns(const at::Tensor& columns, at::IntArrayRef image) const {
    at::DimVector sizes{columns.size(0), columns.size(1) / elements()};
    for (int64_t d = 0; d < rank(); ++d) {
      sizes.push_back(image[d] + (2 * padding[d]));
    }
    at::Tensor images = columns.new_zeros(sizes);
    const at::Tensor targets = of(images);
    const at::Tensor terms = columns.reshape(targets.sizes());
    for (int64_t place = 0; place < elements(); ++place) {
      at::Tensor target = targets;
      at::Tensor term = terms;
      for (int64_t d = rank(), rest = place; d-- > 0; rest /= kernel[d]) {
        target = target.select(d + 2, rest % kernel[d]);
        term = term.select(d + 2, rest % kernel[d]);
      }
      target.add_(term);
    }
    for (int64_t d = 0; d < rank(); ++d) {
      images = images.narrow(d + 2, padding[d], image[d]);
    }
    return images;
  }

  // These two use the driver's own kernels where those apply.

  [[nodiscard]] at::Tensor columns_of(const at::Tensor& images) const {
    return rank() == 2 && elements() > 1 ? at::im2col(images, kernel, dilation, padding, stride)
                                         : copy_columns(images);
  }

  [[nodiscard]] at::Tensor images_of(const at::Tensor& columns, at::IntArrayRef image) const {
    return rank() == 2 ? at::col2im(columns, image, kernel, dilation, padding, stride)
                       : add_columns(columns, image);
  }
};

Windows windows_in(Values lists) {
  return {lists[0].toDimVector(), lists[1].toDimVector(), lists[2].toDimVector(),
          lists[3].toDimVector()};
}

// A convolution maps images to features, and a transposed one maps features to images.
class Convolution {
 public:
  // `options` is the arguments from `stride` to `groups`.
  Convolution(const at::Tensor& weight, Values options)
      : groups_(options[5].toInt()),
        weight_(widened(weight).reshape({groups_, weight.size(0) / groups_, -1})) {
    const auto list = [&](size_t i) {
      at::DimVector given = options[i].toDimVector();
      given.resize(weight.dim() - 2, int64_t{given[0]});
      return given;
    };
    windows_ = {at::DimVector(weight.sizes().slice(2)), list(2), list(1), list(0)};
  }

  [[nodiscard]] at::Tensor features_of(const at::Tensor& images, at::IntArrayRef sizes) const {
    std::vector<at::Tensor> parts;
    for (const at::Tensor& part : images.split(samples_at_once(sizes))) {
      parts.push_back(weight_.matmul(grouped(windows_.columns_of(widened(part)))));
    }
    return joined(parts).reshape(sizes);
  }

  [[nodiscard]] at::Tensor images_of(const at::Tensor& features, at::IntArrayRef sizes) const {
    std::vector<at::Tensor> parts;
    for (const at::Tensor& part : features.split(samples_at_once(features.sizes()))) {
      const at::Tensor columns = weight_.mT().matmul(grouped(widened(part).flatten(2)));
      parts.push_back(windows_.images_of(columns.flatten(1, 2), sizes.slice(2)));
    }
    return joined(parts);
  }

  [[nodiscard]] at::Tensor weight_gradient(const at::Tensor& images,
                                           const at::Tensor& features) const {
    const auto by_group = [&](const at::Tensor& matrices) {
      return grouped(matrices).movedim(0, 2).flatten(2);
    };
    const int64_t step = samples_at_once(features.sizes());
    at::Tensor total;
    for (int64_t first = 0; first < images.size(0); first += step) {
      const auto part = [&](const at::Tensor& all) {
        return widened(all.slice(0, first, first + step));
      };
      const at::Tensor term =
          by_group(part(features).flatten(2)).bmm(by_group(windows_.columns_of(part(images))).mT());
      total = first == 0 ? term : total.add_(term);
    }
    return total;
  }

 private:
  // Columns are many times the size of their images, so a large batch goes in parts.
  [[nodiscard]] int64_t samples_at_once(at::IntArrayRef features) const {
    const int64_t columns = groups_ * weight_.size(2) * c10::multiply_integers(features.slice(2));
    return std::max<int64_t>(1, kMaxTemporary / (columns + weight_.numel()));
  }

  [[nodiscard]] at::Tensor grouped(const at::Tensor& matrices) const {
    return matrices.unflatten(1, {groups_, -1});
  }

  static at::Tensor joined(const std::vector<at::Tensor>& parts) {
    return parts.size() == 1 ? parts[0] : at::cat(parts);
  }

  int64_t groups_;
  at::Tensor weight_;  // for each group, features by columns
  Windows windows_;
};

}  // namespace

Results convolution(Values arguments, const ResultShapes& shapes) {
  const at::Tensor& input = arguments[0].toTensor();
  if (!input.is_floating_point()) {
    return {};
  }
  const Convolution layer(arguments[1].toTensor(), arguments.subspan(3));
  const at::Tensor output = arguments[6].toBool() ? layer.images_of(input, shapes[0].sizes)
                                                  : layer.features_of(input, shapes[0].sizes);
  if (const at::Tensor bias = tensor_in(arguments[2]); bias.defined()) {
    output.movedim(1, -1).add_(bias);
  }
  return {output};
}

Results convolution_backward(Values arguments, const ResultShapes& shapes) {
  const at::Tensor& gradient = arguments[0].toTensor();
  const at::Tensor& input = arguments[1].toTensor();
  const Convolution layer(arguments[2].toTensor(), arguments.subspan(4));
  const bool transposed = arguments[7].toBool();
  Results results(3);
  if (!shapes[0].absent) {
    results[0] = transposed ? layer.features_of(gradient, input.sizes())
                            : layer.images_of(gradient, input.sizes());
  }
  if (!shapes[1].absent) {
    const at::Tensor sums =
        layer.weight_gradient(transposed ? gradient : input, transposed ? input : gradient);
    results[1] = sums.view(shapes[1].sizes);
  }
  if (!shapes[2].absent) {
    results[2] = gradient.flatten(2).sum(at::IntArrayRef{0, 2});
  }
  return results;
}

Results im2col(Values arguments, const ResultShapes& shapes) {
  const at::Tensor& self = arguments[0].toTensor();
  if (!self.is_floating_point()) {
    return {};
  }
  const at::Tensor images = self.dim() == 3 ? self.unsqueeze(0) : self;
  return {windows_in(arguments.subspan(1)).copy_columns(images).view(shapes[0].sizes)};
}

Results col2im(Values arguments, const ResultShapes& /*shapes*/) {
  const at::Tensor& self = arguments[0].toTensor();
  if (!self.is_floating_point()) {
    return {};
  }
  const at::Tensor columns = self.dim() == 2 ? self.unsqueeze(0) : self;
  return {windows_in(arguments.subspan(2)).add_columns(columns, arguments[1].toDimVector())};
}

}  // namespace pinion::rules
