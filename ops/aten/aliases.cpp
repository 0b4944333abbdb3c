#include "ops/aten/aliases.h"

#include <algorithm>
#include <utility>

#include "backend/torch/compat.h"
#include "backend/torch/compat_sparse.h"
#include "backend/torch/cuda_bridge.h"
#include "backend/torch/device_allocator.h"
#include "backend/torch/guard.h"
#include "backend/torch/process_state.h"
#include "ops/aten/staging.h"

namespace pinion {
namespace {

// A borrowed DataPtr holds a reference to the lending storage, which may lose its other owners.
void release_storage(void* storage) {
  c10::raw::intrusive_ptr::decref(static_cast<c10::StorageImpl*>(storage));
}

// Always mutable: some kernels write to arguments that their schema calls read-only.
c10::DataPtr borrow(const c10::Storage& storage, c10::Device device) {
  void* address = storage.mutable_data();
  return {address, c10::Storage(storage).unsafeReleaseStorageImpl(), release_storage, device};
}

// Memory from outside the pool (staged, or from a worker thread or another library) is copied.
c10::DataPtr move_or_copy(const c10::Storage& alias, c10::Device device, bool may_take) {
  if (alias.device_type() == c10::kCUDA) {
    return adopt_cuda_memory(alias, device);
  }
  if (is_device_memory(alias.data_ptr())) {
    if (may_take) {
      return compat::take_data(alias, device);
    }
    if (runtime().device(device.index()).pool().owns(alias.data())) {
      return borrow(alias, device);
    }
  }
  c10::DataPtr data = allocate_on(device, alias.nbytes());
  if (data && alias.data() != nullptr) {
    current_stream(device).copy_now(PINION_COPY_TO_DEVICE, data.get(), alias.data(),
                                    alias.nbytes());
  }
  return data;
}

}  // namespace

void refuse_layout(c10::Device device) {
  TORCH_CHECK_NOT_IMPLEMENTED(false, device,
                              " holds no quantized or oneDNN tensors. Use dequantize() or "
                              "to_dense(), or keep this part on the CPU");
}

// A kernel that threw may have queued work on memory that is about to be freed.
Aliases::~Aliases() {
  for (const auto& [own, cuda] : handed_over_) {
    own->driver().deferred_frees().attempt([own, cuda] { own->wait(*cuda); });
  }
  for (const c10::Stream& stream : replaced_) {
    exchange_cuda_stream(stream);
  }
}

bool Aliases::stages(c10::Device device) const {
  return kind_ == c10::kCPU && is_opaque(device);
}

void Aliases::follow(c10::Device device) {
  const Stream& own = current_stream(device);
  if (kind_ == c10::kCPU) {
    own.synchronize();
  } else if (const auto same = keeps_cuda_stream_ ? std::nullopt : as_cuda_stream(own)) {
    if (const c10::Stream previous = exchange_cuda_stream(*same); previous != *same) {
      replaced_.push_back(previous);
    }
  } else if (std::ranges::none_of(handed_over_, [&](auto pair) { return pair.first == &own; })) {
    const Stream& cuda = cuda_stream(current_cuda_stream(device.index()));
    cuda.wait(own);
    handed_over_.emplace_back(&own, &cuda);
  }
}

at::Tensor Aliases::alias(const at::Tensor& tensor, Access access) {
  if (compat::is_sparse(tensor)) {
    return alias_sparse(tensor, access != Access::kRead);
  }
  const bool staged = stages(tensor.device());
  const bool needs_upload = staged && access != Access::kRead;
  for (TensorPair& pair : tensors_) {
    if (pair.device.is_same(tensor)) {
      pair.needs_upload |= needs_upload;
      return pair.alias;
    }
  }
  follow(tensor.device());
  at::Tensor alias = compat::view_storage_like(alias_storage(tensor.storage(), staged), tensor);
  if (staged && access != Access::kOverwrite) {
    staged_bytes_ += download(tensor, alias.storage());
  }
  tensors_.push_back({.device = tensor, .alias = alias, .needs_upload = needs_upload});
  if (staged && access == Access::kPatch) {
    tensors_.back().before = copy_of_download(tensor, alias.storage());
  }
  return alias;
}

at::Tensor Aliases::alias_sparse(const at::Tensor& tensor, bool written) {
  compat::SparseParts parts = compat::sparse_parts(tensor);
  for (at::Tensor& part : parts) {
    part = alias(part, written ? Access::kUpdate : Access::kRead);
  }
  for (SparsePair& pair : sparse_) {
    if (pair.device.is_same(tensor)) {
      pair.written |= written;
      return pair.alias;
    }
  }
  sparse_.push_back(
      {.device = tensor, .alias = compat::make_sparse_like(tensor, parts), .written = written});
  return sparse_.back().alias;
}

c10::Storage Aliases::alias_storage(const c10::Storage& storage, bool staged) {
  for (const auto& pair : storages_) {
    if (pair.device.is_alias_of(storage)) {
      return pair.alias;
    }
  }
  // A staged storage is as large as the device's, but pages that are never touched cost nothing.
  c10::Allocator* allocator = c10::GetAllocator(kind_);
  const c10::Device target =
      kind_ == c10::kCPU ? c10::Device(kind_) : c10::Device(kind_, storage.device().index());
  c10::Storage alias = compat::make_storage(
      storage.nbytes(), staged ? allocator->allocate(storage.nbytes()) : borrow(storage, target),
      allocator, storage.resizable());
  storages_.push_back({.device = storage, .alias = alias});
  return alias;
}

void Aliases::write_back() {
  for (; !handed_over_.empty(); handed_over_.pop_back()) {
    handed_over_.back().first->wait(*handed_over_.back().second);
  }
  // If the kernel resized a storage, update the device storage in place so its views see that.
  for (const auto& [device, alias] : storages_) {
    if (stages(device.device())) {
      if (alias.nbytes() != device.nbytes()) {
        resize_storage(device, alias.nbytes());
      }
    } else if (alias.data_ptr().get_deleter() != release_storage) {
      device.set_data_ptr_noswap(move_or_copy(alias, device.device(), true));
      device.set_nbytes(alias.nbytes());
    }
  }
  for (const auto& [device, alias, needs_upload, before] : tensors_) {
    c10::Storage storage =
        adopt_storage(alias.storage(), device.device(), alias.storage().use_count() == 1);
    if (!device.is_nested() &&
        (!storage.is_alias_of(device.storage()) || alias.sizes() != device.sizes() ||
         alias.strides() != device.strides() ||
         alias.storage_offset() != device.storage_offset())) {
      compat::point_at(device, std::move(storage), alias.sizes(), alias.strides(),
                       alias.storage_offset());
    }
    if (alias.is_conj() != device.is_conj()) {
      compat::set_conj(device, alias.is_conj());
    }
    if (needs_upload) {
      staged_bytes_ += upload(alias.storage(), device, before);
    }
  }
  for (const SparsePair& pair : sparse_) {
    if (pair.written) {
      write_back_sparse(pair);
    }
  }
}

// The kernel may have kept each part, replaced it, or made it another view of the same storage.
void Aliases::write_back_sparse(const SparsePair& pair) {
  const c10::Device device = pair.device.device();
  compat::SparseParts parts = compat::sparse_parts(pair.alias);
  for (at::Tensor& part : parts) {
    const auto is_part = [&](const TensorPair& known) { return known.alias.is_same(part); };
    const auto holds_part = [&](const StoragePair& known) {
      return known.alias.is_alias_of(part.storage());
    };
    const bool new_view =
        std::ranges::none_of(tensors_, is_part) && std::ranges::any_of(storages_, holds_part);
    const at::Tensor own = adopt(part, device);
    if (new_view && stages(device)) {
      staged_bytes_ += upload(part.storage(), own);
    }
    part = own;
  }
  compat::set_sparse_parts(pair.device, pair.alias, parts);
}

at::Tensor Aliases::adopt(const at::Tensor& result, c10::Device device) {
  for (const auto& pair : tensors_) {
    if (pair.alias.is_same(result)) {
      return pair.device;
    }
  }
  for (const auto& pair : sparse_) {
    if (pair.alias.is_same(result)) {
      return pair.device;
    }
  }
  if (result.device().type() != kind_) {  // some CUDA kernels return seeds and sizes on the CPU
    return result;
  }
  if (compat::is_sparse(result)) {
    compat::SparseParts parts = compat::sparse_parts(result);
    for (at::Tensor& part : parts) {
      part = adopt(part, device);
    }
    return compat::make_sparse_like(result, parts);
  }
  if (result.layout() != at::kStrided || result.is_quantized()) {
    refuse_layout(device);
  }
  const bool unshared = result.use_count() == 1 && result.storage().use_count() == 1;
  return compat::view_storage_like(adopt_storage(result.storage(), device, unshared), result);
}

c10::Storage Aliases::adopt_storage(const c10::Storage& alias, c10::Device device, bool may_take) {
  for (const auto& pair : storages_) {
    if (pair.alias.is_alias_of(alias)) {
      return pair.device;
    }
  }
  staged_bytes_ += stages(device) ? static_cast<int64_t>(alias.nbytes()) : 0;
  c10::Storage storage = compat::make_storage(alias.nbytes(), move_or_copy(alias, device, may_take),
                                              c10::GetAllocator(kDeviceType), true);
  storages_.push_back({.device = storage, .alias = alias});
  return storage;
}

}  // namespace pinion
