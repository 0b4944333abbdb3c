// Operators on a tensor's storage. They allocate before they change any size, so running out of
// memory leaves the tensor unchanged.
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/set_native.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/util/strides.h>

#include <algorithm>
#include <utility>

#include "backend/torch/compat.h"
#include "backend/torch/device_allocator.h"
#include "ops/aten/kernels.h"

namespace pinion {
namespace {

void place(const at::Tensor& self, c10::Storage storage, at::IntArrayRef size,
           at::IntArrayRef stride, int64_t offset) {
  at::detail::check_size_nonnegative(size);
  const size_t bytes = at::detail::computeStorageNbytes(size, stride, self.itemsize(), offset);
  if (bytes > storage.nbytes()) {
    resize_storage(storage, bytes);
  }
  compat::point_at(self, std::move(storage), size, stride, offset);
}

const at::Tensor& resize(const at::Tensor& self, at::IntArrayRef size,
                         std::optional<at::MemoryFormat> format) {
  const at::MemoryFormat order = format.value_or(at::MemoryFormat::Contiguous);
  TORCH_CHECK(order != at::MemoryFormat::Preserve, "resize_: unsupported memory format ", order);
  TORCH_CHECK((order != at::MemoryFormat::ChannelsLast || size.size() == 4) &&
                  (order != at::MemoryFormat::ChannelsLast3d || size.size() == 5),
              "resize_: the size ", size, " cannot be laid out as ", order);
  if (self.sizes() != size || format) {
    place(self, self.storage(), size, c10::contiguous_strides(size), self.storage_offset());
    compat::restride(self, order);
  }
  return self;  // NOLINT(bugprone-return-const-ref-from-parameter): ATen's signature.
}

at::Tensor& set_storage(at::Tensor& self, c10::Storage storage, int64_t offset,
                        at::IntArrayRef size, at::IntArrayRef stride) {
  TORCH_CHECK(storage.device() == self.device(), "set_: the tensor is on ", self.device(),
              " and the storage on ", storage.device(), "; the devices must match");
  const at::DimVector strides =
      stride.data() != nullptr ? at::DimVector(stride) : c10::contiguous_strides(size);
  TORCH_CHECK(offset >= 0 && strides.size() == size.size() &&
                  std::ranges::all_of(strides, [](int64_t step) { return step >= 0; }),
              "set_: invalid offset ", offset, " or strides ", stride, " for the size ", size);
  place(self, std::move(storage), size, strides, offset);
  return self;
}

at::Tensor& set_empty(at::Tensor& self) {
  place(
      self,
      compat::make_storage(0, allocate_on(self.device(), 0), c10::GetAllocator(kDeviceType), true),
      {0}, {1}, 0);
  return self;
}

void record_stream(at::Tensor& self, at::Stream stream) {
  c10::getDeviceAllocator(kDeviceType)->recordStream(self.storage().data_ptr(), stream);
}

}  // namespace

void register_storage_ops(torch::Library& aten) {
  aten.impl("resize_", TORCH_FN(resize));
  aten.impl("set_", TORCH_FN(set_empty));
  aten.impl("set_.source_Storage_storage_offset", TORCH_FN(set_storage));
  aten.impl("set_.source_Storage", TORCH_FN(at::native::set_));
  aten.impl("set_.source_Tensor", TORCH_FN(at::native::set_tensor_));
  aten.impl("record_stream", TORCH_FN(record_stream));
}

// Otherwise Module.to() replaces parameters, and optimizers and tied weights keep the old ones.
void register_data_assignment(torch::Library& aten) {
  aten.impl("_has_compatible_shallow_copy_type", TORCH_FN(compat::can_set_data));
}

}  // namespace pinion
