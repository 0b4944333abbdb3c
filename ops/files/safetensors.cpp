#include "ops/files/safetensors.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/util/safe_numerics.h>
#include <pinion/threads.hpp>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <shared_mutex>
#include <stdexcept>

#include "backend/runtime/table_locks.h"
#include "backend/torch/threads.h"
#include "ops/files/dtype_names.h"
#include "ops/files/new_file.h"

namespace pinion::safetensors {
namespace {

// Null for a dtype that the format lacks, or that only its newest readers have.
const char* code_of(at::ScalarType dtype) {
  static const std::map<at::ScalarType, const char*> kCodes{{at::kBool, "BOOL"},
                                                            {at::kByte, "U8"},
                                                            {at::kChar, "I8"},
                                                            {at::kShort, "I16"},
                                                            {at::kUInt16, "U16"},
                                                            {at::kInt, "I32"},
                                                            {at::kUInt32, "U32"},
                                                            {at::kLong, "I64"},
                                                            {at::kUInt64, "U64"},
                                                            {at::kHalf, "F16"},
                                                            {at::kBFloat16, "BF16"},
                                                            {at::kFloat, "F32"},
                                                            {at::kDouble, "F64"},
                                                            {at::kFloat8_e4m3fn, "F8_E4M3"},
                                                            {at::kFloat8_e5m2, "F8_E5M2"}};
  const auto found = kCodes.find(dtype);
  return found != kCodes.end() ? found->second : nullptr;
}

Entry entry_for(const std::string& name, const at::Tensor& tensor, uint64_t begin) {
  const char* code = code_of(tensor.scalar_type());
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
  BlockWriter(NewFile& file, size_t header_bytes)
      : file_(file), block_(header_bytes, '\0'), skipped_(header_bytes) {}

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
    checksums_.push_back(checksum(std::string_view(block_).substr(std::exchange(skipped_, 0))));
    file_.write(block_.data(), block_.size());
    block_.clear();
  }

  NewFile& file_;
  std::string block_;
  size_t skipped_;
  std::vector<uint64_t> checksums_;
};

uint64_t checksum_of_data(std::string_view file, uint64_t header_bytes) {
  std::vector<uint64_t> checksums((file.size() + kBlockBytes - 1) / kBlockBytes);
  Partition(torch_threads(), checksums.size(), 1).run([&](int32_t, uint64_t begin, uint64_t end) {
    for (uint64_t i = begin; i < end; ++i) {
      checksums[i] =
          checksum(file.substr(i * kBlockBytes, kBlockBytes).substr(i == 0 ? header_bytes : 0));
    }
  });
  return combined(checksums);
}

bool stays_in_memory(size_t bytes) {
  return std::cmp_less(bytes, sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE) / 2);
}

}  // namespace

void write(const std::filesystem::path& path, const Metadata& metadata, const Named& tensors) {
  Header header{.metadata = metadata, .entries = {}};
  uint64_t end = 0;
  for (const auto& [name, tensor] : tensors) {
    end = header.entries.emplace_back(entry_for(name, tensor, end)).end;
  }
  const uint64_t aligned = header.entries.front().end;
  NewFile file(path);
  BlockWriter blocks(file, encode(header, aligned).size());
  for (const auto& [name, tensor] : tensors) {
    check_mapped(tensor);
    blocks.add(tensor.detach());
    check_mapped(tensor);
  }
  header.data_checksum = blocks.finish();
  file.rewrite_start(encode(header, aligned));
  file.commit();
}

MappedFile::MappedFile(int descriptor, const std::string& name, bool verify)
    : mapping_(descriptor, name) {
  char* start = mapping_.bytes.data();
  const size_t size = mapping_.bytes.size();
  const std::string_view file(start, size);
  try {
    header_ = parse(file);
  } catch (const std::invalid_argument& fault) {
    TORCH_CHECK_VALUE(false, fault.what());
  }
  // Huge pages speed up lookups, but if the file cannot stay cached, page faults must read little.
  if (stays_in_memory(size)) {
    madvise(start, size, MADV_HUGEPAGE);
  }
  TORCH_CHECK_VALUE(!verify || checksum_of_data(file, header_.bytes) == header_.data_checksum,
                    "its data is damaged");
  if (!stays_in_memory(size)) {
    madvise(start, size, MADV_RANDOM);
  }
}

const std::string& MappedFile::metadata(const std::string& name) const {
  const auto found = header_.metadata.find(name);
  TORCH_CHECK_VALUE(found != header_.metadata.end(), "its metadata lacks '", name, "'");
  return found->second;
}

bool MappedFile::has(std::string_view tensor) const {
  return std::ranges::count(header_.entries, tensor, &Entry::name) > 0;
}

at::Tensor MappedFile::tensor(std::string_view name, at::ScalarType dtype) const {
  const auto entry = std::ranges::find(header_.entries, name, &Entry::name);
  TORCH_CHECK_VALUE(entry != header_.entries.end(), "it lacks the tensor '", name, "'");
  const char* code = code_of(dtype);
  const uint64_t element = c10::elementSize(dtype);
  at::IntArrayRef shape = entry->shape;
  const bool typed = code != nullptr ? entry->dtype == code
                                     : entry->dtype == "U8" && !shape.empty() &&
                                           std::cmp_equal(shape.back(), element);
  TORCH_CHECK_VALUE(typed, "its tensor '", name, "' is not ", name_of(dtype));
  shape = shape.slice(0, shape.size() - (code != nullptr ? 0 : 1));

  uint64_t bytes = element;  // with each empty dimension as 1, so that no stride overflows
  bool fits = !shape.empty();
  for (const int64_t size : shape) {
    fits &= !c10::mul_overflows(bytes, static_cast<uint64_t>(std::max<int64_t>(size, 1)), &bytes);
  }
  fits &= bytes <= INT64_MAX;
  bytes = std::ranges::count(shape, 0) > 0 ? 0 : bytes;
  const uint64_t offset = header_.bytes + entry->begin;
  TORCH_CHECK_VALUE(fits && bytes == entry->end - entry->begin && offset % element == 0,
                    "the shape of its tensor '", name, "' does not fit its bytes");
  const auto keep = [owner = mapping_.owner](void*) {};
  return bytes == 0 ? at::empty(shape, dtype)
                    : at::from_blob(mapping_.bytes.data() + offset, shape, keep, dtype);
}

}  // namespace pinion::safetensors
