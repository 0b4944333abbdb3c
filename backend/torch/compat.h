// Every use of PyTorch's private C++ API, and every difference between its versions.
#pragma once

#include <ATen/NestedTensorImpl.h>
#include <ATen/SavedTensorHooks.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/_lazy_clone.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceType.h>
#include <c10/core/GradMode.h>
#include <c10/core/StorageImpl.h>
#include <c10/core/impl/COW.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include <utility>

namespace pinion {

inline constexpr c10::DeviceType kDeviceType = c10::DeviceType::PrivateUse1;

inline bool is_pinion(const at::TensorBase& tensor) {
  return tensor.device().type() == kDeviceType;
}

namespace compat {

// Where a CPU generator's state has eight bytes, `normal_x`, that it saves as zeros and never
// reads.
inline constexpr size_t kSpareGeneratorBytes = 5016;

// Older versions have BACKEND_DEFAULT where newer ones have the TIMING bit. Both are 1.
inline bool wants_timing(c10::EventFlag flag) {
  return (static_cast<unsigned>(flag) & 1U) != 0;
}

// Null for a tensor that has no memory on the CPU. Unlike data_ptr(), it accepts traced tensors.
inline const void* host_storage_address(const at::Tensor& tensor) {
  return tensor.defined() && tensor.is_cpu() && tensor.has_storage()
             ? tensor.storage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().get()
             : nullptr;
}

inline c10::Storage make_storage(size_t bytes, c10::DataPtr data, c10::Allocator* allocator,
                                 bool resizable) {
  return c10::make_intrusive<c10::StorageImpl>(c10::StorageImpl::use_byte_size_t(),
                                               static_cast<int64_t>(bytes), std::move(data),
                                               allocator, resizable);
}

// A view of `storage`, on that storage's device, with the dtype, sizes and strides of `like`.
inline at::TensorBase view_storage_like(c10::Storage storage, const at::TensorBase& like) {
  const c10::DispatchKeySet keys(
      c10::computeDispatchKey(std::nullopt, std::nullopt, storage.device()));
  if (like.is_nested()) {
    const auto& nested = *static_cast<at::native::NestedTensorImpl*>(like.unsafeGetTensorImpl());
    return at::detail::make_tensor_base<at::native::NestedTensorImpl>(
        std::move(storage),
        keys.remove(c10::DispatchKey::Dense).add(c10::DispatchKey::NestedTensor), like.dtype(),
        nested.get_nested_sizes(), nested.get_nested_strides(), nested.get_storage_offsets());
  }
  auto tensor =
      at::detail::make_tensor_base<c10::TensorImpl>(std::move(storage), keys, like.dtype());
  c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  impl.set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  if (like.is_conj() || like.is_neg()) {
    impl._set_conj(like.is_conj());
    impl._set_neg(like.is_neg());
  }
  if (like.unsafeGetTensorImpl()->is_wrapped_number()) {
    impl.set_wrapped_number(true);
  }
  return tensor;
}

// A view of a plain tensor's storage that autograd knows nothing of. It takes a fifth of the time
// of an operator. `offset` is in elements of `dtype`, and the caller has checked the bounds.
inline at::Tensor view_of(const at::Tensor& base, at::ScalarType dtype, c10::IntArrayRef sizes,
                          c10::IntArrayRef strides, int64_t offset) {
  at::Tensor view = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(base.storage()),
      c10::DispatchKeySet(c10::computeDispatchKey(std::nullopt, std::nullopt, base.device())),
      c10::scalarTypeToTypeMeta(dtype));
  view.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return view;
}

// Whether only PyTorch's operators can write to the memory: it is from the CPU's own allocator, and
// NumPy has no view of it.
inline bool can_copy_on_write(const at::Tensor& tensor) {
  const c10::DataPtr& data = tensor.storage().data_ptr();
  return tensor.is_cpu() && tensor.storage().resizable() &&
         (data.get_deleter() == c10::GetDefaultCPUAllocator()->raw_deleter() ||
          c10::impl::cow::is_cow_data_ptr(data));
}

// A copy that shares the memory until one of the two is written.
inline at::Tensor copy_on_write(const at::Tensor& tensor) {
  return at::_lazy_clone(tensor);
}

// Makes an existing tensor a view of `storage`. The caller has checked the bounds.
inline void point_at(const at::TensorBase& tensor, c10::Storage storage, c10::IntArrayRef sizes,
                     c10::IntArrayRef strides, int64_t offset) {
  c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  impl.set_storage_keep_dtype(std::move(storage));
  impl.set_sizes_and_strides(sizes, strides, offset);
}

// The same with the memory of `other`, which has the tensor's dtype and device.
inline void point_at(const at::TensorBase& tensor, const at::TensorBase& other) {
  point_at(tensor, other.storage(), other.sizes(), other.strides(), other.storage_offset());
}

inline void restride(const at::TensorBase& tensor, c10::MemoryFormat format) {
  tensor.unsafeGetTensorImpl()->empty_tensor_restride(format);
}

inline void set_conj(const at::TensorBase& tensor, bool conjugate) {
  tensor.unsafeGetTensorImpl()->_set_conj(conjugate);
}

// Whether a transform or a subclass stands between operators and the tensor's memory.
inline bool is_wrapper(const at::TensorBase& tensor) {
  using c10::DispatchKey;
  constexpr c10::DispatchKeySet kWrappers({DispatchKey::Python, DispatchKey::Functionalize,
                                           DispatchKey::FuncTorchBatched, DispatchKey::Batched,
                                           DispatchKey::FuncTorchGradWrapper});
  return tensor.key_set().has_any(kWrappers);
}

// Whether it has one storage with real memory, which operators use directly.
inline bool is_plain(const at::TensorBase& tensor) {
  return tensor.has_storage() && !is_wrapper(tensor) && !tensor.is_meta();
}

inline bool has_dispatch_mode() {
  return c10::impl::dispatch_mode_enabled();
}

// Whether this thread's operators go through autograd. Those that a kernel calls do not.
inline bool is_above_autograd() {
  return !c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::AutogradFunctionality);
}

