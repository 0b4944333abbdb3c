// The parts of an embedding that need no LibTorch, so that the sanitizers see them.
#include <gtest/gtest.h>
#include <pinion/threads.hpp>

#include <algorithm>
#include <atomic>
#include <map>
#include <numeric>
#include <random>
#include <thread>
#include <vector>

#include "backend/embedding/cpu_kernels.h"
#include "backend/embedding/last_access.h"
#include "backend/embedding/rules.h"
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

TEST(EmbeddingKernels, AStepHasTheSameBitsOnEveryPathAndThreadCount) {
  static constexpr uint64_t kRows = 3000;
  static constexpr uint64_t kWidth = 21;
  const Numbers rows = skewed_rows(25000, kRows, 1);
  const Numbers bag_offsets{0, 0, 5, 700, 701, 24000, 25000, 25000};
  const uint64_t bags = bag_offsets.size() - 1;
  const auto run = [&](const PinionThreads& threads, VectorPath path) {
    std::vector<uint64_t> keys(kRows);
    std::iota(keys.begin(), keys.end(), 0);
    std::vector<float> weight(kRows * kWidth);
    cpu_initialize({keys, 1, {}, PINION_TYPE_FLOAT32, kWidth, weight.data()}, threads, path);
    std::vector<float> scratch(scratch_rows(rows.size()) * kWidth);
    const auto pooled = [&](const std::vector<float>& table, const Numbers& indices,
                            const Numbers& offsets, uint64_t count) {
      std::vector<float> out(count * kWidth);
      cpu_pool({0, PINION_TYPE_FLOAT32, kWidth, table.data(), table.size() / kWidth, kWidth,
                indices.data(), indices.size(), offsets.data(), nullptr, nullptr, scratch.data(),
                out.data(), count},
               threads, path);
      return out;
    };
    std::vector<uint64_t> items(2 * rows.size());
    Numbers distinct(rows.size() + 1);
    Numbers offsets(rows.size() + 1);
    Numbers sources(rows.size());
    const uint64_t count = cpu_group({rows, kRows, bag_offsets, items.data(), distinct.data(),
                                      offsets.data(), nullptr, sources.data()},
                                     threads);
    const std::vector<float> gradient =
        pooled(pooled(weight, rows, bag_offsets, bags), sources, offsets, count);
    std::vector<float> squares(kRows);
    cpu_step({0, PINION_TYPE_FLOAT32, PINION_STEP_ROW_WISE_ADAGRAD, kWidth, weight.data(), kRows,
              squares.data(), nullptr, distinct.data(), gradient.data(), count, 0.1, 0.9, 1e-10, 0,
              0, 0},
             threads, path);
    return std::pair(gradient, weight);
  };
  EXPECT_TRUE(run(kFiveThreads, best_vector_path()) == run(kCallingThread, VectorPath::kPortable));
}

TEST(EmbeddingKernels, GroupingListsEachRowsPositionsInOrder) {
  for (const auto& [count, row_count] :
       {std::pair(0, 5), {9, 0}, {50, 1}, {30000, 70000}, {200, INT32_MAX}}) {
    const Numbers rows = skewed_rows(count, row_count, count);
    std::map<int64_t, Numbers> expected;
    for (int64_t position = 0; position < count; ++position) {
      if (rows[position] >= 0 && rows[position] < row_count) {
        expected[rows[position]].push_back(position);
      }
    }
    std::vector<uint64_t> items(2 * rows.size());
    std::vector<Numbers> out(4, Numbers(count + 1));
    const Numbers bag_offsets{0, 0, count / 2, count};
    const uint64_t groups =
        cpu_group({rows, static_cast<uint64_t>(row_count), bag_offsets, items.data(), out[0].data(),
                   out[1].data(), out[2].data(), out[3].data()},
                  kFiveThreads);
    std::map<int64_t, Numbers> found;
    for (uint64_t group = 0; group < groups; ++group) {
      for (int64_t i = out[1][group]; i < out[1][group + 1]; ++i) {
        found[out[0][group]].push_back(out[2][i]);
        ASSERT_EQ(out[3][i], out[2][i] < count / 2 ? 1 : 2);
      }
    }
    EXPECT_EQ(groups, expected.size());
    EXPECT_TRUE(found == expected);
  }
}

TEST(EmbeddingLastAccess, AStepThatIsNotCommittedLeavesNoTrace) {
  constexpr int64_t kRows = 20000;
  Numbers steps(kRows, 9);
  steps[7] = steps[5] = 2;
  steps[0] = 1;
  LastAccess access(steps);
  Numbers used(kRows - 2);
  std::iota(used.begin(), used.end(), 0);
  {
    LastAccess::Step step(access, used, kFiveThreads);
    EXPECT_EQ(Numbers({step.evict(), step.evict(), step.evict()}),
              Numbers({kRows - 2, kRows - 1, -1}));
  }
  EXPECT_TRUE(std::ranges::equal(access.steps(), steps));

  used.assign(kRows, 0);
  LastAccess::Step step(access, used, kFiveThreads);
  EXPECT_EQ(Numbers({step.evict(), step.evict(), step.evict()}), Numbers({5, 7, 1}));
  step.commit(kRows);
  steps[0] = steps[1] = steps[5] = steps[7] = 10;
  EXPECT_TRUE(std::ranges::equal(access.steps(), steps));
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
