// The C API's tables, over the C++ classes.
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/GradMode.h>
#include <c10/util/safe_numerics.h>
#include <pinion/hash_map.h>
#include <pinion/hash_tensor.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>
#include <utility>
#include <variant>

#include "ops/aten/rows.h"
#include "ops/c_api/calls.h"
#include "ops/files/dtype_names.h"
#include "ops/hash/key_types.h"
#include "ops/hash/saved.h"
#include "ops/memory/huge_pages.h"

struct PinionTable {
  std::variant<pinion::HashMap, pinion::HashTensor> table;
  std::string kind;
  std::string key_type;
  std::string value_type;  // empty without values
};

namespace {

using pinion::HashMap;
using pinion::HashTensor;
using pinion::Keys;
using pinion::c_api::guarded;
using pinion::c_api::required;
namespace hash = pinion::hash;

// A matrix on the caller's memory.
at::Tensor borrow(const void* data, const char* name, at::ScalarType dtype, size_t count,
                  size_t width = 1) {
  const size_t element = c10::elementSize(dtype);
  uint64_t elements = 0;
  TORCH_CHECK_VALUE(!c10::mul_overflows(count, width, &elements) &&
                        std::max({count, width, elements}) <= INT64_MAX / element,
                    "`", name, "` would be larger than an address space");
  const std::array shape{static_cast<int64_t>(count), static_cast<int64_t>(width)};
  if (elements == 0) {
    return at::empty(shape, dtype);
  }
  const size_t alignment = c10::elementSize(c10::toRealValueType(dtype));
  TORCH_CHECK_VALUE(reinterpret_cast<uintptr_t>(required(data, name)) % alignment == 0, "`", name,
                    "` must be aligned to ", alignment, " bytes");
  return at::from_blob(const_cast<void*>(data), shape, dtype);
}

at::Tensor borrow_vector(const void* data, const char* name, at::ScalarType dtype, size_t count) {
  return borrow(data, name, dtype, count).view(-1);
}

struct TypedKeys {
  Keys keys;
  std::string kind;
};

TypedKeys borrow_keys(const char* key_type, const void* keys, const int64_t* ends, size_t count) {
  const std::string type = required(key_type, "key_type");
  if (const auto dtype = pinion::dtype_named(type)) {
    return {.keys = borrow_vector(keys, "keys", *dtype, count), .kind = hash::kNumberKind};
  }
  if (hash::is_time_kind(type)) {
    return {.keys = borrow_vector(keys, "keys", at::kLong, count), .kind = type};
  }
  if (type == hash::kUuidKind) {
    const at::Tensor text = borrow(keys, "keys", at::kByte, count, hash::kUuidBytes).view(-1);
    return {.keys{at::arange(static_cast<int64_t>(count)).add_(1).mul_(hash::kUuidBytes), text},
            .kind = type};
  }
  TORCH_CHECK_VALUE(hash::is_text_kind(type), "'", type, "' is no type of key. Name a dtype such ",
                    "as 'int64', or 'str', 'bytes', 'uuid', or a time such as 'datetime64[ns]'");
  const at::Tensor items = borrow_vector(ends, "ends", at::kLong, count);
  // checked_texts() later rejects end offsets that are out of order.
  const size_t bytes = count > 0 ? std::max<int64_t>(ends[count - 1], 0) : 0;
  return {.keys{items, borrow_vector(keys, "keys", at::kByte, bytes)}, .kind = type};
}

Keys borrow_query(const PinionTable* table, const char* key_type, const void* keys,
                  const int64_t* ends, size_t count) {
  TypedKeys query = borrow_keys(key_type, keys, ends, count);
  TORCH_CHECK_TYPE(query.kind == required(table, "table")->kind, "cannot query a table of ",
                   table->key_type, " keys with ", key_type);
  return std::move(query.keys);
}

template <class Table>
PinionTable* make_handle(const Table& table, const std::string& kind) {
  std::string value_type;
  if constexpr (std::is_same_v<Table, HashTensor>) {
    value_type = pinion::name_of(table.dtype());
  }
  const std::string key_type =
      kind == hash::kNumberKind ? pinion::name_of(table.key_dtype()) : kind;
  return new PinionTable{table, kind, key_type, value_type};
}

const HashTensor& tensor_of(const PinionTable* table) {
  const auto* tensor = std::get_if<HashTensor>(&required(table, "table")->table);
  TORCH_CHECK_VALUE(tensor != nullptr, "this table has no values; use pinion_table_find()");
  return *tensor;
}

HashMap& map_of(PinionTable* table) {
  auto* map = std::get_if<HashMap>(&required(table, "table")->table);
  TORCH_CHECK_VALUE(map != nullptr, "a table with values cannot change its keys; build one whose ",
                    "`value_type` is NULL");
  return *map;
}

PinionTable* handle_of(const pinion::saved::AnyTable& loaded) {
  return std::visit([](const auto& each) { return make_handle(each, each.key_kind()); }, loaded);
}

template <class T>
void set_if_wanted(T* result, std::type_identity_t<T> value) {
  if (result != nullptr) {
    *result = value;
  }
}

}  // namespace

PinionStatus pinion_table_build(const char* key_type, const void* keys, const int64_t* ends,
                                size_t count, const char* value_type, const void* values,
                                size_t width, PinionTable** table) {
  return guarded([&] {
    required(table, "table");
    const TypedKeys given = borrow_keys(key_type, keys, ends, count);
    hash::check_kind(given.keys, given.kind);
    if (value_type == nullptr) {
      *table = make_handle(HashMap(given.keys), given.kind);
      return;
    }
    const auto dtype = pinion::dtype_named(value_type);
    TORCH_CHECK_VALUE(dtype, "'", value_type, "' is no dtype; name one such as 'float32'");
    const at::Tensor rows = borrow(values, "values", *dtype, count, width);
    *table = make_handle(HashTensor(given.keys, pinion::copy_to_huge_pages(rows, at::kCPU, false)),
                         given.kind);
  });
}

