#include "ops/memory/launch_context.h"

#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "backend/torch/compat.h"
#include "backend/torch/cuda_bridge.h"
#include "backend/torch/device_allocator.h"
#include "backend/torch/guard.h"
#include "backend/torch/process_state.h"
#include "backend/torch/race_check.h"

namespace pinion {

LaunchContext::LaunchContext(at::Device device, const char* race_name)
    : device_(device),
      race_name_(race_name),
      has_driver_(device.type() == kDeviceType || (device.is_cuda() && has_cuda_driver())),
      cpu_addressable_(device.is_cpu() || (device.type() == kDeviceType && !is_opaque(device))) {}

Runtime& LaunchContext::runtime() const {
  return device_.is_cuda() ? cuda_runtime() : pinion::runtime();
}

const Stream& LaunchContext::stream() const {
  return device_.is_cuda() ? cuda_stream(current_cuda_stream(device_.index()))
                           : current_stream(device_);
}

const void* LaunchContext::use(const at::Tensor& tensor, bool written) {
  if (!tensor.defined()) {
    return nullptr;
  }
  if (race_name_ != nullptr && is_pinion(tensor) && race_check::active()) {
    accesses_.emplace_back(tensor, written);
  }
  if (!cpu_addressable_ && tensor.numel() > 0) {
    const c10::DataPtr& data = tensor.storage().data_ptr();
    if (tensor.is_cpu()) {
      return map_pinned(tensor);
    }
    if (tensor.is_cuda()) {
      c10::impl::getDeviceGuardImpl(at::kCUDA)->recordDataPtrOnStream(
          data, current_cuda_stream(device_.index()));
    } else {
      record_use(data, stream());
    }
  }
  return written ? tensor.mutable_data_ptr() : tensor.const_data_ptr();
}

const void* LaunchContext::upload(const at::Tensor& tensor) {
  const bool is_there = !tensor.defined() || tensor.device() == device_;
  return read(is_there ? tensor : uploads_.emplace_back(tensor.to(device_)));
}

const void* LaunchContext::map_pinned(const at::Tensor& tensor) {
  const c10::DataPtr& data = tensor.storage().data_ptr();
  const size_t bytes = tensor.storage().nbytes();
  const Driver& driver = stream().driver();
  const void* mapped = nullptr;
  const auto map = driver.cuda_extension()->map_pinned;
  TORCH_CHECK(map != nullptr &&
                  driver.handled(map(stream().device(), data.get(), bytes, &mapped), "map_pinned"),
              "the table is on cpu and the query on ", device_,
              ", which can read it only in pinned memory. Use torch_pinion.pin_(), or move one "
              "with .to()");
  PinnedSpace* space = installed_pinned_space();
  const bool ours = space != nullptr && space->driver() == driver &&
                    space->record_use(data.get(), bytes, stream());
  if (!ours && device_.is_cuda()) {
    at::getHostAllocator(at::kCUDA)->record_event(data.get(), data.get_context(),
                                                  current_cuda_stream(device_.index()));
  }
  // Another allocator cannot track a `pinion` stream, and might reuse the memory too early.
  must_wait_ |= !ours && !device_.is_cuda();
  return static_cast<const std::byte*>(mapped) + (tensor.storage_offset() * tensor.itemsize());
}

void LaunchContext::report_accesses() const {
  if (accesses_.empty()) {
    return;
  }
  race_check::Call call(race_name_);
  for (const auto& [tensor, written] : accesses_) {
    call.access(tensor, &stream(), written);
  }
}

void LaunchContext::finish() const {
  if (must_wait_) {
    stream().synchronize();
  }
}

}  // namespace pinion