// Whether autograd would give the tensors that an operator saves to the program's hook.
inline bool may_pack_saved_tensors() {
  return !at::SavedTensorDefaultHooks::get_tls_state().stack.empty() &&
         c10::GradMode::is_enabled() && is_above_autograd();
}

// Whether it stands for a Python number.
inline bool is_wrapped_number(const at::TensorBase& tensor) {
  return tensor.unsafeGetTensorImpl()->is_wrapped_number();
}

// Newer versions have no named tensors.
template <class Tensor>
bool has_names([[maybe_unused]] const Tensor& tensor) {
  if constexpr (requires { tensor.has_names(); }) {
    return tensor.has_names();
  }
  return false;
}

// Whether `tensor.data = other` may be done. PyTorch's list of dense backends lacks PrivateUse1.
inline bool can_set_data(const at::Tensor& tensor, const at::Tensor& other) {
  const auto is_ordinary = [](c10::DispatchKeySet keys) {
    using enum c10::BackendComponent;
    return keys.has_any(c10::DispatchKeySet(c10::DispatchKey::Dense)) &&
           keys.has_any(c10::DispatchKeySet({CPUBit, CUDABit, PrivateUse1Bit}));
  };
  return tensor.unsafeGetTensorImpl()->has_compatible_shallow_copy_type(other.key_set()) ||
         (is_ordinary(tensor.key_set()) && is_ordinary(other.key_set()));
}

// PyTorch uses an external CUDA stream's address as its stream id.
inline c10::Stream external_cuda_stream(c10::DeviceIndex device, void* native) {
  return c10::Stream(c10::Stream::UNSAFE, {c10::kCUDA, device},
                     reinterpret_cast<c10::StreamId>(native));
}

// Whether the tensor takes part in forward-mode differentiation.
inline bool has_tangent(const at::Tensor& tensor) {
  return tensor._fw_grad(/*level=*/0).defined();
}

// Tells autograd that a kernel wrote to the tensor.
inline void mark_written(const at::TensorBase& tensor) {
  if (!tensor.is_inference()) {
    tensor.unsafeGetTensorImpl()->bump_version();
  }
}

// The same, but aliases do not see it, or any later write. They must have other memory by now.
inline void mark_replaced(const at::TensorBase& tensor) {
  if (!tensor.is_inference()) {
    tensor.unsafeGetTensorImpl()->set_version_counter(c10::VariableVersion(tensor._version() + 1));
  }
}

// Whether another tensor, or a Python variable, refers to the tensor's storage. Once a storage has
// had a Python object, it keeps that, and that holds a reference.
inline bool storage_has_other_users(const at::TensorBase& tensor) {
  const c10::Storage& storage = tensor.storage();
  const bool has_idle_object = storage.unsafeGetStorageImpl()->pyobj_slot()->has_unique_reference();
  return storage.use_count() > (has_idle_object ? 2 : 1);
}

// The version counter, which the tensor shares with its views.
inline int64_t write_count(const at::TensorBase& tensor) {
  return tensor.is_inference() ? 0 : tensor._version();
}

// A sparse tensor whose indices are known to be in bounds.
inline at::Tensor sparse_of(const at::Tensor& indices, const at::Tensor& values,
                            c10::IntArrayRef size, bool coalesced = false) {
  return at::_sparse_coo_tensor_unsafe(indices, values, size, values.options().layout(at::kSparse),
                                       coalesced);
}

inline at::Tensor sparse_rows(const at::Tensor& rows, const at::Tensor& values,
                              c10::SymIntArrayRef size) {
  return at::_sparse_coo_tensor_unsafe_symint(rows.unsqueeze(0), values, size,
                                              values.options().layout(at::kSparse));
}

// The indices and the values, even if the tensor is not coalesced.
inline std::pair<at::Tensor, at::Tensor> indices_and_values(const at::Tensor& sparse) {
  return {sparse._indices(), sparse._values()};
}

// Does not keep the tensor alive.
class WeakTensor {
 public:
  explicit WeakTensor(const at::Tensor& tensor) : impl_(tensor.getIntrusivePtr()) {}

  [[nodiscard]] bool expired() const { return impl_.expired(); }
  [[nodiscard]] bool is(const at::Tensor& tensor) const {
    return impl_._unsafe_get_target() == tensor.unsafeGetTensorImpl();
  }
  // Undefined if it is gone.
  [[nodiscard]] at::Tensor lock() const { return at::Tensor(impl_.lock()); }

 private:
  c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> impl_;
};

// Takes the memory out of a storage that nobody else holds.
inline c10::DataPtr take_data(const c10::Storage& storage, c10::Device device) {
  c10::DataPtr data = storage.set_data_ptr(c10::DataPtr());
  data.unsafe_set_device(device);
  return data;
}

}  // namespace compat
}  // namespace pinion
