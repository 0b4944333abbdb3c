// Named tensors in a safetensors file.
#pragma once

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "ops/files/safetensors_header.h"
#include "ops/memory/file_mapping.h"

namespace pinion::safetensors {

using Metadata = std::map<std::string, std::string>;
using Named = std::vector<std::pair<std::string, at::Tensor>>;

// The tensors may be on any device, and have at least one dimension. The second tensor's data is
// aligned to a cache line. A dtype that the format lacks is stored as bytes, with one more
// dimension. If this throws, the file is unchanged.
void write(const std::filesystem::path& path, const Metadata& metadata, const Named& tensors);

// Members throw c10::ValueError, with a clause such as "it is cut short".
class MappedFile {
 public:
  // With `verify` it reads all of the file, and otherwise only the header.
  MappedFile(int descriptor, const std::string& name, bool verify);

  [[nodiscard]] const std::string& metadata(const std::string& name) const;
  [[nodiscard]] bool has(std::string_view tensor) const;
  // Each returned tensor has a separate storage, which keeps the mapping alive.
  [[nodiscard]] at::Tensor tensor(std::string_view name, at::ScalarType dtype) const;

 private:
  FileMapping mapping_;
  Header header_;
};

}  // namespace pinion::safetensors