void pinion_table_free(PinionTable* table) {
  delete table;
}

PinionStatus pinion_table_describe(const PinionTable* table, size_t* count, const char** key_type,
                                   const char** value_type, size_t* width) {
  return guarded([&] {
    const auto* tensor = std::get_if<HashTensor>(&required(table, "table")->table);
    set_if_wanted(count, std::visit([](const auto& each) { return each.size(); }, table->table));
    set_if_wanted(key_type, table->key_type.c_str());
    set_if_wanted(value_type, tensor != nullptr ? table->value_type.c_str() : nullptr);
    set_if_wanted(width, tensor != nullptr ? c10::multiply_integers(tensor->row_shape()) : 0);
  });
}

PinionStatus pinion_table_find(const PinionTable* table, const char* key_type, const void* keys,
                               const int64_t* ends, size_t count, int64_t* rows) {
  return guarded([&] {
    const Keys query = borrow_query(table, key_type, keys, ends, count);
    const at::Tensor result = borrow_vector(rows, "rows", at::kLong, count);
    result.copy_(std::visit([&](const auto& each) { return each.find(query); }, table->table));
  });
}

PinionStatus pinion_table_get(const PinionTable* table, const char* key_type, const void* keys,
                              const int64_t* ends, size_t count, const void* fill, void* out,
                              size_t out_bytes) {
  return guarded([&] {
    const Keys query = borrow_query(table, key_type, keys, ends, count);
    const HashTensor& tensor = tensor_of(table);
    const at::ScalarType dtype = tensor.dtype();
    const at::Tensor result =
        borrow(out, "out", dtype, count, c10::multiply_integers(tensor.row_shape()));
    TORCH_CHECK_VALUE(result.nbytes() <= out_bytes, count, " rows need ", result.nbytes(),
                      " bytes, and `out` has ", out_bytes);
    const auto missing =
        fill != nullptr ? std::optional(borrow(fill, "fill", dtype, 1).item()) : std::nullopt;
    at::DimVector shape(tensor.row_shape());
    shape.insert(shape.begin(), query.count());
    const at::NoGradGuard no_gradients;
    if (tensor.device().is_cpu()) {
      tensor.get_into(result.view(shape), query, missing);
    } else {
      result.view(shape).copy_(tensor.get(query, missing));
    }
  });
}

PinionStatus pinion_table_insert(PinionTable* table, const char* key_type, const void* keys,
                                 const int64_t* ends, size_t count, int64_t* rows) {
  return guarded([&] {
    const Keys added = borrow_query(table, key_type, keys, ends, count);
    hash::check_kind(added, table->kind);
    const at::Tensor result = borrow_vector(rows, "rows", at::kLong, rows != nullptr ? count : 0);
    result.copy_(map_of(table).insert(added).slice(0, 0, result.numel()));
  });
}

PinionStatus pinion_table_erase(PinionTable* table, const char* key_type, const void* keys,
                                const int64_t* ends, size_t count, uint8_t* erased) {
  return guarded([&] {
    const Keys query = borrow_query(table, key_type, keys, ends, count);
    const at::Tensor result =
        borrow_vector(erased, "erased", at::kBool, erased != nullptr ? count : 0);
    result.copy_(map_of(table).erase(query).slice(0, 0, result.numel()));
  });
}

PinionStatus pinion_table_to(const PinionTable* table, const char* device, PinionTable** copy) {
  return guarded([&] {
    required(copy, "copy");
    const at::Device target = [&] {
      try {
        return at::empty({0}, at::Device(required(device, "device"))).device();
      } catch (const c10::Error&) {
        TORCH_CHECK_VALUE(false, "there is no device '", required(device, "device"),
                          "'. Name 'cpu', or call pinion_register() and name its device");
      }
    }();
    TORCH_CHECK_VALUE(!target.is_meta(), "a table on the meta device could not be used");
    const at::NoGradGuard no_gradients;
    const auto copied = [&](const auto& each) {
      return make_handle(each.device() == target ? each.clone() : each.to(target), table->kind);
    };
    *copy = std::visit(copied, required(table, "table")->table);
  });
}

PinionStatus pinion_table_quantize(const PinionTable* table, int32_t bits,
                                   PinionTable** quantized) {
  return guarded([&] {
    required(quantized, "quantized");
    const HashTensor result = tensor_of(table).quantize(bits);
    *quantized = make_handle(result, table->kind);
  });
}

PinionStatus pinion_table_save(const PinionTable* table, const char* path) {
  return guarded([&] {
    std::visit([&](const auto& each) { each.save(required(path, "path"), table->kind); },
               required(table, "table")->table);
  });
}

PinionStatus pinion_table_load(const char* path, PinionTable** table) {
  return guarded([&] {
    required(table, "table");
    *table = handle_of(pinion::saved::Reader::read(required(path, "path")));
  });
}

PinionStatus pinion_table_save_file(const PinionTable* table, const char* path) {
  return guarded([&] {
    std::visit([&](const auto& each) { each.save_file(required(path, "path"), table->kind); },
               required(table, "table")->table);
  });
}

PinionStatus pinion_table_load_file(const char* path, int32_t verify, PinionTable** table) {
  return guarded([&] {
    required(table, "table");
    *table = handle_of(pinion::saved::Mapper::read(required(path, "path"), verify != 0));
  });
}
