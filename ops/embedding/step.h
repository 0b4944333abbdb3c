// The step of pinion.optim and pinion::optim.
#pragma once

#include <ATen/core/Tensor.h>
#include <pinion/embedding_extension.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "backend/runtime/internal_api.h"
#include "ops/embedding/table.h"

namespace pinion::embedding {

struct StepOptions {
  PinionStepRule rule;
  double lr;
  double weight_decay;
  double eps;
  double beta1;
  double beta2;
  double initial_accumulator_value;
  // For an embedding's weight: whether backward passes defer its gradient, and a step uses that up.
  bool fused = false;

  // Throws c10::ValueError.
  PINION_INTERNAL void check() const;
};

// None, Adagrad's sum, or Adam's two moments, as they are before the first step.
PINION_INTERNAL std::vector<at::Tensor> initial_state(const at::Tensor& weight,
                                                      const StepOptions& options);

// A parameter and its optimizer's state.
struct StepJob {
  at::Tensor weight;
  std::optional<at::Tensor> gradient;  // by default the weight's, which may have none
  std::vector<at::Tensor> state;
  at::Tensor steps;  // an int64 scalar on the CPU, which counts this one afterwards
  StepOptions options;
  // These are null unless the parameter is an embedding's weight.
  std::shared_ptr<Table> table;
  std::shared_ptr<OptimizerState> attached;

  // Makes the state columns of the table, if there is one.
  void attach(Arrival arrival) const;
};

// Checks every job before it runs the first. State that has another device or dtype than it should
// is converted in place.
PINION_INTERNAL void step(const std::vector<StepJob>& jobs);

}  // namespace pinion::embedding
