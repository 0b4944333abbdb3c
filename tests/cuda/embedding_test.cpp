// Embeddings on plain `cuda` tensors. The stand-in backend has no autograd kernels or sparse
// tensors, so this calls the steps of a backward pass itself.
#include <ATen/ops/arange.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/randn.h>
#include <gtest/gtest.h>
#include <stand_in.h>

#include "backend/torch/cuda_bridge.h"
#include "ops/embedding/gradients.h"
#include "ops/embedding/lookups.h"
#include "ops/embedding/step.h"

namespace pinion::embedding {
namespace {

class CudaEmbedding : public testing::Test {
 protected:
  static void SetUpTestSuite() { replace_cuda_driver(CUDA_DRIVER); }

  const at::Device gpu{at::kCUDA, 0};
};

TEST_F(CudaEmbedding, GivesTheCpusRowsThroughGrowthAndEviction) {
  const at::Tensor ids = at::randint(60, {8, 5, 4});
  const auto run = [&](at::Device device, std::optional<int64_t> max_rows) {
    const at::Tensor weight = at::randn({0, 4}).to(device).requires_grad_();
    const auto table =
        Table::create({4, 1, 1, 1, max_rows}, weight, {[](auto&&...) {}, {}, {}}, {});
    const at::NoGradGuard no_gradient;
    std::vector<at::Tensor> results;
    for (int64_t step = 0; step < ids.size(0); ++step) {
      const auto [out, retyped] =
          look_up({table.get(),
                   weight,
                   table->column_of(ids[step].to(device)),
                   BagInput{{}, false, {}, true},
                   {.training = step % 3 != 2, .growing = true, .sparse = true, .padding = {}}});
      results.push_back(out.cpu());
    }
    results.push_back(weight.cpu());
    return std::pair(results, table->stats().at("misses"));
  };
  for (const std::optional<int64_t> max_rows :
       {std::optional<int64_t>(), std::optional<int64_t>(25)}) {
    const auto [results, misses] = run(gpu, max_rows);
    const auto [expected, expected_misses] = run(at::kCPU, max_rows);
    EXPECT_TRUE(std::ranges::equal(results, expected, &at::Tensor::equal));
    EXPECT_EQ(misses, expected_misses);
  }
}

TEST_F(CudaEmbedding, SumsGradientsAsTheCpuDoes) {
  const at::Tensor gradient = at::randn({30, 8});
  const at::Tensor offsets = at::arange(31).mul(40);
  for (const at::Tensor& rows :
       {at::randint(-1, 3, {1200}), at::randint(900, {1200}), at::randint(-1, 0, {1200})}) {
    for (const Bags& bags : {Bags{.offsets = offsets, .mean = true},
                             Bags{.offsets = offsets, .weights = at::randn({1200})}}) {
      const RowGradient expected = sum_gradients({{gradient, rows, 900, bags}})[0];
      const RowGradient found = sum_gradients({{gradient.to(gpu), rows.to(gpu), 900, bags}})[0];
      EXPECT_TRUE(found.rows.cpu().equal(expected.rows));
      EXPECT_TRUE(found.values.cpu().equal(expected.values));
    }
  }
}

TEST_F(CudaEmbedding, AFusedStepOfManyTablesWaitsOnceAndHasTheLaunchesOfTwo) {
  constexpr int64_t kWidth = 4;
  const auto run = [&](at::Device device, int64_t tables) {
    const StepOptions options{PINION_STEP_ADAGRAD, 0.1, 0, 1e-8, 0, 0, 0, true};
    const at::Tensor ids = at::arange(tables * 6).remainder(5).view({tables, 3, 2}).to(device);
    const at::Tensor gradient = at::arange(3 * kWidth, at::kFloat).view({3, kWidth}).to(device);
    const at::NoGradGuard no_gradient;
    std::vector<StepJob> jobs;
    std::vector<Feature> features;
    for (int64_t i = 0; i < tables; ++i) {
      const at::Tensor weight = at::randn({0, kWidth}).to(device).requires_grad_();
      const auto table =
          Table::create({kWidth, i, 1, 1, {}}, weight, {[](auto&&...) {}, {}, {}}, {});
      features.push_back({table.get(),
                          weight,
                          table->column_of(ids[i]),
                          BagInput{{}, false, {}, false},
                          {true, true}});
      look_up(features.back());
      jobs.push_back({weight,
                      {},
                      initial_state(weight, options),
                      at::arange(1)[0],
                      options,
                      table,
                      std::make_shared<OptimizerState>()});
      const auto [keys, type] = table->keys();
      const Moment now{keys.count(), 0, keys.count()};
      const at::Tensor rows = table->find(features.back().ids, {}).cpu().view(-1);
      table->deferred().add({{{gradient, rows, now.rows, {at::arange(0, 7, 2)}}, now, true}});
    }
    const std::pair before(stand_in::host_waits(), stand_in::launches());
    const at::Tensor out = look_up_together(features).result;
    step(jobs);
    const std::pair counts(stand_in::host_waits() - before.first,
                           stand_in::launches() - before.second);
    return std::tuple(counts, out.cpu(), jobs.back().weight.cpu());
  };
  const auto [counts, out, weight] = run(gpu, 26);
  const auto [none, expected_out, expected_weight] = run(at::kCPU, 26);
  EXPECT_TRUE(out.equal(expected_out) && weight.equal(expected_weight));
  EXPECT_EQ(counts.first, 1);
  EXPECT_EQ(counts, std::get<0>(run(gpu, 2)));
}

}  // namespace
}  // namespace pinion::embedding
