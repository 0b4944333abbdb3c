#include "ops/embedding/step.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/view_as_real.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <cmath>

#include "backend/torch/compat.h"
#include "backend/torch/sync_check.h"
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

// It has no gradient yet.
RowStep prepare_step(const StepJob& job) {
  const StepOptions& options = job.options;
  options.check();
  TORCH_CHECK_TYPE(compat::is_plain(job.weight),
                   "Pinion's optimizers step plain dense tensors, and this parameter is not one");
  const at::Tensor weight = as_real_rows(job.weight);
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
          .rows = {},
          .gradient = {},
          .numbers = numbers};
}

RowStep prepare_step(const StepJob& job, const at::Tensor& given) {
  RowStep step = prepare_step(job);
  TORCH_CHECK_VALUE(given.sizes() == job.weight.sizes() && given.device() == job.weight.device(),
                    "a gradient of shape ", given.sizes(), " on ", given.device(),
                    " does not fit a parameter of shape ", job.weight.sizes(), " on ",
                    job.weight.device());
  const RowGradient gradient = rows_of_gradient(given);
  step.rows = gradient.rows;
  step.gradient = as_real_rows(gradient.values.to(job.weight.scalar_type()));
  return step;
}

// The steps of one call. The destructor counts those that were taken, and gives the others' tables
// their deferred gradients back.
class Steps {
 public:
  explicit Steps(size_t most) {
    steps_.reserve(most);
    owners_.reserve(most);
  }

  // NOLINTNEXTLINE(bugprone-exception-escape): the lists that get them back have held them before.
  ~Steps() {
    for (size_t i = 0; i < owners_.size(); ++i) {
      auto& [job, deferred] = owners_[i];
      if (i < steps_.size() && steps_[i].is_done) {
        job->table != nullptr ? job->table->mark_written() : compat::mark_written(job->weight);
        ++*job->steps.mutable_data_ptr<int64_t>();
        job->table != nullptr && job->options.fused ? job->weight.mutable_grad().reset() : void();
      } else if (!deferred.empty()) {
        job->table->deferred().add(std::move(deferred));
      }
    }
  }

  Steps(const Steps&) = delete;
  Steps& operator=(const Steps&) = delete;

  void add(const StepJob& job) {
    if (job.table != nullptr) {
      DeferredGradients& deferred = job.table->deferred();
      deferred.set_optimizer(job.options.fused ? job.attached : nullptr);
      if (!job.options.fused || job.weight.grad().defined()) {
        job.table->settle_gradient(job.options.fused);
      }
      if (std::vector<DeferredGradient> own = deferred.take(); !own.empty()) {
        lookups_.push_back(job.table->followed(owners_.emplace_back(&job, std::move(own)).second));
        steps_.push_back(prepare_step(job));
        return;
      }
    }
    if (const at::Tensor gradient = job.gradient.value_or(job.weight.grad()); gradient.defined()) {
      owners_.emplace_back(&job, std::vector<DeferredGradient>());
      steps_.push_back(prepare_step(job, gradient));
    }
  }

  void run() {
    if (!lookups_.empty()) {
      std::vector<GroupedGradient> grouped = group_gradients(merged(std::move(lookups_)));
      for (auto next = grouped.begin(); RowStep& step : steps_) {
        if (!step.gradient.defined()) {
          step.rows = std::move(next->rows);
          step.sums = std::move(next++->sums);
        }
      }
    }
    step_rows(steps_);
  }

 private:
  std::vector<RowStep> steps_;
  std::vector<std::pair<const StepJob*, std::vector<DeferredGradient>>> owners_;  // of each step
  std::vector<std::vector<LookupGradient>> lookups_;  // of each step that has no gradient
};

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
  const bool waits = sync_check::active() && std::ranges::any_of(jobs, [](const StepJob& job) {
                       const at::Tensor& gradient =
                           job.gradient ? *job.gradient : job.weight.grad();
                       return is_pinion(job.weight) && gradient.defined() && gradient.is_sparse();
                     });
  const sync_check::Declared declared(waits ? "a sparse step that is not fused" : "");
  std::vector<std::shared_ptr<UseLock::ReadGuard>> guards;
  for (const StepJob& job : jobs) {
    if (job.table != nullptr) {
      guards.push_back(job.table->read_guard(!guards.empty()));
    }
  }
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  Steps steps(jobs.size());
  for (const StepJob& job : jobs) {
    steps.add(job);
  }
  steps.run();
}

}  // namespace pinion::embedding
