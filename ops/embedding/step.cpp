#include "ops/embedding/step.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/view_as_real.h>
#include <c10/core/InferenceMode.h>

#include <cmath>

#include "backend/torch/compat.h"
#include "ops/embedding/gradients.h"
#include "ops/memory/growable.h"

namespace pinion::embedding {
namespace {

// A scalar is one row, and a complex number two elements.
at::Tensor as_real_rows(const at::Tensor& tensor) {
  const at::Tensor rows = tensor.dim() == 0 ? tensor.unsqueeze(0) : tensor;
  return rows.is_complex() ? at::view_as_real(rows.resolve_conj()) : rows;
}

at::DimVector state_shape(const at::Tensor& rows, PinionStepRule rule) {
  return at::DimVector(rule == PINION_STEP_ROW_WISE_ADAGRAD ? rows.sizes().slice(0, 1)
                                                            : rows.sizes());
}

size_t state_count(PinionStepRule rule) {
  return rule == PINION_STEP_ADAM ? 2 : rule == PINION_STEP_SGD ? 0 : 1;
}

RowStep prepare_step(const StepJob& job, const at::Tensor& given) {
  const StepOptions& options = job.options;
  options.check();
  TORCH_CHECK_TYPE(compat::is_plain(job.weight),
                   "Pinion's optimizers step plain dense tensors, and this parameter is not one");
  const at::Tensor weight = as_real_rows(job.weight);
  TORCH_CHECK_VALUE(given.sizes() == job.weight.sizes() && given.device() == job.weight.device(),
                    "a gradient of shape ", given.sizes(), " on ", given.device(),
                    " does not fit a parameter of shape ", job.weight.sizes(), " on ",
                    job.weight.device());
  TORCH_CHECK_VALUE(job.state.size() == state_count(options.rule),
                    "the state is another optimizer's");
  job.attach(Arrival::kWhole);
  if (!job.steps.is_cpu() || job.steps.scalar_type() != at::kLong) {
    job.steps.set_data(job.steps.to(at::kCPU, at::kLong));
  }
  const at::TensorOptions state_options = weight.options().dtype(real_dtype(weight.scalar_type()));
  for (const at::Tensor& state : job.state) {
    TORCH_CHECK_VALUE(state.sizes() == at::IntArrayRef(state_shape(weight, options.rule)),
                      "optimizer state of shape ", state.sizes(),
                      " does not fit a parameter of shape ", job.weight.sizes(),
                      ". Load the model and the optimizer from one checkpoint");
    if (state.device() != weight.device() || state.dtype() != state_options.dtype()) {
      state.set_data(state.to(state_options));
    }
  }
  const RowGradient gradient = rows_of_gradient(given);
  PinionEmbeddingStep numbers{};
  numbers.rule = options.rule;
  numbers.learning_rate = options.lr;
  numbers.decay = 1 - (options.lr * options.weight_decay);
  numbers.eps = options.eps;
  numbers.beta1 = options.beta1;
  numbers.beta2 = options.beta2;
  const int64_t number = *job.steps.const_data_ptr<int64_t>() + 1;
  numbers.rounding_seed = 1 + (number % UINT32_MAX);
  if (options.rule == PINION_STEP_ADAM) {
    numbers.learning_rate *=
        std::sqrt(1 - std::pow(options.beta2, number)) / (1 - std::pow(options.beta1, number));
  }
  return {.weight = weight,
          .squares = job.state.empty() ? at::Tensor() : job.state.back(),
          .averages = job.state.size() < 2 ? at::Tensor() : job.state.front(),
          .rows = gradient.rows,
          .gradient = as_real_rows(gradient.values.to(job.weight.scalar_type())),
          .numbers = numbers};
}

}  // namespace

void StepOptions::check() const {
  const auto require = [](const char* name, double value, double limit = INFINITY) {
    TORCH_CHECK_VALUE(value >= 0 && value < limit, name, " must be at least 0 and ",
                      limit == 1 ? "below 1" : "finite", ", not ", value);
  };
  require("lr", lr);
  require("weight_decay", weight_decay);
  require("eps", eps);
  require("initial_accumulator_value", initial_accumulator_value);
  require("each of betas", beta1, 1);
  require("each of betas", beta2, 1);
}

std::vector<at::Tensor> initial_state(const at::Tensor& weight, const StepOptions& options) {
  options.check();
  const c10::InferenceMode normal_tensors(false);
  const at::Tensor rows = as_real_rows(weight.detach());
  std::vector<at::Tensor> state(state_count(options.rule));
  for (at::Tensor& tensor : state) {
    tensor = growable_empty(state_shape(rows, options.rule),
                            rows.options().dtype(real_dtype(rows.scalar_type())))
                 .fill_(options.initial_accumulator_value);
  }
  return state;
}

void StepJob::attach(Arrival arrival) const {
  if (table != nullptr) {
    std::vector<RowColumn> columns;
    columns.reserve(state.size());
    for (const at::Tensor& tensor : state) {
      columns.push_back({tensor, options.initial_accumulator_value});
    }
    table->attach(attached, std::move(columns), arrival);
  }
}

void step(const std::vector<StepJob>& jobs) {
  std::vector<std::shared_ptr<UseLock::ReadGuard>> guards;
  for (const StepJob& job : jobs) {
    if (job.table != nullptr) {
      guards.push_back(job.table->read_guard(!guards.empty()));
    }
  }
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  std::vector<std::pair<const StepJob*, RowStep>> steps;
  steps.reserve(jobs.size());
  for (const StepJob& job : jobs) {
    if (const at::Tensor gradient = job.gradient.value_or(job.weight.grad()); gradient.defined()) {
      steps.emplace_back(&job, prepare_step(job, gradient));
    }
  }
  for (const auto& [job, rows] : steps) {
    step_rows(rows);
    job->table != nullptr ? job->table->mark_written() : compat::mark_written(job->weight);
    ++*job->steps.mutable_data_ptr<int64_t>();
  }
}

}  // namespace pinion::embedding
