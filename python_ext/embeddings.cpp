// Embeddings, their shards and their optimizers.
#include <torch/csrc/distributed/c10d/Work.hpp>

#include <chrono>
#include <string>
#include <thread>

#include "ops/embedding/lookups.h"
#include "ops/embedding/step.h"
#include "ops/memory/recycled.h"
#include "ops/shards/replies.h"
#include "python_ext/bindings.h"
#include "python_ext/given.h"

namespace pinion::python {
namespace {

// What every step passes for each table comes as tuples, which Python makes ten times as fast as
// instances of a bound class. Each has the fields of the struct that it is turned into.
using GivenFeature =
    std::tuple<embedding::Table*, at::Tensor, GivenIds, std::optional<GivenBags>, bool, bool, bool,
               std::optional<hash::Column>, std::optional<std::string>>;
using GivenJob =
    std::tuple<at::Tensor, MaybeTensor, std::vector<at::Tensor>, at::Tensor, embedding::StepOptions,
               std::shared_ptr<embedding::Table>, std::shared_ptr<embedding::OptimizerState>>;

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

void bind_shards(py::module_& module) {
  using namespace shards;
  module.attr("STATUS_BYTES") = kStatusBytes;
  module.def("empty_bytes", blocking([](int64_t count, at::Device device) {
               return recycled_empty({count}, at::device(device).dtype(at::kByte));
             }),
             "count"_a, "device"_a);
  module.def(
      "yield_until_done", blocking([](const c10::intrusive_ptr<c10d::Work>& work, double seconds) {
        const auto end = std::chrono::steady_clock::now() + std::chrono::duration<double>(seconds);
        while (!work->isCompleted() && std::chrono::steady_clock::now() < end) {
          std::this_thread::yield();
        }
      }),
      "work"_a, "seconds"_a);
  py::enum_<Asks>(module, "Asks")
      .value("ROWS", Asks::kRows)
      .value("PRESENCE", Asks::kPresence)
      .value("EACH", Asks::kEach);
  bind_result(module, "ShardInputs", field("shape", &Inputs::shape),
              field("layout", &Inputs::layout), field("modes", &Inputs::modes),
              field("initializers", &Inputs::initializers))
      .def_static("of_features",
                  blocking([](std::vector<GivenFeature>& given, bool is_collection, Asks asks) {
                    return Inputs::of_features(converted(given, feature_of), is_collection, asks);
                  }),
                  "features"_a, "is_collection"_a, "asks"_a)
      .def_static("of_keys", blocking(&Inputs::of_keys), "keys"_a, "kind"_a, "asks"_a, "width"_a,
                  "like"_a)
      .def_property_readonly("device", [](const Inputs& inputs) { return inputs.options.device(); })
      .def("snapshot", blocking(&Inputs::snapshot))
      .def("learned_weights", &Inputs::learned_weights);
  bind_result(module, "Route", field("requests", &Route::requests),
              field("request_bytes", &Route::request_bytes),
              field("reply_bytes", &Route::reply_bytes))
      .def(py::init(blocking([](const Inputs& inputs, int64_t rank, int64_t ranks) {
             return Route(inputs, rank, ranks);
           })),
           "inputs"_a, "rank"_a, "ranks"_a)
      .def_property_readonly("picks", [](const Route& route) { return route.features[0].picks; })
      .def_property_readonly("counts", [](const Route& route) { return route.features[0].results; })
      .def("serves", blocking(&Route::serves), "call"_a);
  py::class_<Replies>(module, "Replies")
      .def(
          py::init(blocking([](const Route& route, const Inputs& inputs, const at::Tensor& requests,
                               const std::vector<int64_t>& request_bytes, const at::Tensor& served,
                               const at::Tensor& asked) {
            return Replies(route, inputs, requests, request_bytes, served, asked);
          })),
          "route"_a, "inputs"_a, "requests"_a, "request_bytes"_a, "served"_a, "asked"_a)
      .def("serve", blocking([](Replies& replies, const std::function<void()>& exchange) {
             embedding::Found found = replies.serve(exchange);
             return std::pair(std::move(found.result), found.retyped);
           }),
           "exchange"_a)
      .def("ids", &Replies::ids)
      .def("wants_rows", &Replies::wants_rows)
      .def("reply", blocking(&Replies::reply), "rows"_a, "found"_a)
      .def("pool", blocking(&Replies::pool))
      .def("found", blocking(&Replies::found))
      .def("pack_gradient", blocking(&Replies::pack_gradient), "gradient"_a, "divisor"_a)
      .def("served_gradient", blocking(&Replies::served_gradient));
}

}  // namespace

void bind_embeddings(py::module_& module) {
  using namespace embedding;
  bind_argument(module, "EmbeddingSettings", field("width", &Settings::width),
                field("seed", &Settings::seed), field("init_std", &Settings::init_std),
                field("min_count", &Settings::min_count), field("max_rows", &Settings::max_rows),
                field("eviction", &Settings::eviction));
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
  py::class_<UseLock::ReadGuard, std::shared_ptr<UseLock::ReadGuard>>(module, "ReadGuard")
      .def("release", &UseLock::ReadGuard::release);
  py::class_<Table, std::shared_ptr<Table>>(module, "EmbeddingTable")
      .def(py::init(blocking(&Table::create)), "settings"_a, "weight"_a, "hooks"_a, "entries"_a)
      .def("handle", &Table::handle)
      .def("set_share", blocking([](Table& table, int64_t rows, int64_t candidates) {
             table.set_share({rows, candidates});
           }),
           "rows"_a, "candidates"_a)
      .def("find", blocking(&Table::find), "ids"_a, "padding"_a)
      .def("update", blocking(&Table::update), "ids"_a, "rows"_a, "padding"_a)
      .def("erase", blocking(&Table::erase), "ids"_a)
      .def("expire", blocking([](Table& table, int64_t idle_calls) {
             hash::Column idle = table.expire(idle_calls);
             return std::pair(idle.shape[0], idle);
           }),
           "idle_calls"_a)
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
      .def("look_up", blocking([](GivenFeature given) {
             Found found = look_up(feature_of(given));
             return std::pair(std::move(found.result), found.retyped);
           }),
           "feature"_a)
      .def("look_up_together", blocking([](std::vector<GivenFeature>& given) {
             Found found = look_up_together(converted(given, feature_of));
             return std::pair(std::move(found.result), found.retyped);
           }),
           "features"_a)
      .def("fields_of", blocking(py::overload_cast<const Keys&, const std::string&>(&fields_of)),
           "keys"_a, "kind"_a)
      .def("unpacked", blocking(&unpacked), "ids"_a)
      .def("check_bags",
           blocking([](const GivenBags& bags, const std::vector<int64_t>& shape,
                       const at::Tensor& weight) {
             return checked_bags(bags_of(bags), shape, weight).count(0);
           }),
           "bags"_a, "shape"_a, "weight"_a)
      .def("reordered", blocking(&reordered), "column"_a, "old_rows"_a, "weight"_a);
  module.attr("MOMENT_SIZE") = kMomentSize;

  py::class_<StepOptions>(module, "StepOptions")
      .def(py::init<int32_t, double, double, double, double, double, double, bool>(), "rule"_a,
           "lr"_a, "weight_decay"_a, "eps"_a = 0.0, "beta1"_a = 0.0, "beta2"_a = 0.0,
           "initial_accumulator_value"_a = 0.0, "fused"_a = false)
      .def("check", blocking(&StepOptions::check));
  module.def("initial_state", blocking(&initial_state), "weight"_a, "options"_a)
      .def("step", blocking([](std::vector<GivenJob>& jobs) { step(converted(jobs, job_of)); }),
           "jobs"_a);
  bind_shards(module);
}

}  // namespace pinion::python
