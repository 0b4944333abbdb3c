// Copies a tensor's bytes between an opaque device and a host storage of the same size, so that
// offsets and strides mean the same in both.
#pragma once

#include <ATen/core/Tensor.h>

namespace pinion {

// Copies the tensor's elements, with any gaps too small to be worth another copy. Returns the
// number of bytes, as upload() does.
int64_t download(const at::Tensor& on_device, const c10::Storage& host);

// A host storage with a copy of what download() has put in `host`.
c10::Storage copy_of_download(const at::Tensor& on_device, const c10::Storage& host);

// Writes only the tensor's elements, as another thread may be writing those in between. If there is
// a storage `before`, it writes only the elements that differ from those in it.
int64_t upload(const c10::Storage& host, const at::Tensor& on_device,
               const c10::Storage& before = {});

}  // namespace pinion
