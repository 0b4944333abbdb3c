// Pinned tensors, and pinning in place. None of this needs the device registered.
#pragma once

#include <ATen/core/Tensor.h>
#include <pinion/export.h>
#include <pinion/pinned_pool.h>

#include <optional>

namespace pinion {

// An uninitialised CPU tensor from the pinned pool.
PINION_API at::Tensor pinned_empty(at::IntArrayRef size,
                                   std::optional<at::ScalarType> dtype = std::nullopt);

// Pins a dense CPU tensor's whole storage where it is, until unpin_() or until that memory is freed
// or moved. Ending a pin waits for pending copies.
PINION_API void pin_(const at::Tensor& tensor);
PINION_API void unpin_(const at::Tensor& tensor);

// Like tensor.is_pinned(), but also correct before register_backend() has been called.
PINION_API bool is_pinned(const at::Tensor& tensor);

}  // namespace pinion
