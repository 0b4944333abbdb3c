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

using embedding::BagInput;

// What every step passes for each table comes as tuples, which Python makes ten times as fast as
// instances of a bound class. Each has the fields of the struct that it is turned into.
using GivenIds = std::variant<at::Tensor, hash::Column>;
using GivenBags = std::tuple<MaybeTensor, bool, MaybeTensor, bool, bool>;
using GivenFeature =
    std::tuple<embedding::Table*, at::Tensor, GivenIds, std::optional<GivenBags>, bool, bool, bool,
               std::optional<hash::Column>, std::optional<std::string_view>>;
using GivenJob =
    std::tuple<at::Tensor, MaybeTensor, std::vector<at::Tensor>, at::Tensor, embedding::StepOptions,
               std::shared_ptr<embedding::Table>, std::shared_ptr<embedding::OptimizerState>>;

// These copy tensors. Dropping the last reference to one beside Python's would take the GIL.

hash::Column column_of(GivenIds& ids) {
  const auto* numbers = std::get_if<at::Tensor>(&ids);
  if (numbers == nullptr) {
    return std::get<hash::Column>(std::move(ids));
  }
  TORCH_CHECK_TYPE(numbers->layout() == at::kStrided && !numbers->is_nested(),
                   "keys must be a dense tensor, not one with layout ", numbers->layout());
  return hash::column_of(numbers->requires_grad() ? numbers->detach() : *numbers,
                         hash::kNumberKind);
}

BagInput bags_of(const GivenBags& given) {
  const auto& [offsets, include_last_offset, weights, mean, is_window] = given;
  return {offsets, include_last_offset, weights, mean, is_window};
}

std::optional<BagInput> bags_of(const std::optional<GivenBags>& given) {
  return given ? std::optional(bags_of(*given)) : std::nullopt;
}

embedding::Feature feature_of(GivenFeature& given) {
  auto& [table, weight, ids, bags, training, growing, sparse, padding, name] = given;
  return {
      table, weight, column_of(ids), bags_of(bags), {training, growing, sparse, std::move(padding)},
      name};
}

embedding::StepJob job_of(const GivenJob& given) {
  const auto& [weight, gradient, state, steps, options, table, attached] = given;
  return {weight, gradient, state, steps, options, table, attached};
}

template <class Given, class Convert>
auto converted(std::vector<Given>& given, Convert convert) {
  std::vector<decltype(convert(given[0]))> all;
  all.reserve(given.size());
  std::ranges::transform(given, std::back_inserter(all), convert);
  return all;
}

}  // namespace

void bind_embeddings(py::module_& module) {
  using namespace embedding;
  bind_argument(module, "EmbeddingSettings", field("width", &Settings::width),
                field("seed", &Settings::seed), field("init_std", &Settings::init_std),
                field("min_count", &Settings::min_count), field("max_rows", &Settings::max_rows));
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
          [](Table& table, const std::optional<std::shared_ptr<OptimizerState>>& optimizer) {
            table.deferred().set_optimizer(optimizer.value_or(nullptr));
          },
          "optimizer"_a)
      .def("settle_gradient", blocking(&Table::settle_gradient), "is_sparse"_a)
      .def("drop_gradient", [](Table& table) { table.deferred().take(); })
      .def("read_guard", blocking(&Table::read_guard), "urgent"_a = false);
  module
      .def("look_up", blocking([](GivenFeature given, const std::optional<ShardCall>& shard_call) {
             Found found = look_up(feature_of(given), shard_call);
             return std::pair(std::move(found.result), found.retyped);
           }),
           "feature"_a, "shard_call"_a)
      .def("look_up_together", blocking([](std::vector<GivenFeature>& given) {
             Found found = look_up_together(converted(given, feature_of));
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
      .def("check_bags",
           blocking(
               [](const GivenBags& bags, const std::vector<int64_t>& shape,
                  const at::Tensor& weight) { return check_bags(bags_of(bags), shape, weight); }),
           "bags"_a, "shape"_a, "weight"_a)
      .def("pool_received",
           blocking([](const at::Tensor& received, const at::Tensor& picks,
                       const std::optional<GivenBags>& bags) {
             return pool_received(received, picks, bags_of(bags));
           }),
           "received"_a, "picks"_a, "bags"_a)
      .def("empty_rows", blocking([](const at::Tensor& like, int64_t count) {
             return recycled_empty({count, like.size(1)}, like.options());
           }),
           "like"_a, "count"_a);

  py::class_<StepOptions>(module, "StepOptions")
      .def(py::init<int32_t, double, double, double, double, double, double, bool>(), "rule"_a,
           "lr"_a, "weight_decay"_a, "eps"_a = 0.0, "beta1"_a = 0.0, "beta2"_a = 0.0,
           "initial_accumulator_value"_a = 0.0, "fused"_a = false)
      .def("check", blocking(&StepOptions::check));
  module.def("initial_state", blocking(&initial_state), "weight"_a, "options"_a)
      .def("step", blocking([](std::vector<GivenJob>& jobs) { step(converted(jobs, job_of)); }),
           "jobs"_a);
}

}  // namespace pinion::python
