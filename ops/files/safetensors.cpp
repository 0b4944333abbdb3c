#include "ops/files/safetensors.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <cstring>
#include <shared_mutex>

#include "backend/files/new_file.h"
#include "backend/runtime/table_locks.h"
#include "backend/torch/errors.h"
#include "ops/files/dtype_names.h"
#include "ops/memory/file_mapping.h"

namespace pinion::safetensors {
namespace {

Entry entry_for(const std::string& name, const at::Tensor& tensor, uint64_t begin) {
  const char* code = code_of(name_of(tensor.scalar_type()));
  Entry entry{.name = name,
              .dtype = code != nullptr ? code : "U8",
              .shape = tensor.sizes().vec(),
              .begin = begin,
              .end = begin + tensor.nbytes()};
  if (code == nullptr) {
    entry.shape.push_back(tensor.element_size());
  }
  return entry;
}

// Writes whole blocks, which the page cache can keep on huge pages. It checksums its own copy of
// each block, so the file is valid even if another thread writes to a tensor meanwhile.
class BlockWriter {
 public:
  BlockWriter(NewFile& file, size_t header_bytes) : file_(file), skipped_(header_bytes) {
    add(std::string(header_bytes, '\0'));
  }

  void add(const at::Tensor& tensor) {
    if (tensor.numel() == 0) {
      return;
    }
    const auto rows = std::max<int64_t>(1, kBlockBytes / (tensor.nbytes() / tensor.size(0)));
    for (int64_t first = 0; first < tensor.size(0) && !file_.failed(); first += rows) {
      const std::shared_lock reading(memory_gate());
      const at::Tensor part =
          tensor.slice(0, first, first + rows).cpu().resolve_conj().resolve_neg().contiguous();
      add({static_cast<const char*>(part.const_data_ptr()), part.nbytes()});
    }
  }

  uint64_t finish() {
    if (!block_.empty()) {
      flush();
    }
    return combined(checksums_);
  }

 private:
  void add(std::string_view bytes) {
    while (!bytes.empty()) {
      const std::string_view piece = bytes.substr(0, kBlockBytes - block_.size());
      bytes.remove_prefix(piece.size());
      if (block_.append(piece).size() == kBlockBytes) {
        flush();
      }
    }
  }

  void flush() {
    const size_t skipped = std::min(skipped_, block_.size());
    skipped_ -= skipped;
    checksums_.push_back(checksum(std::string_view(block_).substr(skipped)));
    file_.write(block_.data(), block_.size());
    block_.clear();
  }

  NewFile& file_;
  std::string block_;
  size_t skipped_;
  std::vector<uint64_t> checksums_;
};

}  // namespace

void write(const std::filesystem::path& path, const Metadata& metadata, const Named& tensors,
           size_t aligned) {
  Header header{.metadata = metadata, .entries = {}};
  header.metadata.insert({{"format", "pt"}, {"pinion_version", std::to_string(kFileVersion)}});
  uint64_t end = 0;
  for (const auto& [name, tensor] : tensors) {
    end = header.entries.emplace_back(entry_for(name, tensor, end)).end;
  }
  const uint64_t line = aligned < tensors.size() ? header.entries[aligned].begin : 0;
  with_torch_errors([&] {
    NewFile file(path);
    BlockWriter blocks(file, encode(header, line).size());
    for (const auto& [name, tensor] : tensors) {
      check_mapped(tensor);
      blocks.add(tensor.detach());
      check_mapped(tensor);
    }
    header.data_checksum = blocks.finish();
    file.rewrite_start(encode(header, line));
    file.commit();
  });
}

at::Tensor tensor_of(const Array& array, const std::string& dtype, const FileMapping& mapping) {
  const at::ScalarType type = known_dtype(dtype);
  TORCH_CHECK_VALUE(c10::elementSize(type) == array.element_bytes, "a tensor of its is not ",
                    dtype);
  const auto keep = [owner = mapping.owner](void*) {};
  return array.bytes == 0
             ? at::empty(array.shape, type)
             : at::from_blob(const_cast<std::byte*>(array.data), array.shape, keep, type);
}

}  // namespace pinion::safetensors
