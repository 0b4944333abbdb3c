// The parts of an embedding that need no LibTorch, so that the sanitizers see them.
#include <gtest/gtest.h>
#include <pinion/threads.hpp>

#include <algorithm>
#include <array>
#include <atomic>
#include <list>
#include <map>
#include <numeric>
#include <random>
#include <set>
#include <thread>
#include <vector>

#include "backend/embedding/cpu_kernels.h"
#include "backend/embedding/rules.h"
#include "backend/embedding/usage.h"
#include "backend/runtime/use_lock.h"
#include "tests/cpp/hash_fixture.h"

namespace pinion::embedding {
namespace {

using Numbers = std::vector<int64_t>;

using hash::kFiveThreads;

// The first few are very frequent. Some are -1, and some out of bounds.
Numbers skewed_rows(size_t count, int64_t row_count, uint32_t seed) {
  std::mt19937 random(seed);
  Numbers rows(count);
  for (int64_t& row : rows) {
    row = static_cast<int64_t>(random() % (row_count + 2) >> (random() % 12)) -
          (random() % 9 == 0 ? 1 : 0);
  }
  return rows;
}

// A grouping and its memory.
struct Groups {
  Groups(const Numbers& rows, uint64_t row_count, const Numbers& bag_offsets)
      : grouping{rows, row_count, bag_offsets},
        scratch((3 * rows.size()) + bag_offsets.size()),
        distinct(rows.size() + 1),
        offsets(distinct),
        bags(distinct),
        factors(distinct.size()) {
    grouping.scratch = scratch.data();
    grouping.distinct = distinct.data();
    grouping.offsets = offsets.data();
    grouping.bags = bags.data();
    grouping.factors = factors.data();
  }

