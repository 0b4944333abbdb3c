// Tensors in the mappings of backend/files/mapping.h.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "backend/runtime/internal_api.h"

namespace pinion {

// Throws c10::Error if any of the tensors is in a mapping whose file has been written to since. A
// call after reading proves that what was read is the file's original content. A call before
// reading keeps SIGBUS from ending the process. It makes two system calls for each file, and none
// for other tensors, which may be undefined.
PINION_INTERNAL void check_mapped(at::TensorList tensors);
void check_mapped_address(const void* address);

// The open file that the tensor is mapped from, which lasts as long as the mapping does.
PINION_INTERNAL std::optional<int> mapped_descriptor(const at::Tensor& tensor);

}  // namespace pinion
