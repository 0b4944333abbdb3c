// Keys, tables, their files, and the cache of their rows.
#include <pybind11/native_enum.h>
#include <pybind11/stl/filesystem.h>

#include <string>
#include <vector>

#include "ops/cache/cache.h"
#include "ops/hash/contents.h"
#include "ops/hash/map.h"
#include "ops/hash/owners.h"
#include "ops/hash/quantized.h"
#include "ops/hash/relabel.h"
#include "ops/hash/saved.h"
#include "ops/hash/table_file.h"
#include "ops/memory/file_mapping.h"
#include "python_ext/bindings.h"

namespace pinion::python {
namespace {

using hash::Column;
using hash::Map;
using hash::Query;
using hash::TableFile;
using hash::TypedTable;
using hash::Values;

at::Tensor or_undefined(const MaybeTensor& tensor) {
  return tensor.value_or(at::Tensor());
}

Query cast_query(const Query& query, at::ScalarType dtype) {
  const auto [values, exact] = hash::cast_exactly(query.keys.items, dtype);
  return {.keys = values, .valid = hash::both(query.valid, exact)};
}

void bind_keys(py::module_& module) {
  py::class_<Keys>(module, "Keys")
      .def(py::init<at::Tensor, MaybeTensor>(), "items"_a, "text"_a)
      .def_readonly("items", &Keys::items)
      .def_readonly("text", &Keys::text)
      .def("take", blocking(&Keys::take), "positions"_a)
      .def("unique", blocking([](const Keys& keys) {
             const auto [distinct, rows] = hash::relabel(keys);
             return std::pair(distinct, rows);
           }))
      .def("owners", blocking(&hash::owners), "kind"_a, "ranks"_a);
  bind_result(module, "Query", field("keys", &Query::keys))
      .def(py::init([](const Keys& keys, const MaybeTensor& valid) {
             return Query{.keys = keys, .valid = or_undefined(valid)};
           }),
           "keys"_a, "valid"_a)
      .def_property_readonly("valid", [](const Query& query) { return MaybeTensor(query.valid); })
      .def("cast_exactly", blocking(&cast_query), "dtype"_a);
  bind_record(module, "KeyType", field("kind", &hash::KeyType::kind),
              field("dtype", &hash::KeyType::dtype));

  py::native_enum<hash::Origin>(module, "Origin", "enum.IntEnum")
      .value("TYPED", hash::Origin::kTyped)
      .value("PYTHON_FLOAT", hash::Origin::kPythonFloat)
      .value("HUGE_INTEGER", hash::Origin::kHugeInteger)
      .finalize();
  py::class_<hash::Run>(module, "Run")
      .def(py::init([](const at::Tensor& values, const MaybeTensor& where, const std::string& kind,
                       hash::Origin origin) {
             return hash::Run{.values = values,
                              .where = or_undefined(where),
                              .type = {kind, values.scalar_type()},
                              .origin = origin};
           }),
           "values"_a, "where"_a, "kind"_a, "origin"_a);
  py::class_<Column>(module, "Column")
      .def(py::init([](std::string category, std::vector<int64_t> shape,
                       std::vector<hash::Run> runs, const MaybeTensor& null, MaybeTensor text,
                       decltype(Column::describe) describe) {
             return Column{std::move(category), std::move(shape), std::move(runs),
                           or_undefined(null),  std::move(text),  std::move(describe)};
           }),
           "category"_a, "shape"_a, "runs"_a, "null"_a, "text"_a, "describe"_a)
      .def("encode", blocking(&hash::encode_keys), "key_type"_a);
  module.def("is_kind", &hash::is_kind, "kind"_a)
      .def("is_time_kind", &hash::is_time_kind, "kind"_a)
      .def("describe_category", &hash::describe_category, "category"_a);
}

void bind_table(py::module_& module) {
  module.attr("MAX_KEYS") = hash::kMaxKeys;
  module.attr("LEAST_CAPACITY") = hash::Table::kLeastCapacity;
  module.attr("SPARE_TEXT_BYTES") = hash::Table::kSpareTextBytes;
  bind_result(module, "Table", field("kind", &TypedTable::kind), field("fixed", &TypedTable::fixed))
      .def(py::init([](const at::Tensor& lines, const at::Tensor& keys, const MaybeTensor& text,
                       const std::string& kind, bool fixed) {
             return TypedTable{.table = {lines, {keys, text}}, .kind = kind, .fixed = fixed};
           }),
           "lines"_a, "keys"_a, "text"_a, "kind"_a, "fixed"_a)
      .def_property_readonly("lines", [](const TypedTable& own) { return own.table.lines(); })
      .def_property_readonly("keys", [](const TypedTable& own) { return own.table.keys().items; })
      .def_property_readonly("text", [](const TypedTable& own) { return own.table.keys().text; })
      .def("__reduce__", reduce_by({"lines", "keys", "text", "kind", "fixed"}))
      .def("size", blocking([](const TypedTable& own) { return own.table.header().size; }))
      .def("rows", blocking([](const TypedTable& own) { return own.table.header().rows; }))
      .def("keys_at", blocking([](const TypedTable& own, const at::Tensor& rows) {
             return hash::keys_at(own.table, rows);
           }),
           "rows"_a)
      .def("validate", blocking(&hash::validate));
  module.def("encode_query", blocking(&hash::encode_query), "column"_a, "table"_a);
  bind_result(module, "Values", field("dtype", &Values::dtype), field("bits", &Values::bits),
              field("row_shape", &Values::row_shape))
      .def(py::init([](const MaybeTensor& stored, at::ScalarType dtype, int64_t bits,
                       const std::vector<int64_t>& row_shape) {
             return Values{or_undefined(stored), dtype, bits, row_shape};
           }),
           "stored"_a, "dtype"_a, "bits"_a, "row_shape"_a)
      .def_property_readonly("stored", [](const Values& own) { return MaybeTensor(own.stored); })
      .def("quantize", blocking(&hash::quantize), "bits"_a, "describe"_a)
      .def("check_quantized", blocking(&hash::check_quantized));
}

void bind_map(py::module_& module) {
  bind_result(module, "MapContents", field("keys", &Map::Contents::keys),
              field("rows", &Map::Contents::rows), field("type", &Map::Contents::type));
  bind_result(module, "ExportedMap", field("table", &Map::Exported::table),
              field("reserved", &Map::Exported::reserved),
              field("process_mutex", &Map::Exported::process_mutex))
      .def(py::init<TypedTable, int64_t, MaybeTensor>(), "table"_a, "reserved"_a,
           "process_mutex"_a = py::none())
      .def("__reduce__", reduce_by({"table", "reserved", "process_mutex"}));
  py::class_<Map, std::shared_ptr<Map>>(module, "Map")
      .def(py::init(&Map::create), "contents"_a, "borrowed"_a = false)
      .def("snapshot", &Map::snapshot)
      .def("handle", &Map::handle)
      .def("size", blocking([](const Map& map) { return map.snapshot().table.header().size; }))
      .def("locked", blocking(&Map::locked), "action"_a)
      .def("insert", blocking(&Map::insert_column), "keys"_a)
      .def("erase", blocking(&Map::erase_column), "keys"_a)
      .def("reserve", blocking(&Map::reserve), "size"_a)
      .def("compact", blocking(&Map::compact))
      .def("contents", blocking(&Map::contents))
      .def("copy_to", blocking(&Map::copy_to), "device"_a, "non_blocking"_a)
      .def("copy_pinned", blocking(&Map::copy_pinned))
      .def("share", blocking(&Map::share), "share"_a)
      .def("for_saving", blocking(&Map::for_saving))
      .def("for_sending", blocking(&Map::for_sending), "share"_a);
  module.def("pause_tables", &pause_tables).def("resume_tables", &resume_tables);
}

void bind_files(py::module_& module) {
  module.attr("FORMAT_VERSION") = saved::kVersion;
  module.def(
      "check_mapped", [](const std::vector<at::Tensor>& tensors) { check_mapped(tensors); },
      "tensors"_a);
  module.def("mapped_descriptor", &mapped_descriptor, "tensor"_a);
  bind_result(module, "TableFile", field("table", &TableFile::typed),
              field("values", &TableFile::values))
      .def(py::init<TypedTable, int64_t, std::optional<Values>>(), "table"_a, "reserved"_a,
           "values"_a)
      .def_static("read", blocking(&hash::read_file), "descriptor"_a, "name"_a, "verify"_a)
      .def("write", blocking([](const TableFile& contents, const std::filesystem::path& path) {
             hash::write_file(path, contents);
           }),
           "path"_a)
      .def("map", blocking(&TableFile::map));
}

void bind_cache(py::module_& module) {
  using cache::Cache;
  py::class_<Cache, std::shared_ptr<Cache>>(module, "Cache")
      .def(py::init(blocking(&Cache::create)), "table"_a, "values"_a, "device"_a, "max_rows"_a)
      .def("get", blocking([](Cache& own, const Query& query, const MaybeTensor& fill) {
             return own.get(query, fill ? std::optional(fill->item()) : std::nullopt);
           }),
           "query"_a, "fill"_a)
      .def("prefetch", blocking(&Cache::prefetch), "query"_a)
      .def("invalidate", blocking(&Cache::invalidate), "rows"_a = py::none())
      .def("stats", blocking(&Cache::stats));
}

}  // namespace

void bind_tables(py::module_& module) {
  bind_keys(module);
  bind_table(module);
  bind_map(module);
  bind_files(module);
  bind_cache(module);
}

}  // namespace pinion::python
