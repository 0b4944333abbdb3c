// The files of torch.save(): a zip archive with one pickle, and a record for each storage.
#pragma once

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <fstream>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "ops/files/pickle.h"

namespace caffe2::serialize {
class PyTorchStreamReader;
}

namespace pinion {

// Throws c10::Error for whatever is wrong with the file.
class ArchiveReader {
 public:
  explicit ArchiveReader(const std::filesystem::path& path);
  ~ArchiveReader();

  [[nodiscard]] const pickle::Node& root() const { return document_.root(); }

  // On the CPU, wherever it was saved from.
  at::Tensor tensor(const pickle::Node& node);

 private:
  at::Tensor record(const std::string& name);
  at::Tensor storage(const std::string& key);

  std::ifstream file_;
  std::unique_ptr<caffe2::serialize::PyTorchStreamReader> zip_;
  pickle::Document document_;
  std::map<std::string, at::Tensor> storages_;
};

class ArchiveWriter {
 public:
  // Saves a dense tensor's elements as a CPU tensor.
  pickle::Code tensor(const at::Tensor& tensor);

  // If this throws, `path` is as it was.
  void write(const std::filesystem::path& path, const pickle::Code& root) const;

 private:
  std::vector<at::Tensor> tensors_;
};

at::ScalarType read_dtype(const pickle::Node& node);
pickle::Code write_dtype(at::ScalarType dtype);

}  // namespace pinion
