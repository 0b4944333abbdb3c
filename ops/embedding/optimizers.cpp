#include <ATen/ops/scalar_tensor.h>
#include <pinion/optim.h>
#include <torch/serialize/archive.h>

#include <unordered_map>

#include "ops/embedding/modules.h"
#include "ops/embedding/step.h"

namespace pinion::optim {

using embedding::Arrival;
using embedding::StepJob;

struct RowOptimizer::States {
  // What is read from the options of a parameter's group.
  static embedding::StepOptions options_of(Rule rule, const torch::optim::OptimizerOptions& given) {
    const auto& options = dynamic_cast<const Options&>(given);
    const PinionStepRule adagrad =
        options.row_wise() ? PINION_STEP_ROW_WISE_ADAGRAD : PINION_STEP_ADAGRAD;
    return {.rule = rule == Rule::kSgd    ? PINION_STEP_SGD
                    : rule == Rule::kAdam ? PINION_STEP_ADAM
                                          : adagrad,
            .lr = options.lr(),
            .weight_decay = options.weight_decay(),
            .eps = options.eps().value_or(rule == Rule::kAdam ? 1e-8 : 1e-10),
            .beta1 = std::get<0>(options.betas()),
            .beta2 = std::get<1>(options.betas()),
            .initial_accumulator_value =
                rule == Rule::kAdagrad ? options.initial_accumulator_value() : 0};
  }

  StepJob& of(const at::Tensor& parameter, const embedding::StepOptions& options) {
    StepJob& job = by_parameter[parameter.unsafeGetTensorImpl()];
    if (!job.weight.defined()) {
      job = {.weight = parameter,
             .gradient = {},
             .state = embedding::initial_state(parameter, options),
             .steps = at::scalar_tensor(0, at::kLong),
             .options = options,
             .table = embedding::table_of(parameter),
             .attached = std::make_shared<embedding::OptimizerState>()};
      job.attach(Arrival::kCurrent);
    }
    job.options = options;
    return job;
  }

  // Calls visit(name, state) for each parameter.
  template <class Visit>
  void for_each(const RowOptimizer& optimizer, const Visit& visit) {
    for (int64_t number = 0; const auto& group : optimizer.param_groups()) {
      for (const at::Tensor& parameter : group.params()) {
        visit("state" + std::to_string(number++),
              of(parameter, options_of(optimizer.rule_, group.options())));
      }
    }
  }

  std::unordered_map<const void*, StepJob> by_parameter;
};

RowOptimizer::RowOptimizer(Rule rule, std::vector<at::Tensor> parameters, const Options& options)
    : Optimizer(std::move(parameters), std::make_unique<Options>(options)),
      rule_(rule),
      states_(std::make_unique<States>()) {
  States::options_of(rule, options).check();
  states_->for_each(*this, [](const std::string&, const StepJob&) {});
}

RowOptimizer::~RowOptimizer() = default;

at::Tensor RowOptimizer::step(LossClosure closure) {
  at::Tensor loss;
  if (closure != nullptr) {
    const at::AutoGradMode with_gradient(true);
    loss = closure();
  }
  std::vector<StepJob> jobs;
  states_->for_each(*this, [&](const std::string&, const StepJob& job) { jobs.push_back(job); });
  embedding::step(jobs);
  return loss;
}

void RowOptimizer::save(torch::serialize::OutputArchive& archive) const {
  std::vector<double> rates;
  for (const auto& group : param_groups()) {
    rates.push_back(group.options().get_lr());
  }
  archive.write("lr", c10::IValue(rates));
  states_->for_each(*this, [&](const std::string& name, const StepJob& job) {
    const auto held = job.table != nullptr ? job.table->read_guard() : nullptr;
    job.attach(Arrival::kUnsure);
    if (job.attached->attached) {
      job.table->mark_checkpoint();
    }
    archive.write(name, c10::IValue(std::tuple(job.state, job.steps)));
  });
}

void RowOptimizer::load(torch::serialize::InputArchive& archive) {
  c10::IValue value;
  archive.read("lr", value);
  const std::vector<double> rates = value.toDoubleVector();
  TORCH_CHECK_VALUE(rates.size() == param_groups().size(), "the archive has ", rates.size(),
                    " parameter groups, and this optimizer has ", param_groups().size());
  using Saved = std::tuple<std::vector<at::Tensor>, at::Tensor>;
  std::vector<std::pair<StepJob*, Saved>> loaded;
  states_->for_each(*this, [&](const std::string& name, StepJob& job) {
    archive.read(name, value);
    const Saved& saved = loaded.emplace_back(&job, value.to<Saved>()).second;
    TORCH_CHECK_VALUE(std::get<0>(saved).size() == job.state.size(),
                      "the archive is another optimizer's");
  });
  for (auto& [job, saved] : loaded) {
    std::tie(job->state, job->steps) = std::move(saved);
    job->attached = std::make_shared<embedding::OptimizerState>();
  }
  for (size_t group = 0; group < rates.size(); ++group) {
    param_groups()[group].options().set_lr(rates[group]);
  }
}

}  // namespace pinion::optim
