// Optimizers that read and write only the rows that a gradient has. They follow the rules of
// torch_pinion.optim.
#pragma once

#include <pinion/export.h>
#include <torch/arg.h>
#include <torch/optim/optimizer.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <tuple>
#include <utility>
#include <vector>

namespace pinion::optim {

// Each optimizer reads only the options that its Python counterpart has.
struct Options : torch::optim::OptimizerCloneableOptions<Options> {
  // NOLINTNEXTLINE(misc-explicit-constructor): so that SGD(parameters, 0.1) works.
  Options(double lr) : lr_(lr) {}

  using Betas = std::tuple<double, double>;

  TORCH_ARG(double, lr);
  TORCH_ARG(double, weight_decay) = 0;
  TORCH_ARG(std::optional<double>, eps);  // by default 1e-10 for Adagrad, and 1e-8 for Adam
  TORCH_ARG(double, initial_accumulator_value) = 0;
  TORCH_ARG(bool, row_wise) = false;
  TORCH_ARG(Betas, betas) = { 0.9, 0.999 };

 public:
  [[nodiscard]] double get_lr() const override { return lr(); }
  void set_lr(double value) override { lr(value); }
};

class PINION_API RowOptimizer : public torch::optim::Optimizer {
 public:
  ~RowOptimizer() override;

  at::Tensor step(LossClosure closure = nullptr) override;
  // The archive contains the optimizer's state and the learning rates.
  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;

 protected:
  enum class Rule : uint8_t { kSgd, kAdagrad, kAdam };

  RowOptimizer(Rule rule, std::vector<at::Tensor> parameters, const Options& options);

 private:
  struct States;

  Rule rule_;
  std::unique_ptr<States> states_;
};

class SGD : public RowOptimizer {
 public:
  SGD(std::vector<at::Tensor> parameters, const Options& options)
      : RowOptimizer(Rule::kSgd, std::move(parameters), options) {}
};

class Adagrad : public RowOptimizer {
 public:
  Adagrad(std::vector<at::Tensor> parameters, const Options& options)
      : RowOptimizer(Rule::kAdagrad, std::move(parameters), options) {}
};

class Adam : public RowOptimizer {
 public:
  Adam(std::vector<at::Tensor> parameters, const Options& options)
      : RowOptimizer(Rule::kAdam, std::move(parameters), options) {}
};

}  // namespace pinion::optim
