#include <gtest/gtest.h>
#include <pinion/threads.hpp>

#include <algorithm>
#include <numeric>
#include <random>
#include <tuple>
#include <vector>

#include "backend/graph/sample.h"
#include "fresh_threads.h"

namespace pinion::graph {
namespace {

constexpr PinionThreads kThreeThreads = fresh_threads<3>();

constexpr uint32_t kNodes = 3000;
constexpr uint32_t kEdges = 60000;

struct RandomEdges {
  RandomEdges() {
    std::mt19937 random(1);
    for (uint32_t edge = 0; edge < kEdges; ++edge) {
      sources.push_back(random() % kNodes);
      targets.push_back(random() % (edge % 4 == 0 ? 3 : kNodes));
      times.push_back(static_cast<int64_t>(random() % 100));
      weights.push_back(static_cast<double>(random() % 4));
    }
  }

  [[nodiscard]] NewEdges part(size_t begin, size_t end) const {
    const auto cut = [&](const auto& all) { return std::span(all).subspan(begin, end - begin); };
    return {cut(sources), cut(targets), cut(times), cut(weights), kNodes};
  }

  std::vector<uint32_t> sources;
  std::vector<uint32_t> targets;
  std::vector<int64_t> times;
  std::vector<double> weights;
};

std::vector<uint32_t> sampled_ids(const Adjacency& graph, const std::vector<int64_t>& fanouts,
                                  Rules rules, const PinionThreads& threads) {
  std::vector<int64_t> seeds(kNodes);
  std::iota(seeds.begin(), seeds.end(), 0);
  const std::vector<int64_t> limits(kNodes, 60);
  Sample sample;
  sample.start(std::vector<uint64_t>{kNodes}, rules);
  sample.add_seeds(0, seeds);
  sample.run(std::vector<Relation>{{&graph, 0, 0, fanouts, 7, limits}}, fanouts.size(), threads);
  return {sample.edges(0).ids.begin(), sample.edges(0).ids.end()};
}

TEST(Graph, BatchesAndThreadsChangeNoSample) {
  const RandomEdges edges;
  Adjacency whole{.timed = true, .weighted = true};
  Adjacency grown{.timed = true, .weighted = true};
  Addition(whole, edges.part(0, kEdges), kCallingThread).commit();
  for (size_t begin = 0, end = 1; begin < kEdges;
       begin = end, end = std::min<size_t>(3 * end, kEdges)) {
    {
      const Addition abandoned(grown, edges.part(0, end), kThreeThreads);
    }
    Addition(grown, edges.part(begin, end), kThreeThreads).commit();
  }

  std::vector<uint32_t> expected;
  for (uint32_t edge = 0; edge < kEdges; ++edge) {
    if (edges.weights[edge] > 0 && edges.times[edge] <= 60) {
      expected.push_back(edge);
    }
  }
  std::ranges::sort(expected, {}, [&](uint32_t edge) {
    return std::tuple(edges.targets[edge], edges.times[edge], edge);
  });
  EXPECT_EQ(sampled_ids(grown, {-1}, {.disjoint = true}, kThreeThreads), expected);
  for (const Rules rules :
       {Rules{.disjoint = true}, Rules{.replace = true, .disjoint = true, .last = true}}) {
    EXPECT_EQ(sampled_ids(grown, {3, 2}, rules, kThreeThreads),
              sampled_ids(whole, {3, 2}, rules, kCallingThread));
  }
}

TEST(Graph, FirstEdgesArePackedInOrder) {
  std::mt19937 random(2);
  std::vector<uint32_t> ends(4 * size_t{kEdges});
  std::ranges::generate(ends, [&] { return random() % kNodes; });
  Adjacency graph;
  Addition(graph, {ends, ends, {}, {}, kNodes}, kThreeThreads).commit();
  std::vector<uint32_t> expected(ends.size());
  std::iota(expected.begin(), expected.end(), 0);
  std::ranges::sort(expected, {}, [&](uint32_t edge) { return std::pair(ends[edge], edge); });
  EXPECT_EQ(sampled_ids(graph, {-1}, {}, kCallingThread), expected);
}

TEST(Graph, AnArrayKeepsItsContentsAsItGrowsAndNeverWritesToWhatItBorrows) {
  std::vector<uint32_t> lent{0, 1, 2};
  Array<uint32_t> array;
  array.memory().borrow(std::as_writable_bytes(std::span(lent)), std::make_shared<int>());
  for (size_t size = 3; size < (size_t{4} << 20U); size *= 5) {
    array.resize(5 * size);
    std::iota(array.begin() + size, array.end(), size);
  }
  uint32_t next = 0;
  EXPECT_TRUE(std::ranges::all_of(array, [&](uint32_t each) { return each == next++; }));
  array[0] = 9;
  EXPECT_EQ(lent[0], 0);
}

}  // namespace
}  // namespace pinion::graph
