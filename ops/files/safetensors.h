// Named tensors in a safetensors file.
#pragma once

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "backend/files/contents.h"

namespace pinion::safetensors {

using Metadata = std::map<std::string, std::string>;
using Named = std::vector<std::pair<std::string, at::Tensor>>;

// The tensors may be on any device, and have at least one dimension. The data of the one at the
// place `aligned` starts a cache line. If this throws, the file is unchanged.
void write(const std::filesystem::path& path, const Metadata& metadata, const Named& tensors,
           size_t aligned);

// It has a separate storage, which keeps the mapping alive. Throws c10::ValueError, with a clause
// that names `dtype`, unless this PyTorch has that.
at::Tensor tensor_of(const Array& array, const std::string& dtype, const FileMapping& mapping);

}  // namespace pinion::safetensors