  Grouping grouping;
  std::vector<uint64_t> scratch;
  Numbers distinct;
  Numbers offsets;
  Numbers bags;
  std::vector<float> factors;
};

TEST(EmbeddingKernels, AStepHasTheSameBitsOnEveryPathAndThreadCountAndWhenFused) {
  static constexpr uint64_t kRows = 3000;
  const Numbers rows = skewed_rows(25000, kRows, 1);
  const Numbers bag_offsets{0, 0, 5, 700, 701, 24000, 25000, 25000};
  const uint64_t bags = bag_offsets.size() - 1;
  const auto run = [&](uint64_t width, const PinionThreads& threads, VectorPath path, bool fused) {
    std::vector<uint64_t> keys(kRows);
    std::iota(keys.begin(), keys.end(), 0);
    std::vector<float> weight(kRows * width);
    cpu_initialize({keys, 1, {}, PINION_TYPE_FLOAT32, width, weight.data()}, threads, path);
    std::vector<float> scratch(scratch_rows(rows.size()) * width);
    const auto pool_of = [&](const std::vector<float>& table, const Numbers& indices,
                             const Numbers& offsets, std::vector<float>& out) {
      return PinionEmbeddingPool{
          0,       PINION_TYPE_FLOAT32, width,          table.data(),      table.size() / width,
          width,   indices.data(),      indices.size(), offsets.data(),    nullptr,
          nullptr, scratch.data(),      out.data(),     out.size() / width};
    };
    std::vector<float> pooled(bags * width);
    cpu_pool(std::array{pool_of(weight, rows, bag_offsets, pooled)}, 0, threads, path);
    Groups groups(rows, kRows, bag_offsets);
    cpu_group({&groups.grouping, 1}, threads);
    std::vector<float> gradient(groups.grouping.groups * width);
    const PinionEmbeddingPool sums = pool_of(pooled, groups.bags, groups.offsets, gradient);
    cpu_pool({&sums, fused ? 0U : 1U}, 0, threads, path);
    std::vector<float> squares(kRows);
    const PinionEmbeddingStep step{0,
                                   PINION_TYPE_FLOAT32,
                                   PINION_STEP_ROW_WISE_ADAGRAD,
                                   width,
                                   weight.data(),
                                   kRows,
                                   squares.data(),
                                   nullptr,
                                   groups.distinct.data(),
                                   gradient.data(),
                                   sums.bags,
                                   0.1,
                                   0.9,
                                   1e-10,
                                   0,
                                   0,
                                   0};
    cpu_step(std::array{CpuStep{step, fused ? sums : PinionEmbeddingPool()}}, threads, path);
    return std::pair(squares, weight);
  };
  for (const uint64_t width : {16, 85}) {
    const auto expected = run(width, kCallingThread, VectorPath::kPortable, false);
    for (const VectorPath path :
         {std::min(VectorPath::kAvx2, best_vector_path()), best_vector_path()}) {
      EXPECT_TRUE(run(width, kFiveThreads, path, false) == expected);
      EXPECT_TRUE(run(width, kFiveThreads, path, true) == expected);
    }
  }
}

TEST(EmbeddingKernels, GroupingListsEachRowsPositionsInOrderForManyTablesAtOnce) {
  const std::vector<std::pair<int, int>> sizes{{0, 5}, {9, 0},           {50, 1},   {30000, 70000},
                                               {0, 0}, {200, INT32_MAX}, {9000, 2}, {7000, 300}};
  std::list<Numbers> inputs;
  std::list<std::vector<float>> weights;
  std::list<Groups> all;
  std::vector<Grouping> groupings;
  for (const auto& [count, row_count] : sizes) {
    for (const int kind : {0, 1, 2}) {  // sums, weights and means
      const Numbers& rows = inputs.emplace_back(skewed_rows(count, row_count, count));
      const Numbers& bag_offsets = inputs.emplace_back(Numbers{0, 0, count / 2, count});
      std::vector<float>& own = weights.emplace_back(count);
      std::iota(own.begin(), own.end(), 0);
      Grouping& grouping =
          groupings.emplace_back(all.emplace_back(rows, row_count, bag_offsets).grouping);
      grouping.weights = kind == 1 ? own.data() : nullptr;
      grouping.counted = kind == 2 ? rows.data() : nullptr;
    }
  }
  cpu_group(groupings, kFiveThreads);
  for (const Grouping& grouping : groupings) {
    using Terms = std::vector<std::pair<int64_t, float>>;
    const std::span rows = grouping.rows;
    const auto counts = [](int64_t row) { return row >= 0; };
    const std::array<int64_t, 3> counted{
        0, std::ranges::count_if(rows.first(rows.size() / 2), counts),
        std::ranges::count_if(rows.subspan(rows.size() / 2), counts)};
    std::map<int64_t, Terms> expected;
    for (size_t i = 0; i < rows.size(); ++i) {
      const int64_t bag = i < rows.size() / 2 ? 1 : 2;
      if (static_cast<uint64_t>(rows[i]) < grouping.row_count) {
        expected[rows[i]].emplace_back(bag, grouping.weights != nullptr ? static_cast<float>(i)
                                            : grouping.counted != nullptr
                                                ? 1 / static_cast<float>(counted.at(bag))
                                                : 0);
      }
    }
    std::vector<std::pair<const int64_t, Terms>> found;
    for (uint64_t group = 0; group < grouping.groups; ++group) {
      Terms& terms = found.emplace_back(grouping.distinct[group], Terms()).second;
      for (int64_t i = grouping.offsets[group]; i < grouping.offsets[group + 1]; ++i) {
        terms.emplace_back(grouping.bags[i], static_cast<const float*>(grouping.factors)[i]);
      }
    }
    EXPECT_TRUE(std::ranges::equal(found, expected)) << rows.size() << " positions";
  }
}

TEST(EmbeddingUsage, AStepThatIsNotCommittedLeavesNoTrace) {
  constexpr int64_t kRows = 20000;
  Numbers scores(kRows, 9 * kTicksPerCall);
  scores[7] = scores[5] = 2 * kTicksPerCall;
  scores[0] = kTicksPerCall;
  Usage usage(scores, {}, false);
  Numbers used(kRows - 2);
  std::iota(used.begin(), used.end(), 0);
  {
    Usage::Step step(usage, used, {}, true, kFiveThreads);
    EXPECT_EQ(Numbers({step.evict(), step.evict(), step.evict()}),
              Numbers({kRows - 2, kRows - 1, -1}));
  }
  EXPECT_TRUE(std::ranges::equal(usage.scores(), scores));

  used.assign(kRows, 0);
  Usage::Step step(usage, used, {}, true, kFiveThreads);
  EXPECT_EQ(Numbers({step.evict(), step.evict(), step.evict()}), Numbers({5, 7, 1}));
  apply_stamps(std::array{step.commit(kRows, kRows)}, kFiveThreads);
  scores[0] = scores[1] = scores[5] = scores[7] = 10 * kTicksPerCall;
  EXPECT_TRUE(std::ranges::equal(usage.scores(), scores));
}

TEST(EmbeddingUsage, StampsExactlyTheUsedRowsOfEveryTable) {
  constexpr int64_t kRows = 100000;
  const std::array<size_t, 5> counts{30000, 0, 1, 2049, 9000};
  std::list<Numbers> used;
  std::vector<Numbers> scores(counts.size(), Numbers(kRows + 2));
  std::vector<Numbers> expected = scores;
  std::vector<Stamp> stamps;
  for (uint32_t table = 0; table < counts.size(); ++table) {
    const Numbers& rows = used.emplace_back(skewed_rows(counts[table], kRows, table));
    stamps.push_back({scores[table].data(), rows, table + 1});
    for (const int64_t row : rows) {
      row >= 0 ? void(expected[table][row] = table + 1) : void();
    }
  }
  apply_stamps(stamps, kFiveThreads);
  EXPECT_TRUE(scores == expected);
}

TEST(EmbeddingUsage, EvictsTheLowestScoresWhateverItHasListed) {
  for (uint32_t seed = 0; seed < 24; ++seed) {
    std::mt19937_64 random(seed);
    const bool counts = seed % 3 != 0;
    const int64_t rows = seed % 2 == 0 ? 40 : 1500;
    Numbers model(rows);
    for (int64_t& score : model) {  // ticks further apart than 32 bits of calls, and full counts
      score = static_cast<int64_t>(random() % (seed % 4 == 1 ? kOneUse / 2 : 3000));
      score +=
          counts ? (seed % 5 == 0 ? kMostUses : static_cast<int64_t>(random() % 4)) * kOneUse : 0;
    }
    Usage usage(model, {}, counts);
    for (int64_t call = 0, ids = 0; call < 120; ++call) {
      Numbers used(random() % (rows / 4));
      std::ranges::generate(used, [&] { return random() % (1 + (random() % rows)); });
      Numbers order(rows);
      std::iota(order.begin(), order.end(), 0);
      std::erase_if(order, [own = std::set(used.begin(), used.end())](int64_t row) {
        return own.contains(row);
      });
      std::ranges::sort(order, {}, [&](int64_t row) { return std::pair(model[row], row); });
      order.resize(call % 4 == 0 ? 0 : random() % (rows / 8));
      used.resize(used.size() + order.size(), -1);
      Usage::Step step(usage, used, {}, call % 5 != 0, kCallingThread);
      for (const int64_t row : order) {
        ASSERT_EQ(step.evict(), row) << seed << " " << call;
      }
      if (call % 17 == 3) {
        continue;
      }
      std::ranges::copy(order, used.end() - std::ssize(order));
      apply_stamps(std::array{step.commit(rows, rows)}, kCallingThread);
      std::ranges::for_each(order, [&](int64_t row) { model[row] = 0; });
      for (const int64_t row : used) {
        model[row] = ((counts ? std::min((model[row] / kOneUse) + 1, kMostUses) : 0) * kOneUse) +
                     usage.clock().tick;
      }
      if (ids += std::ssize(used); ids >= 10 * rows) {
        ids = 0;
        std::ranges::for_each(
            model, [](int64_t& score) { score -= ((score / kOneUse) + 1) / 2 * kOneUse; });
      }
      ASSERT_TRUE(std::ranges::equal(usage.scores(), model)) << seed << " " << call;
    }
  }
}

TEST(EmbeddingLock, WritersExcludeHoldsThatEndOnOtherThreads) {
  const auto lock = std::make_shared<UseLock>();
  int64_t first = 0;
  int64_t second = 0;
  std::atomic<int> torn = 0;
  const auto work = [&] {
    for (int round = 0; round < 200; ++round) {
      std::thread([guard = lock->read_guard(false), &first, &second, &torn] {
        torn += first != second ? 1 : 0;
        guard->release();
      }).join();
      const auto own = lock->read_guard(false);  // as in an optimizer's closure
      const std::scoped_lock writing(*lock);
      ++first;
      const std::scoped_lock again(*lock);
      ++second;
    }
  };
  {
    const std::jthread threads[]{std::jthread(work), std::jthread(work), std::jthread(work)};
  }
  EXPECT_EQ(torn, 0);
  EXPECT_EQ(second, 600);
}

}  // namespace
}  // namespace pinion::embedding
