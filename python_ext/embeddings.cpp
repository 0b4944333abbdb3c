// Embeddings, their shards and their optimizers.
#include <string>

#include "ops/embedding/core.h"
#include "ops/embedding/shards.h"
#include "ops/embedding/step.h"
#include "ops/memory/recycled.h"
#include "python_ext/bindings.h"

namespace pinion::python {

void bind_embeddings(py::module_& module) {
  using namespace embedding;
  bind_argument(module, "EmbeddingSettings", field("width", &Settings::width),
                field("seed", &Settings::seed), field("init_std", &Settings::init_std),
                field("min_count", &Settings::min_count), field("max_rows", &Settings::max_rows));
  bind_record(module, "BagInput", field("offsets", &BagInput::offsets),
              field("include_last_offset", &BagInput::include_last_offset),
              field("weights", &BagInput::weights), field("mean", &BagInput::mean));
  bind_argument(module, "Follower", field("tensor", &Follower::tensor),
                field("fill", &Follower::fill), field("room", &Follower::room));
  bind_argument(module, "EmbeddingHooks", field("prepare", &Hooks::prepare),
                field("reloaded", &Hooks::reloaded));
  bind_argument(module, "ShardCall", field("occurrences", &ShardCall::occurrences),
                field("agree", &ShardCall::agree));
  py::class_<UseLock::ReadGuard, std::shared_ptr<UseLock::ReadGuard>>(module, "ReadGuard")
      .def("release", &UseLock::ReadGuard::release);
  py::class_<Core, std::shared_ptr<Core>>(module, "Embedding")
      .def(py::init(blocking(&Core::create)), "settings"_a, "device"_a, "hooks"_a, "saved_seed"_a)
      .def("handle", &Core::handle)
      .def("forward",
           blocking([](Core& core, const at::Tensor& weight, const hash::Column& ids,
                       const std::optional<BagInput>& bags, bool training, bool growing,
                       bool sparse, const std::optional<ShardCall>& shard_call) {
             return core.forward(weight, ids, bags,
                                 {.training = training, .growing = growing, .sparse = sparse},
                                 shard_call);
           }),
           "weight"_a, "ids"_a, "bags"_a, "training"_a, "growing"_a, "sparse"_a, "shard_call"_a)
      .def("erase", blocking(&Core::erase), "weight"_a, "ids"_a)
      .def("keys", blocking(&Core::keys))
      .def("key_type", blocking(&Core::key_type))
      .def("seed", blocking(&Core::seed))
      .def("stats", blocking(&Core::stats), "weight"_a)
      .def("move_to", blocking(&Core::move_to), "device"_a)
      .def("save", blocking(&Core::save), "weight"_a, "lends"_a)
      .def("load", blocking(&Core::load), "weight"_a, "entries"_a)
      .def("read_guard", blocking(&Core::read_guard));
  module
      .def("entries_of",
           blocking(
               py::overload_cast<const at::Tensor&, const Keys&, const std::string&>(&entries_of)),
           "weight"_a, "keys"_a, "kind"_a)
      .def("reordered", blocking(&reordered), "tensor"_a, "old_rows"_a, "fill"_a);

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
      .def(py::init<int32_t, double, double, double, double, double, double>(), "rule"_a, "lr"_a,
           "weight_decay"_a, "eps"_a = 0.0, "beta1"_a = 0.0, "beta2"_a = 0.0,
           "initial_accumulator_value"_a = 0.0)
      .def("check", blocking(&StepOptions::check));
  bind_argument(module, "StepJob", field("weight", &StepJob::weight),
                field("gradient", &StepJob::gradient), field("state", &StepJob::state),
                field("steps", &StepJob::steps), field("options", &StepJob::options));
  module.def("initial_state", blocking(&initial_state), "weight"_a, "options"_a)
      .def("step", blocking(&step), "jobs"_a);
}

}  // namespace pinion::python
