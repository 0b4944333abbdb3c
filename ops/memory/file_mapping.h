// Private mappings of files, which notice when their file is overwritten in place.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <optional>
#include <span>
#include <string>

#include "backend/runtime/internal_api.h"

namespace pinion {

// Processes share the pages, and writes to them never reach the file. If the file is cut short, a
// read past its end gives zeros rather than SIGBUS, so that the reader gets to check_mapped().
struct FileMapping {
  // Throws c10::ValueError, with a clause such as "it is empty". `name` is for messages.
  FileMapping(int descriptor, const std::string& name);

  std::span<char> bytes;
  std::shared_ptr<void> owner;
};

// Throws c10::Error if any of the tensors is in a mapping whose file has been written to since. A
// call after reading proves that what was read is the file's original content. A call before
// reading keeps SIGBUS from ending the process. It makes two system calls for each file, and none
// for other tensors, which may be undefined.
PINION_INTERNAL void check_mapped(at::TensorList tensors);
void check_mapped_address(const void* address);

// The open file that the tensor is mapped from, which lasts as long as the mapping does.
PINION_INTERNAL std::optional<int> mapped_descriptor(const at::Tensor& tensor);

}  // namespace pinion
