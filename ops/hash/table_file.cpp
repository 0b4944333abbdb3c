#include "ops/hash/table_file.h"

#include <c10/core/InferenceMode.h>

#include <charconv>
#include <sstream>
#include <utility>

#include "backend/hash/cpu_kernels.h"
#include "ops/files/dtype_names.h"
#include "ops/files/safetensors.h"
#include "ops/hash/quantized.h"

namespace pinion::hash {
namespace {

using safetensors::MappedFile;

int64_t count_in(const std::string& text) {
  int64_t number = -1;
  const char* end = text.data() + text.size();
  TORCH_CHECK_VALUE(std::from_chars(text.data(), end, number).ptr == end && number >= 0,
                    "its metadata has text in place of a count");
  return number;
}

at::ScalarType dtype_in(const MappedFile& file, const std::string& name) {
  const std::optional<at::ScalarType> dtype = dtype_named(file.metadata(name));
  TORCH_CHECK_VALUE(dtype, "this PyTorch has no dtype '", file.metadata(name), "'");
  return *dtype;
}

TypedTable table_in(const MappedFile& file) {
  std::vector parts{file.tensor("table", at::kLong),
                    file.tensor("keys", dtype_in(file, "key_dtype"))};
  if (file.has("key_text")) {
    parts.push_back(file.tensor("key_text", at::kByte));
  }
  TORCH_CHECK_VALUE(reinterpret_cast<uintptr_t>(parts[0].const_data_ptr()) % kLineBytes == 0,
                    "its table is not aligned");
  check_key_dtype(parts[1].scalar_type());
  const Table table(parts);
  const char* fault =
      cpu_audit_header(table.lines().const_data_ptr(), table.bucket_count(), table.capacity());
  TORCH_CHECK_VALUE(fault == nullptr, fault);
  check_kind(table.keys(0), file.metadata("key_kind"));
  return {table, file.metadata("key_kind"), file.metadata("fixed_key_dtype") == "true"};
}

Values values_in(const MappedFile& file, const Header& header) {
  TORCH_CHECK_VALUE(header.size == header.rows, "its keys and rows differ in number");
  Values values{.stored = {},
                .dtype = dtype_in(file, "value_dtype"),
                .bits = count_in(file.metadata("bits"))};
  if (values.bits != 0) {
    std::istringstream sizes(file.metadata("row_shape"));
    for (std::string size; std::getline(sizes, size, ',');) {
      values.row_shape.push_back(count_in(size));
    }
    values.stored = file.tensor("values", at::kByte);
    check_quantized(values);
  } else if (file.has("values")) {
    values = Values::plain(file.tensor("values", values.dtype));
  }
  TORCH_CHECK_VALUE(!values.stored.defined() || std::cmp_equal(values.stored.size(0), header.size),
                    "its values do not fit its keys");
  return values;
}

}  // namespace

std::shared_ptr<Map> TableFile::map() const {
  std::shared_ptr<Map> map = Map::create({typed, reserved});
  map->validate_before_change();
  return map;
}

void write_file(const std::filesystem::path& path, const TableFile& contents) {
  const auto& [typed, reserved, values] = contents;
  const Table table(typed.table.parts());  // checks the device and the storages
  const Header header = table.header();
  safetensors::Metadata metadata{{"format", "pt"},
                                 {"pinion_version", std::to_string(kFileVersion)},
                                 {"type", values ? "HashTensor" : "HashMap"},
                                 {"size", std::to_string(header.size)},
                                 {"key_kind", typed.kind},
                                 {"key_dtype", name_of(typed.type().dtype)},
                                 {"fixed_key_dtype", typed.fixed ? "true" : "false"},
                                 {"reserved", std::to_string(reserved)}};
  // In this order, both the table and the values start at cache lines.
  safetensors::Named tensors{{"keys", table.keys().items}, {"table", table.lines()}};
  if (values) {
    metadata["value_dtype"] = name_of(values->dtype);
    metadata["bits"] = std::to_string(values->bits);
    metadata["row_shape"] = c10::Join(",", values->row_shape);
    if (values->stored.defined()) {
      check_storage(values->stored, "the values");
      tensors.emplace_back("values", values->stored);
    }
  }
  if (const auto& text = table.keys().text) {
    tensors.emplace_back("key_text", *text);
  }
  safetensors::write(path, metadata, tensors);
}

TableFile read_file(int descriptor, const std::string& name, bool verify) {
  // A table that is loaded in inference mode may still change outside it.
  const c10::InferenceMode normal_tensors(false);
  try {
    const MappedFile file(descriptor, name, verify);
    const int64_t version = count_in(file.metadata("pinion_version"));
    TORCH_CHECK_VALUE(version == kFileVersion, "it was saved in format version ", version,
                      ", and this Pinion reads version ", kFileVersion, "; upgrade Pinion");
    TableFile contents{.typed = table_in(file), .reserved = count_in(file.metadata("reserved"))};
    const Header header = contents.typed.table.header();
    TORCH_CHECK_VALUE(contents.reserved <= contents.typed.table.capacity() &&
                          std::cmp_equal(count_in(file.metadata("size")), header.size),
                      "its table does not fit its metadata");
    if (file.metadata("type") != "HashMap") {
      TORCH_CHECK_VALUE(file.metadata("type") == "HashTensor", "it holds an unknown type");
      contents.values = values_in(file, header);
    }
    return contents;
  } catch (const c10::ValueError& fault) {
    TORCH_CHECK_VALUE(false, "cannot load ", name, " as a table: ", fault.what_without_backtrace());
  }
}

}  // namespace pinion::hash
