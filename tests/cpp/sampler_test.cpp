// The neighbour sampler as a C++ program uses it.
#include <ATen/ops/tensor.h>
#include <gtest/gtest.h>
#include <pinion/neighbor_sampler.h>

#include <vector>

#include "tests/cpp/expect_error.h"

namespace pinion {
namespace {

using Numbers = std::vector<int64_t>;

at::Tensor numbers(const Numbers& values) {
  return at::tensor(at::IntArrayRef(values));
}

// The node 10 has an edge at each of the times 0 to 4, which are also the edges' ids.
Edges star() {
  return {.sources = numbers({1, 2, 3, 4, 5}),
          .targets = numbers({10, 10, 10, 10, 10}),
          .time = numbers({0, 1, 2, 3, 4})};
}

Numbers edges_at_time_three(SamplerOptions options) {
  options.num_neighbors = {-1};
  const Subgraph found =
      NeighborSampler({star()}, options).sample(numbers({10}), 0, "", numbers({3}));
  const at::Tensor ids = found.edges.at({}).ids;
  return {ids.const_data_ptr<int64_t>(), ids.const_data_ptr<int64_t>() + ids.numel()};
}

TEST(CppSampler, TimeLimitsChooseTheEdges) {
  EXPECT_EQ(edges_at_time_three({}), (Numbers{0, 1, 2, 3}));
  EXPECT_EQ(edges_at_time_three({.strictly_before = true}), (Numbers{0, 1, 2}));
  EXPECT_EQ(edges_at_time_three({.time_window = 2}), (Numbers{1, 2, 3}));
  EXPECT_EQ(edges_at_time_three({.strictly_before = true, .time_window = 1.5}), (Numbers{2}));
}

TEST(CppSampler, BadTimeLimitsAreRefused) {
  EXPECT_TRUE(
      fails_with<c10::ValueError>("time_window", [] { edges_at_time_three({.time_window = -1}); }));
  Edges untimed = star();
  untimed.time.reset();
  EXPECT_TRUE(fails_with<c10::ValueError>("need edges with times", [&] {
    return NeighborSampler({untimed}, {.num_neighbors = {1}, .strictly_before = true});
  }));
}

}  // namespace
}  // namespace pinion
