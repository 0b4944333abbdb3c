#include "ops/memory/file_mapping.h"

#include <utility>

#include "backend/files/mapping.h"
#include "backend/torch/compat.h"
#include "backend/torch/errors.h"

namespace pinion {

void check_mapped_address(const void* address) {
  with_torch_errors([&] { check_mapping(address); });
}

std::optional<int> mapped_descriptor(const at::Tensor& tensor) {
  return descriptor_of_mapping(compat::host_storage_address(tensor));
}

void check_mapped(at::TensorList tensors) {
  const void* last = nullptr;
  for (const at::Tensor& tensor : tensors) {
    const void* mapping = mapping_at(compat::host_storage_address(tensor));
    if (mapping != nullptr && std::exchange(last, mapping) != mapping) {
      check_mapped_address(mapping);
    }
  }
}

}  // namespace pinion
