// Embeddings, their shards and their optimizers.
#include <string>
#include <variant>

#include "ops/embedding/lookups.h"
#include "ops/embedding/nulls.h"
#include "ops/embedding/shards.h"
#include "ops/embedding/step.h"
#include "ops/memory/recycled.h"
#include "python_ext/bindings.h"

namespace pinion::python {
namespace {

// A tensor spares Python the making of a column.
using AnyIds = std::variant<at::Tensor, hash::Column>;

hash::Column column_of(AnyIds ids) {
  const auto* numbers = std::get_if<at::Tensor>(&ids);
  return numbers != nullptr ? hash::column_of(*numbers, hash::kNumberKind)
                            : std::get<hash::Column>(std::move(ids));
}

// A Feature, with its Mode's fields in that one's place. Python makes a tuple the fastest.
using GivenFeature =
    std::tuple<embedding::Table*, at::Tensor, AnyIds, std::optional<embedding::BagInput>, bool,
               bool, bool, std::optional<hash::Column>, std::optional<std::string_view>>;

embedding::Feature feature_of(GivenFeature& given) {
  auto& [table, weight, ids, bags, training, growing, sparse, padding, name] = given;
  return {table,
          std::move(weight),
          column_of(std::move(ids)),
          std::move(bags),
          {training, growing, sparse, std::move(padding)},
          name};
}

}  // namespace

void bind_embeddings(py::module_& module) {
  using namespace embedding;
  bind_argument(module, "EmbeddingSettings", field("width", &Settings::width),
                field("seed", &Settings::seed), field("init_std", &Settings::init_std),
                field("min_count", &Settings::min_count), field("max_rows", &Settings::max_rows));
  bind_record(module, "BagInput", field("offsets", &BagInput::offsets),
              field("include_last_offset", &BagInput::include_last_offset),
              field("weights", &BagInput::weights), field("mean", &BagInput::mean),
              field("is_window", &BagInput::is_window));
  bind_argument(module, "RowColumn", field("tensor", &RowColumn::tensor),
                field("fill", &RowColumn::fill));
  bind_argument(module, "EmbeddingHooks", field("check_change", &Hooks::check_change),
                field("check_load", &Hooks::check_load),
                field("while_waiting", &Hooks::while_waiting));
  bind_record(module, "Initializer", field("uniform", &Initializer::uniform),
              field("scale", &Initializer::scale), field("shift", &Initializer::shift),
              field("low", &Initializer::low), field("high", &Initializer::high));
  py::class_<OptimizerState, std::shared_ptr<OptimizerState>>(module, "OptimizerState")
      .def(py::init())
      .def("is_attached", [](const OptimizerState& state) { return state.attached.has_value(); });
  py::enum_<Arrival>(module, "Arrival")
      .value("CURRENT", Arrival::kCurrent)
      .value("WHOLE", Arrival::kWhole)
      .value("FIRST_ROWS", Arrival::kFirstRows)
      .value("UNSURE", Arrival::kUnsure);
  bind_argument(module, "ShardCall", field("occurrences", &ShardCall::occurrences),
                field("agree", &ShardCall::agree));
  py::class_<UseLock::ReadGuard, std::shared_ptr<UseLock::ReadGuard>>(module, "ReadGuard")
      .def("release", &UseLock::ReadGuard::release);
  using Padding = std::optional<hash::Column>;
  py::class_<Table, std::shared_ptr<Table>>(module, "EmbeddingTable")
      .def(py::init(blocking(&Table::create)), "settings"_a, "weight"_a, "hooks"_a, "entries"_a)
      .def("handle", &Table::handle)
      .def("find", blocking(&Table::find), "ids"_a, "padding"_a)
      .def("update", blocking(&Table::update), "ids"_a, "rows"_a, "padding"_a)
      .def("erase", blocking(&Table::erase), "ids"_a)
      .def("initialize", blocking(&Table::initialize), "initializer"_a, "redraws"_a)
      .def("keys", blocking(&Table::keys))
      .def("key_type", blocking(&Table::key_type))
      .def("digest", blocking(&Table::digest))
      .def("initializer", blocking(&Table::initializer))
      .def("stats", blocking(&Table::stats))
      .def("rows", blocking(&Table::rows), "differentiable"_a)
      .def("replace_rows", blocking(&Table::replace_rows), "assign"_a)
      .def("keep_rows", blocking(&Table::keep_rows))
      .def("save", blocking(&Table::save))
      .def("fields", blocking(&Table::fields))
      .def("load", blocking(&Table::load), "entries"_a)
      .def("follow", blocking(&Table::follow), "other"_a)
      .def("clear", blocking(&Table::clear))
      .def("attach", blocking(&Table::attach), "state"_a, "columns"_a, "arrival"_a)
      .def("mark_checkpoint", blocking(&Table::mark_checkpoint))
      .def("checkpoint_rows", blocking(&Table::checkpoint_rows))
      .def(
          "fuse",
          [](Table& table, const std::shared_ptr<OptimizerState>& optimizer) {
            table.deferred().set_optimizer(optimizer);
          },
          "optimizer"_a.none())
      .def("settle_gradient", blocking(&Table::settle_gradient), "is_sparse"_a)
      .def("drop_gradient", [](Table& table) { table.deferred().take(); })
      .def("read_guard", blocking(&Table::read_guard), "urgent"_a = false);
  module
      .def("look_up", blocking([](GivenFeature given, const std::optional<ShardCall>& shard_call) {
             Found found = look_up(feature_of(given), shard_call);
             return std::pair(std::move(found.result), found.retyped);
           }),
           "feature"_a, "shard_call"_a)
      .def("look_up_together", blocking([](std::vector<GivenFeature> given) {
             std::vector<Feature> features;
             features.reserve(given.size());
             std::ranges::transform(given, std::back_inserter(features), feature_of);
             Found found = look_up_together(std::move(features));
             return std::pair(std::move(found.result), found.retyped);
           }),
           "features"_a)
      .def("fields_of", blocking(py::overload_cast<const Keys&, const std::string&>(&fields_of)),
           "keys"_a, "kind"_a)
      .def("unpacked", blocking(&unpacked), "ids"_a)
      .def("nulls_of", blocking([](const hash::Column& ids, const Padding& padding) {
             const at::Tensor nulls = nulls_of(ids, padding);
             return nulls.defined() ? MaybeTensor(nulls) : std::nullopt;
           }),
           "ids"_a, "padding"_a)
      .def("reordered", blocking(&reordered), "column"_a, "old_rows"_a, "weight"_a);
  module.attr("MOMENT_SIZE") = kMomentSize;

  bind_result(module, "Routed", field("distinct", &Routed::distinct),
              field("counts", &Routed::counts), field("picks", &Routed::picks),
              field("occurrences", &Routed::occurrences));
  module.def("route", blocking(&route), "ids"_a, "kind"_a, "ranks"_a)
      .def("check_bags", blocking(&check_bags), "bags"_a, "shape"_a, "weight"_a)
      .def("pool_received", blocking(&pool_received), "received"_a, "picks"_a, "bags"_a)
      .def("empty_rows", blocking([](const at::Tensor& like, int64_t count) {
             return recycled_empty({count, like.size(1)}, like.options());
           }),
           "like"_a, "count"_a);

  py::class_<StepOptions>(module, "StepOptions")
      .def(py::init<int32_t, double, double, double, double, double, double, bool>(), "rule"_a,
           "lr"_a, "weight_decay"_a, "eps"_a = 0.0, "beta1"_a = 0.0, "beta2"_a = 0.0,
           "initial_accumulator_value"_a = 0.0, "fused"_a = false)
      .def("check", blocking(&StepOptions::check));
  bind_argument(module, "StepJob", field("weight", &StepJob::weight),
                field("gradient", &StepJob::gradient), field("state", &StepJob::state),
                field("steps", &StepJob::steps), field("options", &StepJob::options),
                field("table", &StepJob::table), field("attached", &StepJob::attached));
  module.def("initial_state", blocking(&initial_state), "weight"_a, "options"_a)
      .def("step", blocking(&step), "jobs"_a);
}

}  // namespace pinion::python
