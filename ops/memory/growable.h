// Changes the number of rows of a tensor that graphs, optimizers and users hold on to.
//
// The spare capacity is behind the end of the storage, so a saved tensor has only its own rows. A
// large CPU tensor grows into reserved addresses, and so is not copied again.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

#include "backend/runtime/internal_api.h"

namespace pinion {

// at::empty(), for a tensor that may grow later.
at::Tensor growable_empty(at::IntArrayRef size, const at::TensorOptions& options);

// Whether the memory is known not to be shared with another process.
PINION_INTERNAL bool is_private_memory(const at::Tensor& tensor);

// The constructor does everything that can fail. The tensor is unchanged until commit().
class Resize {
 public:
  // If `memory` is defined, it starts with the tensor's rows, and the tensor moves into it.
  Resize(at::Tensor tensor, int64_t rows, const at::Tensor& memory);

  // The uninitialised rows that are added. Call it only if the tensor grows.
  [[nodiscard]] at::Tensor added() const;

  void commit() noexcept;

 private:
  at::Tensor tensor_;
  at::Tensor resized_;   // undefined if the size stays
  bool drains_ = false;  // commit() moves the rows
};

}  // namespace pinion
