// Publishers and readers.
#include <pybind11/stl/filesystem.h>

#include "backend/serving/lookup.h"
#include "backend/torch/errors.h"
#include "ops/serving/publisher.h"
#include "ops/serving/served.h"
#include "python_ext/bindings.h"
#include "python_ext/given.h"

namespace pinion::python {
namespace {

// It keeps its version alive.
struct ServedTable {
  std::shared_ptr<const serving::Version> version;
  const serving::Module* module;

  [[nodiscard]] serving::Description about() const { return describe(version->table_of(*module)); }
};

struct Snapshot {
  std::shared_ptr<const serving::Version> version;
};

}  // namespace

void bind_serving(py::module_& module) {
  using namespace serving;
  bind_argument(module, "PublishedModule", field("name", &PublishedModule::name),
                field("table", &PublishedModule::table),
                field("is_shard", &PublishedModule::is_shard),
                field("padding", &PublishedModule::padding), field("mode", &PublishedModule::mode),
                field("include_last_offset", &PublishedModule::include_last_offset));
  py::class_<Publisher>(module, "Publisher")
      .def(py::init(blocking([](const std::filesystem::path& folder, int64_t bits, int64_t rank,
                                int64_t ranks, const decltype(Ranks::gather)& gather) {
             return std::make_unique<Publisher>(folder, bits, Ranks{rank, ranks, gather});
           })),
           "folder"_a, "bits"_a, "rank"_a, "ranks"_a, "gather"_a)
      .def("publish", blocking(&Publisher::publish), "modules"_a, "whole"_a);
  py::class_<ServedTable>(module, "ServedTable")
      .def_property_readonly("mode", [](const ServedTable& table) { return table.module->mode; })
      .def_property_readonly(
          "include_last_offset",
          [](const ServedTable& table) { return table.module->include_last_offset; })
      .def_property_readonly("size", [](const ServedTable& table) { return table.about().size; })
      .def_property_readonly("kind",
                             [](const ServedTable& table) {
                               const Shard* typed = table.about().typed;
                               return typed != nullptr ? typed->base().kind : hash::kNumberKind;
                             })
      .def("find", blocking([](const ServedTable& table, GivenIds ids) {
             return find_ids(*table.version, *table.module, column_of(ids));
           }),
           "ids"_a)
      .def("look_up",
           blocking(
               [](const ServedTable& table, GivenIds ids, const std::optional<GivenBags>& bags) {
                 return look_up(*table.version, *table.module, column_of(ids), bags_of(bags));
               }),
           "ids"_a, "bags"_a);
  py::class_<Snapshot>(module, "Snapshot")
      .def_property_readonly("version", [](const Snapshot& each) { return each.version->number(); })
      .def("names", [](const Snapshot& each) { return each.version->names(); })
      .def(
          "table",
          [](const Snapshot& each, const std::string& name) {
            try {
              return ServedTable{each.version, &each.version->module(name)};
            } catch (const std::out_of_range& error) {
              throw py::key_error(error.what());
            }
          },
          "name"_a);
  py::class_<Reader>(module, "Reader")
      .def(py::init(blocking(&open_reader)), "path"_a)
      .def("refresh", blocking([](Reader& reader) {
             return with_torch_errors([&] { return reader.refresh().version; });
           }))
      .def_property_readonly("newest", &Reader::newest)
      .def("snapshot", [](const Reader& reader) { return Snapshot{reader.snapshot()}; });
}

}  // namespace pinion::python
