// For check-operators: gives a kernel copies of its memory, between bytes that it must not write.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "backend/runtime/internal_api.h"
#include "ops/aten/driver/shapes.h"

namespace pinion {

// From now on each kernel of the driver runs between guards, which takes several waits.
PINION_INTERNAL void guard_kernels();
bool kernels_are_guarded();

// The guards, and results that a kernel must write before it reads them, are NaN in every floating
// type.
class Guards {
 public:
  Guards(c10::Device device, Values arguments, std::span<const at::Tensor> results);

  // Where the copy of one of those tensors is.
  [[nodiscard]] void* address_of(const at::Tensor& tensor) const;

  // Throws if a guard has changed, or any tensor of a call that was declined. Otherwise it copies
  // what the kernel wrote to the tensors themselves.
  void finish(const std::string& name, bool handled) const;

 private:
  struct Block {
    c10::Storage original;
    std::vector<uint8_t> image;  // as it was uploaded, guards included
    c10::DataPtr copy;
  };

  void add(const c10::Storage& original, bool is_read);

  c10::Device device_;
  std::vector<Block> blocks_;
};

}  // namespace pinion
