#include "ops/hash/table_file.h"

#include <c10/core/InferenceMode.h>

#include "backend/torch/errors.h"
#include "backend/torch/threads.h"
#include "ops/files/dtype_names.h"
#include "ops/files/safetensors.h"

namespace pinion::hash {
namespace {

TableFile mapped_table(int descriptor, const std::string& name, bool verify) {
  const FileMapping mapping(descriptor, name);
  const safetensors::Contents file(mapping, verify, torch_threads());
  const auto [lines, keys, kind, key_dtype, rows] = safetensors::read_saved_table(file);
  std::vector parts{tensor_of(lines, "int64", mapping), tensor_of(keys.items, key_dtype, mapping)};
  if (keys.text) {
    parts.push_back(tensor_of(*keys.text, "uint8", mapping));
  }
  check_key_dtype(parts[1].scalar_type());
  TableFile contents{.typed = {Table(parts), kind, file.text("fixed_key_dtype") == "true"},
                     .reserved = file.count("reserved")};
  if (rows) {
    const std::string stored = rows->bits != 0 ? "uint8" : rows->dtype;
    contents.values = {rows->stored ? tensor_of(*rows->stored, stored, mapping) : at::Tensor(),
                       known_dtype(rows->dtype), rows->bits, rows->row_shape};
  }
  return contents;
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
  safetensors::Metadata metadata{{"type", values ? "HashTensor" : "HashMap"},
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
  safetensors::write(path, metadata, tensors, 1);
}

TableFile read_file(int descriptor, const std::string& name, bool verify) {
  // A table that is loaded in inference mode may still change outside it.
  const c10::InferenceMode normal_tensors(false);
  try {
    return with_torch_errors([&] { return mapped_table(descriptor, name, verify); });
  } catch (const c10::ValueError& fault) {
    TORCH_CHECK_VALUE(false, "cannot load ", name, " as a table: ", fault.what_without_backtrace());
  }
}

}  // namespace pinion::hash
