// Copies a tensor's bytes between an opaque device and a host storage of the same size, so that
// offsets and strides mean the same in both. Only what the tensor covers is copied, with any gaps
// too small to be worth another copy.
#pragma once

#include <ATen/core/Tensor.h>

namespace pinion {

void download(const at::Tensor& on_device, const c10::Storage& host);

void upload(const c10::Storage& host, const at::Tensor& on_device);

}  // namespace pinion
