#include "ops/aten/cpu_aliases.h"

#include <c10/core/CPUAllocator.h>

#include <utility>

#include "backend/torch/compat.h"
#include "backend/torch/device_allocator.h"
#include "backend/torch/guard.h"
#include "backend/torch/process_state.h"
#include "ops/aten/staging.h"

namespace pinion {
namespace {

// The context of an alias's memory is a reference to the device storage, in case a kernel keeps
// the alias.
void release_storage(void* storage) {
  c10::raw::intrusive_ptr::decref(static_cast<c10::StorageImpl*>(storage));
}

// Always mutable: some kernels write to arguments that their schema calls read-only.
c10::DataPtr borrow(const c10::Storage& storage) {
  void* address = storage.mutable_data();
  return {address, c10::Storage(storage).unsafeReleaseStorageImpl(), release_storage, at::kCPU};
}

// Other memory than the pool's is staged, or comes from a worker thread or another library.
c10::DataPtr move_or_copy(const c10::Storage& cpu, c10::Device device, bool may_take) {
  if (may_take && is_device_memory(cpu.data_ptr())) {
    return compat::take_data(cpu, device);
  }
  c10::DataPtr data = allocate_on(device, cpu.nbytes());
  if (data && cpu.data() != nullptr) {
    current_stream(device).copy_now(PINION_COPY_TO_DEVICE, data.get(), cpu.data(), cpu.nbytes());
  }
  return data;
}

}  // namespace

at::Tensor CpuAliases::alias(const at::Tensor& tensor, Access access) {
  const bool staged = is_opaque(tensor.device());
  const bool needs_upload = staged && access != Access::kRead;
  for (TensorPair& pair : tensors_) {
    if (pair.device.is_same(tensor)) {
      pair.needs_upload |= needs_upload;
      return pair.cpu;
    }
  }
  current_stream(tensor.device()).synchronize();
  at::Tensor cpu = compat::view_storage_like(alias_storage(tensor.storage(), staged), tensor);
  // Gaps are uploaded with the elements, so even a tensor that is overwritten needs its gaps.
  if (staged && !(access == Access::kOverwrite && tensor.is_non_overlapping_and_dense())) {
    download(tensor, cpu.storage());
  }
  tensors_.push_back({.device = tensor, .cpu = cpu, .needs_upload = needs_upload});
  return cpu;
}

c10::Storage CpuAliases::alias_storage(const c10::Storage& storage, bool staged) {
  for (const auto& pair : storages_) {
    if (pair.device.is_alias_of(storage)) {
      return pair.cpu;
    }
  }
  // A staged storage is as large as the device's, but pages that are never touched cost nothing.
  c10::Allocator* allocator = c10::GetCPUAllocator();
  c10::Storage cpu = compat::make_storage(
      storage.nbytes(), staged ? allocator->allocate(storage.nbytes()) : borrow(storage), allocator,
      storage.resizable());
  storages_.push_back({.device = storage, .cpu = cpu});
  return cpu;
}

void CpuAliases::write_back() {
  // If the kernel resized a storage, the device's own one changes, so that views of it follow.
  for (const auto& [device, cpu] : storages_) {
    if (is_opaque(device.device())) {
      if (cpu.nbytes() != device.nbytes()) {
        resize_storage(device, cpu.nbytes());
      }
    } else if (cpu.data_ptr().get_deleter() != release_storage) {
      device.set_data_ptr_noswap(move_or_copy(cpu, device.device(), true));
      device.set_nbytes(cpu.nbytes());
    }
  }
  for (const auto& [device, cpu, needs_upload] : tensors_) {
    c10::Storage storage =
        adopt_storage(cpu.storage(), device.device(), cpu.storage().use_count() == 1);
    if (!storage.is_alias_of(device.storage()) || cpu.sizes() != device.sizes() ||
        cpu.strides() != device.strides() || cpu.storage_offset() != device.storage_offset()) {
      compat::point_at(device, std::move(storage), cpu.sizes(), cpu.strides(),
                       cpu.storage_offset());
    }
    if (cpu.is_conj() != device.is_conj()) {
      compat::set_conj(device, cpu.is_conj());
    }
    if (needs_upload) {
      upload(cpu.storage(), device);
    }
  }
}

at::Tensor CpuAliases::adopt(const at::Tensor& result, c10::Device device) {
  for (const auto& pair : tensors_) {
    if (pair.cpu.is_same(result)) {
      return pair.device;
    }
  }
  TORCH_CHECK_NOT_IMPLEMENTED(
      result.layout() == at::kStrided && !result.is_quantized() && !result.is_nested(), device,
      " holds only dense tensors, not sparse, quantized or nested ones; do this on the CPU");
  const bool unshared = result.use_count() == 1 && result.storage().use_count() == 1;
  return compat::view_storage_like(adopt_storage(result.storage(), device, unshared), result);
}

c10::Storage CpuAliases::adopt_storage(const c10::Storage& cpu, c10::Device device, bool may_take) {
  for (const auto& pair : storages_) {
    if (pair.cpu.is_alias_of(cpu)) {
      return pair.device;
    }
  }
  c10::Storage storage = compat::make_storage(cpu.nbytes(), move_or_copy(cpu, device, may_take),
                                              c10::GetAllocator(kDeviceType), true);
  storages_.push_back({.device = storage, .cpu = cpu});
  return storage;
}

}  // namespace pinion
