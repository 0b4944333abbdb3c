#include <ATen/ops/scalar_tensor.h>
#include <pinion/optim.h>
#include <torch/serialize/archive.h>

#include <unordered_map>

#include "ops/embedding/core.h"
#include "ops/embedding/links.h"
#include "ops/embedding/step.h"

namespace pinion::optim {

using embedding::RowState;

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

  RowState& of(const at::Tensor& parameter, const embedding::StepOptions& options) {
    std::shared_ptr<RowState>& state = by_parameter[parameter.unsafeGetTensorImpl()];
    if (state == nullptr) {
      state = std::make_shared<RowState>(
          RowState{.tensors = embedding::initial_state(parameter, options),
                   .fill = options.initial_accumulator_value,
                   .steps = at::scalar_tensor(0, at::kLong)});
      embedding::Links<RowState>::add(parameter, state);
    }
    return *state;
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

  std::unordered_map<const void*, std::shared_ptr<RowState>> by_parameter;
};

RowOptimizer::RowOptimizer(Rule rule, std::vector<at::Tensor> parameters, const Options& options)
    : Optimizer(std::move(parameters), std::make_unique<Options>(options)),
      rule_(rule),
      states_(std::make_unique<States>()) {
  States::options_of(rule, options).check();
  states_->for_each(*this, [](const std::string&, const RowState&) {});
}

RowOptimizer::~RowOptimizer() = default;

at::Tensor RowOptimizer::step(LossClosure closure) {
  at::Tensor loss;
  if (closure != nullptr) {
    const at::AutoGradMode with_gradient(true);
    loss = closure();
  }
  std::vector<std::shared_ptr<UseLock::ReadGuard>> guards;
  std::vector<embedding::StepJob> jobs;
  for (const auto& group : param_groups()) {
    const embedding::StepOptions options = States::options_of(rule_, group.options());
    for (const at::Tensor& parameter : group.params()) {
      for (const auto& core : embedding::Links<embedding::Core>::of(parameter)) {
        guards.push_back(core->read_guard());
      }
      if (parameter.grad().defined()) {
        RowState& state = states_->of(parameter, options);
        state.loaded = false;
        jobs.push_back({parameter, parameter.grad(), state.tensors, state.steps, options});
      }
    }
  }
  embedding::step(jobs);
  return loss;
}

void RowOptimizer::save(torch::serialize::OutputArchive& archive) const {
  std::vector<double> rates;
  for (const auto& group : param_groups()) {
    rates.push_back(group.options().get_lr());
  }
  archive.write("lr", c10::IValue(rates));
  states_->for_each(*this, [&](const std::string& name, const RowState& state) {
    archive.write(name, c10::IValue(std::tuple(state.tensors, state.steps)));
  });
}

void RowOptimizer::load(torch::serialize::InputArchive& archive) {
  c10::IValue value;
  archive.read("lr", value);
  const std::vector<double> rates = value.toDoubleVector();
  TORCH_CHECK_VALUE(rates.size() == param_groups().size(), "the archive has ", rates.size(),
                    " parameter groups, and this optimizer has ", param_groups().size());
  std::vector<std::pair<RowState*, RowState>> loaded;
  states_->for_each(*this, [&](const std::string& name, RowState& state) {
    archive.read(name, value);
    const auto [tensors, steps] = value.to<std::tuple<std::vector<at::Tensor>, at::Tensor>>();
    TORCH_CHECK_VALUE(tensors.size() == state.tensors.size(), "the archive is another optimizer's");
    loaded.emplace_back(
        &state, RowState{.tensors = tensors, .fill = state.fill, .steps = steps, .loaded = true});
  });
  for (auto& [state, saved] : loaded) {
    *state = std::move(saved);
  }
  for (size_t group = 0; group < rates.size(); ++group) {
    param_groups()[group].options().set_lr(rates[group]);
  }
}

}  // namespace pinion::optim
