#include "ops/memory/pinning.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/from_blob.h>

#include <memory>
#include <utility>

#include "backend/torch/compat.h"
#include "backend/torch/cuda_bridge.h"
#include "backend/torch/pinned_allocator.h"
#include "backend/torch/pool_adapter.h"
#include "backend/torch/process_state.h"
#include "backend/torch/race_check.h"

namespace pinion {
namespace {

// Keeps a range pinned while it lives. It may own the memory, so as to unpin before that is freed.
class Pin {
 public:
  explicit Pin(const c10::Storage& storage)
      : range_(translating_out_of_memory(
            [&] { return &space_for_pinning().pin(storage.mutable_data(), storage.nbytes()); })) {}

  ~Pin() {
    if (race_check::active()) {
      race_check::unpinned(range_->address, range_->size);
    }
    if (!in_forked_child()) {
      installed_pinned_space()->unpin(*range_, memory_);
    }
  }

  Pin(const Pin&) = delete;
  Pin& operator=(const Pin&) = delete;

  c10::DataPtr& memory() { return *memory_; }

 private:
  std::shared_ptr<c10::DataPtr> memory_ = std::make_shared<c10::DataPtr>();
  PinnedRange* range_;
};

void delete_pin(void* pin) {
  delete static_cast<Pin*>(pin);
}

Pin* pin_of(const c10::Storage& storage) {
  return storage.data_ptr().cast_context<Pin>(delete_pin);
}

// Whether PyTorch's pool or another library has pinned the storage. CUDA refuses to pin it again.
bool is_pinned_by_others(const c10::Storage& storage) {
  const PinnedSpace* space = installed_pinned_space();
  const auto* first = static_cast<const std::byte*>(storage.data());
  return space != nullptr && !in_forked_child() && space->driver().cuda_extension() != nullptr &&
         storage.nbytes() > 0 && !is_pinned_address(first) && is_cuda_pinned(first) &&
         is_cuda_pinned(first + storage.nbytes() - 1);
}

// Whether it is pinned in a way that pin_() and unpin_() do not control.
bool is_pinned_by_allocator(const c10::Storage& storage) {
  return pinned_space().pool().owns(storage.data()) || is_pinned_by_others(storage);
}

bool is_dense_cpu(const at::Tensor& tensor) {
  return tensor.defined() && tensor.is_cpu() && tensor.layout() == at::kStrided &&
         compat::is_plain(tensor);
}

const c10::Storage& storage_for(const char* call, const at::Tensor& tensor) {
  TORCH_CHECK_VALUE(is_dense_cpu(tensor), call,
                    ": needs a dense CPU tensor with memory of its own, ", "not ",
                    tensor.toString());
  return tensor.storage();
}

}  // namespace

void pin_(const at::Tensor& tensor) {
  pin_storage(storage_for("pin_", tensor));
}

void unpin_(const at::Tensor& tensor) {
  unpin_storage(storage_for("unpin_", tensor));
}

bool is_pinned(const at::Tensor& tensor) {
  return (is_dense_cpu(tensor) && is_pinned_storage(tensor.storage())) || tensor.is_pinned();
}

at::Tensor pinned_empty(at::IntArrayRef size, std::optional<at::ScalarType> dtype) {
  return at::detail::empty_generic(size, pinned_allocator(),
                                   c10::DispatchKeySet(c10::DispatchKey::CPU),
                                   c10::dtype_or_default(dtype), std::nullopt);
}

void pin_storage(const c10::Storage& storage) {
  if (is_pinned_by_allocator(storage) || pin_of(storage) != nullptr) {
    return;
  }
  if (storage.nbytes() == 0) {  // it has no address to keep
    storage.set_data_ptr_noswap(pinned_allocator()->allocate(0));
    return;
  }
  auto pin = std::make_unique<Pin>(storage);
  c10::DataPtr& memory = pin->memory();
  memory = storage.set_data_ptr({storage.mutable_data(), pin.release(), delete_pin, at::kCPU});
}

at::Tensor hold_pinned(const c10::Storage& storage) {
  if (is_pinned_by_allocator(storage)) {  // a second pin would unlock the pool's pages when it ends
    return {};
  }
  return at::for_blob(nullptr, {0})
      .context(new Pin(storage), delete_pin)
      .target_device(at::kCPU)
      .make_tensor();
}

void unpin_storage(const c10::Storage& storage) {
  if (Pin* pin = pin_of(storage)) {
    storage.set_data_ptr_noswap(std::move(pin->memory()));
    pinned_space().driver().deferred_frees().retry();
  } else if (storage.nbytes() == 0) {
    storage.set_data_ptr_noswap(c10::DataPtr(nullptr, at::kCPU));
  } else {
    TORCH_CHECK_VALUE(!is_pinned_storage(storage),
                      "unpin_: this memory is from the pinned pool, or pinned through another "
                      "tensor. Use clone() for an unpinned copy");
  }
}

bool is_pinned_in_place(const c10::Storage& storage) {
  return pin_of(storage) != nullptr;
}

bool is_pinned_storage(const c10::Storage& storage) {
  return is_pinned_address(storage.data()) || is_pinned_by_others(storage);
}

}  // namespace pinion
