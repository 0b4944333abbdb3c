// The part of compat.h that takes sparse tensors apart and puts them together.
#pragma once

#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/SmallVector.h>

namespace pinion::compat {

// The dense tensors that hold a sparse one: its one or two tensors of indices, then its values.
using SparseParts = c10::SmallVector<at::Tensor, 3>;

// COO or any compressed layout.
inline bool is_sparse(const at::TensorBase& tensor) {
  return tensor.is_sparse() || tensor.unsafeGetTensorImpl()->is_sparse_compressed();
}

inline at::SparseTensorImpl& as_coo(const at::TensorBase& tensor) {
  return *static_cast<at::SparseTensorImpl*>(tensor.unsafeGetTensorImpl());
}

inline at::SparseCsrTensorImpl& as_compressed(const at::TensorBase& tensor) {
  return *static_cast<at::SparseCsrTensorImpl*>(tensor.unsafeGetTensorImpl());
}

inline SparseParts sparse_parts(const at::TensorBase& tensor) {
  if (tensor.is_sparse()) {
    return {as_coo(tensor).indices(), as_coo(tensor).values()};
  }
  const at::SparseCsrTensorImpl& impl = as_compressed(tensor);
  return {impl.compressed_indices(), impl.plain_indices(), impl.values()};
}

// Gives `tensor` the shape of `like`, and uses `parts` as its components without copying them.
inline void set_sparse_parts(const at::TensorBase& tensor, const at::TensorBase& like,
                             const SparseParts& parts) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  if (tensor.is_sparse()) {
    const at::SparseTensorImpl& model = as_coo(like);
    as_coo(tensor).raw_resize_(model.sparse_dim(), model.dense_dim(), like.sizes());
    as_coo(tensor).set_indices_and_values_unsafe(parts[0], parts[1]);
    as_coo(tensor).set_coalesced(model.coalesced());
  } else {
    as_compressed(tensor).set_layout(like.layout());
    as_compressed(tensor).set_member_tensors(parts[0], parts[1], parts[2], like.sizes());
  }
}

// A tensor with the layout and shape of `like`, on the device of its parts.
inline at::Tensor make_sparse_like(const at::TensorBase& like, const SparseParts& parts) {
  const c10::Device device = parts.back().device();
  const c10::DeviceGuard guard(device);  // a new COO tensor is on the current device
  const c10::DispatchKeySet keys(c10::computeDispatchKey(std::nullopt, like.layout(), device));
  at::Tensor tensor = like.is_sparse()
                          ? at::detail::make_tensor<at::SparseTensorImpl>(keys, like.dtype())
                          : at::detail::make_tensor<at::SparseCsrTensorImpl>(
                                keys, device, like.layout(), like.dtype());
  set_sparse_parts(tensor, like, parts);
  return tensor;
}

// `tensor.data = other` across devices. PyTorch's version refuses a PrivateUse1 COO tensor, and
// leaves a compressed tensor's components on their old device.
inline void set_sparse_data(const at::TensorBase& tensor, const at::TensorBase& other) {
  tensor.unsafeGetTensorImpl()->TensorImpl::shallow_copy_from(other.getIntrusivePtr());
  set_sparse_parts(tensor, other, sparse_parts(other));
}

}  // namespace pinion::compat
