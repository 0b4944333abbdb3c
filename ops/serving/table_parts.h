// What a published file holds of one table. docs/architecture.md describes the format.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string>
#include <vector>

#include "ops/embedding/index.h"
#include "ops/files/safetensors.h"

namespace pinion::serving {

class FileParts {
 public:
  explicit FileParts(int64_t bits) : bits_(bits) {}

  // A delta can only follow a base that has the same description.
  void describe(const std::string& prefix, const hash::KeyType& type, const at::Tensor& weight);
  // These throw c10::ValueError for a row that cannot be quantised.
  void add_whole(const std::string& prefix, const embedding::Index& index,
                 const at::Tensor& weight);
  void add_rows(const std::string& prefix, const embedding::Index& index, const at::Tensor& weight,
                const std::vector<int64_t>& rows);
  // Adds nothing if there are none.
  void add_keys(const std::string& items, const std::string& text, const Keys& keys);

  [[nodiscard]] int64_t bytes_of_row(const at::Tensor& weight) const;

  void write(const std::filesystem::path& path);

  safetensors::Metadata metadata;

 private:
  void add_values(const std::string& prefix, const Keys& keys, const at::Tensor& rows);

  int64_t bits_;
  safetensors::Named tensors_;
};

}  // namespace pinion::serving
