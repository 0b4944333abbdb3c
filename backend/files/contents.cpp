#include "backend/files/contents.h"

#include <pinion/embedding_extension.h>
#include <pinion/threads.hpp>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <sstream>
#include <utility>

#include "allocator/pages.h"
#include "backend/files/errors.h"
#include "backend/hash/cpu_kernels.h"
#include "backend/keys/kinds.h"

namespace pinion::safetensors {
namespace {

struct Dtype {
  std::string_view name;
  const char* code;
  uint64_t bytes;
};

const Dtype* dtype_of(std::string_view name) {
  static constexpr auto kDtypes = std::to_array<Dtype>({{"bool", "BOOL", 1},
                                                        {"uint8", "U8", 1},
                                                        {"int8", "I8", 1},
                                                        {"int16", "I16", 2},
                                                        {"uint16", "U16", 2},
                                                        {"int32", "I32", 4},
                                                        {"uint32", "U32", 4},
                                                        {"int64", "I64", 8},
                                                        {"uint64", "U64", 8},
                                                        {"float16", "F16", 2},
                                                        {"bfloat16", "BF16", 2},
                                                        {"float32", "F32", 4},
                                                        {"float64", "F64", 8},
                                                        {"float8_e4m3fn", "F8_E4M3", 1},
                                                        {"float8_e5m2", "F8_E5M2", 1}});
  const auto* found = std::ranges::find(kDtypes, name, &Dtype::name);
  return found != kDtypes.end() ? found : nullptr;
}

int64_t count_in(const std::string& text) {
  int64_t number = -1;
  const char* end = text.data() + text.size();
  require(std::from_chars(text.data(), end, number).ptr == end && number >= 0,
          "its metadata has text in place of a count");
  return number;
}

StoredRows rows_in(const Contents& file, const std::string& prefix) {
  StoredRows rows{.dtype = file.text(prefix + "value_dtype"), .bits = file.count(prefix + "bits")};
  if (rows.bits == 0) {
    if (file.has(prefix + "values")) {
      const Array& stored = rows.stored.emplace(file.array(prefix + "values", rows.dtype));
      rows.row_shape.assign(stored.shape.begin() + 1, stored.shape.end());
    }
    return rows;
  }
  std::istringstream sizes(file.text(prefix + "row_shape"));
  uint64_t width = 1;
  bool fits = rows.bits == 8 || rows.bits == 4;
  for (std::string size; std::getline(sizes, size, ',');) {
    fits &= !__builtin_mul_overflow(width, rows.row_shape.emplace_back(count_in(size)), &width);
  }
  const Array& stored = rows.stored.emplace(file.array(prefix + "values", "uint8", 2));
  require(fits && width < INT64_MAX / 16 && reinterpret_cast<uintptr_t>(stored.data) % 4 == 0 &&
              std::cmp_equal(stored.shape[1], PINION_QUANTIZED_ROW_BYTES(width, rows.bits)) &&
              (rows.dtype == "float32" || rows.dtype == "float16" || rows.dtype == "bfloat16"),
          "the quantised rows do not fit their shape and dtype");
  return rows;
}

}  // namespace

const char* code_of(std::string_view dtype) {
  const Dtype* found = dtype_of(dtype);
  return found != nullptr ? found->code : nullptr;
}

Contents::Contents(std::string_view file) : file_(file), header_(parse(file)) {
  for (const Entry& entry : header_.entries) {
    entries_.emplace(entry.name, entries_.size());
  }
  const int64_t version = count("pinion_version");
  require(version == kFileVersion, "it was saved in format version ", version,
          ", and this Pinion reads version ", kFileVersion, "; upgrade Pinion");
}

Contents::Contents(const FileMapping& mapping, bool verify, const PinionThreads& threads)
    : Contents({mapping.bytes.data(), mapping.bytes.size()}) {
  // Huge pages speed up lookups, but if the file cannot stay cached, page faults must read little.
  const bool stays_in_memory = file_.size() < physical_memory() / 2;
  if (stays_in_memory) {
    madvise(mapping.bytes.data(), file_.size(), MADV_HUGEPAGE);
  }
  if (verify) {
    this->verify(threads);
  }
  if (!stays_in_memory) {
    madvise(mapping.bytes.data(), file_.size(), MADV_RANDOM);
  }
}

void Contents::verify(const PinionThreads& threads) const {
  std::vector<uint64_t> checksums((file_.size() + kBlockBytes - 1) / kBlockBytes);
  Partition(threads, checksums.size(), 1).run([&](int32_t, uint64_t begin, uint64_t end) {
    for (uint64_t i = begin; i < end; ++i) {
      const uint64_t first = std::clamp(header_.bytes, i * kBlockBytes, (i + 1) * kBlockBytes);
      checksums[i] = checksum(file_.substr(first, ((i + 1) * kBlockBytes) - first));
    }
  });
  require(combined(checksums) == header_.data_checksum, "its data is damaged");
}

const std::string& Contents::text(const std::string& name) const {
  const auto found = header_.metadata.find(name);
  require(found != header_.metadata.end(), "its metadata lacks '", name, "'");
  return found->second;
}

int64_t Contents::count(const std::string& name) const {
  return count_in(text(name));
}

Array Contents::array(const std::string& name, std::string_view dtype, size_t dimensions) const {
  require(has(name), "it lacks the tensor '", name, "'");
  const Entry& entry = header_.entries[entries_.at(name)];
  const Dtype* known = dtype_of(dtype);
  require(known != nullptr ? entry.dtype == known->code
                           : entry.dtype == "U8" && !entry.shape.empty() && entry.shape.back() > 0,
          "its tensor '", name, "' is not ", dtype);
  Array array{
      .data = reinterpret_cast<const std::byte*>(file_.data()) + header_.bytes + entry.begin,
      .shape = {entry.shape.begin(), entry.shape.end() - (known != nullptr ? 0 : 1)},
      .element_bytes = known != nullptr ? known->bytes : entry.shape.back(),
      .bytes = entry.end - entry.begin};
  uint64_t bytes =
      array.element_bytes;  // with each empty dimension as 1, so that no stride overflows
  bool fits = !array.shape.empty() && (dimensions == 0 || array.shape.size() == dimensions);
  for (const int64_t size : array.shape) {
    fits &= !__builtin_mul_overflow(bytes, std::max<int64_t>(size, 1), &bytes);
  }
  require(fits && bytes <= INT64_MAX &&
              (std::ranges::count(array.shape, 0) > 0 ? 0 : bytes) == array.bytes &&
              (header_.bytes + entry.begin) % array.element_bytes == 0,
          "the shape of its tensor '", name, "' does not fit its bytes");
  return array;
}

PinionHashText StoredKeys::texts() const {
  return text ? PinionHashText{items.as<int64_t>(), text->as<uint8_t>(), text->bytes}
              : PinionHashText();
}

StoredKeys read_keys(const Contents& file, const std::string& items, const std::string& text,
                     const std::string& kind, const std::string& dtype) {
  require(hash::is_kind(kind), "the kind of key '", kind, "' is unknown");
  require(
      file.has(text) == hash::is_text_kind(kind) && (kind == hash::kNumberKind || dtype == "int64"),
      "keys of the kind '", kind, "' cannot be ", file.has(text) ? "strings" : dtype);
  return {file.array(items, dtype, 1),
          file.has(text) ? std::optional(file.array(text, "uint8", 1)) : std::nullopt};
}

StoredTable read_table(const Contents& file, const std::string& prefix, bool has_rows) {
  const std::string& kind = file.text(prefix + "key_kind");
  const std::string& dtype = file.text(prefix + "key_dtype");
  StoredTable table{.lines = file.array(prefix + "table", "int64", 2),
                    .keys = read_keys(file, prefix + "keys", prefix + "key_text", kind, dtype),
                    .kind = kind,
                    .key_dtype = dtype};
  require(table.lines.rows() > 1 && table.lines.bytes == table.lines.rows() * hash::kLineBytes,
          "its table is not made of cache lines");
  require(reinterpret_cast<uintptr_t>(table.lines.data) % hash::kLineBytes == 0,
          "its table is not aligned");
  const char* fault =
      hash::cpu_audit_header(table.lines.data, table.lines.rows() - 1, table.keys.items.rows());
  require(fault == nullptr, fault);
  if (const hash::Header header = *table.lines.as<hash::Header>(); has_rows) {
    require(header.size == header.rows, "its keys and rows differ in number");
    const StoredRows& rows = table.rows.emplace(rows_in(file, prefix));
    require(!rows.stored || rows.stored->rows() == header.size, "its values do not fit its keys");
  }
  return table;
}

StoredTable read_saved_table(const Contents& file) {
  const std::string& type = file.text("type");
  require(type != "Published", "it is part of a published version; give its folder to a Reader");
  require(type == "HashMap" || type == "HashTensor", "it holds an unknown type");
  StoredTable table = read_table(file, "", type == "HashTensor");
  require(std::cmp_less_equal(file.count("reserved"), table.keys.items.rows()) &&
              std::cmp_equal(file.count("size"), table.lines.as<hash::Header>()->size),
          "its table does not fit its metadata");
  return table;
}

}  // namespace pinion::safetensors
