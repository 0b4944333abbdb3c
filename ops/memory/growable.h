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
  // With `rewrites`, the caller will change existing rows, so the tensor leaves any memory that
  // someone else holds. It also leaves memory that has become much too large.
  Resize(at::Tensor tensor, int64_t rows, bool rewrites);

  // The tensor as it will be. On the CPU, it may get its existing rows only in commit().
  [[nodiscard]] const at::Tensor& result() const { return resized_.defined() ? resized_ : tensor_; }

  void commit() noexcept;

 private:
  at::Tensor tensor_;
  at::Tensor resized_;   // undefined if the size and the memory stay
  bool drains_ = false;  // commit() moves the rows
};

}  // namespace pinion
