// The device's ATen kernels. `aten` is a library for that namespace and the PrivateUse1 key.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

namespace pinion {

void register_factories(torch::Library& aten);
void register_views(torch::Library& aten);
void register_storage_ops(torch::Library& aten);
void register_copy(torch::Library& aten);
// For opaque devices, where item() is a copy.
void register_item(torch::Library& aten);
// Also for the AutogradPrivateUse1 key.
void register_data_assignment(torch::Library& aten);
// For the CompositeImplicitAutograd key, so that a vendor's kernel takes priority.
void register_recurrent_cells(torch::Library& aten);
// For the AutocastPrivateUse1 key. `all` is a library for the namespace "_".
void register_autocast(torch::Library& aten, torch::Library& all);
// Also for the SparsePrivateUse1 key.
void register_collectives(torch::Library& c10d);
void register_attention();

// Whether Pinion or a vendor has registered a kernel under the operator's own name.
inline bool has_device_kernel(const c10::OperatorHandle& op) {
  return op.hasKernelForDispatchKey(c10::DispatchKey::PrivateUse1);
}

// Registrations last as long as their library, so it is never destroyed.
inline torch::Library& make_library(const char* space, c10::DispatchKey key) {
  return *new torch::Library(torch::Library::IMPL, space, key, __FILE__, __LINE__);
}

}  // namespace pinion
