#pragma once

#include <ATen/core/CachingHostAllocator.h>
#include <ATen/core/Tensor.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <cstddef>

#include "backend/torch/cuda_bridge.h"
#include "backend/torch/device_allocator.h"
#include "backend/torch/guard.h"
#include "backend/torch/process_state.h"

namespace pinion {

// The driver and the current stream of a `pinion` or `cuda` device.
class Site {
 public:
  explicit Site(at::Device device)
      : runtime(device.is_cuda() ? cuda_runtime() : pinion::runtime()),
        stream(device.is_cuda() ? cuda_stream(current_cuda_stream(device.index()))
                                : current_stream(device)),
        device_(device) {}

  // The address at which a kernel finds the tensor. A map replaces its table as it grows, and then
  // no caller could tell the allocator who still reads it, so this does.
  const void* use(const at::Tensor& tensor) {
    if (!tensor.defined() || tensor.numel() == 0) {
      return nullptr;
    }
    const c10::DataPtr& data = tensor.storage().data_ptr();
    if (tensor.is_cpu()) {
      return use_pinned(tensor);
    }
    if (tensor.is_cuda()) {
      c10::impl::getDeviceGuardImpl(at::kCUDA)->recordDataPtrOnStream(data, torch_stream());
    } else if (is_opaque(device_)) {
      record_use(data, stream);
    }
    return tensor.const_data_ptr();
  }

  // Call after the launch.
  void finish() const {
    if (must_wait_) {
      stream.synchronize();
    }
  }

  Runtime& runtime;
  const Stream& stream;

 private:
  [[nodiscard]] c10::Stream torch_stream() const { return current_cuda_stream(device_.index()); }

  const void* use_pinned(const at::Tensor& tensor) {
    const c10::DataPtr& data = tensor.storage().data_ptr();
    const size_t bytes = tensor.storage().nbytes();
    const void* mapped = nullptr;
    const auto map_pinned = runtime.cuda_extension()->map_pinned;
    TORCH_CHECK(map_pinned != nullptr &&
                    stream.driver().handled(map_pinned(stream.device(), data.get(), bytes, &mapped),
                                            "map_pinned"),
                "the table is on cpu and the query on ", device_,
                ", which can read it only in pinned memory. Use torch_pinion.pin_(), or move one "
                "with .to()");
    PinnedSpace* space = installed_pinned_space();
    const bool ours = space != nullptr && space->driver() == stream.driver() &&
                      space->record_use(data.get(), bytes, stream);
    if (!ours && device_.is_cuda()) {
      at::getHostAllocator(at::kCUDA)->record_event(data.get(), data.get_context(), torch_stream());
    }
    must_wait_ |= !ours && !device_.is_cuda();  // its owner cannot be told of our streams
    return static_cast<const std::byte*>(mapped) + (tensor.storage_offset() * tensor.itemsize());
  }

  at::Device device_;
  bool must_wait_ = false;
};

}  // namespace pinion
