// Embeddings on plain `cuda` tensors. The stand-in backend has no autograd kernels or sparse
// tensors, so this calls the steps of a backward pass itself.
#include <ATen/ops/arange.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/randn.h>
#include <gtest/gtest.h>

#include "backend/torch/cuda_bridge.h"
#include "ops/embedding/gradients.h"
#include "ops/embedding/table.h"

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
      const auto [out, retyped] = table->forward(
          weight, table->column_of(ids[step].to(device)), BagInput{{}, false, {}, true},
          {.training = step % 3 != 2, .growing = true, .sparse = true, .padding = {}});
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
  const at::Tensor divisors = at::arange(1, 31, at::kFloat);
  const at::Tensor offsets = at::arange(31).mul(40);
  for (const at::Tensor& rows :
       {at::randint(-1, 3, {1200}), at::randint(900, {1200}), at::randint(-1, 0, {1200})}) {
    for (const Bags& bags : {Bags{.offsets = offsets, .mean = true},
                             Bags{.offsets = offsets, .weights = at::randn({1200})}}) {
      const RowGradient expected = sum_gradients(gradient, rows, 900, bags, divisors);
      const RowGradient found =
          sum_gradients(gradient.to(gpu), rows.to(gpu), 900, bags, divisors.to(gpu));
      EXPECT_TRUE(found.rows.cpu().equal(expected.rows));
      EXPECT_TRUE(found.values.cpu().equal(expected.values));
    }
  }
}

}  // namespace
}  // namespace pinion::embedding
