#include <gtest/gtest.h>
#include <pinion/threads.hpp>

#include <algorithm>
#include <cstring>
#include <numeric>
#include <random>
#include <thread>
#include <unordered_map>
#include <vector>

#include "backend/hash/cpu_kernels.h"
#include "backend/hash/layout.h"

namespace pinion::hash {
namespace {

using Words = std::vector<uint64_t>;
using Rows = std::vector<int64_t>;

constexpr PinionThreads kFiveThreads{
    .count = [] { return int32_t{5}; },
    .run =
        [](int32_t tasks, void (*task)(void*, int32_t), void* context) {
          std::vector<std::jthread> threads;
          threads.reserve(tasks);
          for (int32_t index = 0; index < tasks; ++index) {
            threads.emplace_back(task, context, index);
          }
        },
};

Words random_words(size_t count, uint64_t seed) {
  Words words(count);
  std::ranges::generate(words, std::mt19937_64(seed));
  return words;
}

Rows model_rows(const Words& keys, const Words& queries) {
  std::unordered_map<uint64_t, int64_t> model;
  for (size_t row = 0; row < keys.size(); ++row) {
    model.emplace(keys[row], row);
  }
  Rows rows;
  for (const uint64_t query : queries) {
    rows.push_back(model.contains(query) ? model[query] : -1);
  }
  return rows;
}

// The keys, with as many strangers between them.
Words queries_for(const Words& keys) {
  Words queries = random_words(keys.size(), 99);
  queries.insert(queries.end(), keys.begin(), keys.end());
  queries.insert(queries.end(), {0, 1, UINT64_MAX, uint64_t{1} << 63U});
  std::ranges::shuffle(queries, std::mt19937(0));
  return queries;
}

class HashKernels : public testing::TestWithParam<std::tuple<VectorPath, bool>> {
 protected:
  void SetUp() override {
    if (path() > best_vector_path()) {
      GTEST_SKIP() << "this CPU lacks the instructions";
    }
  }

  static VectorPath path() { return std::get<0>(GetParam()); }
  static const PinionThreads& threads() {
    return std::get<1>(GetParam()) ? kFiveThreads : kCallingThread;
  }

  int64_t build(const Words& keys, uint64_t seed = 7, uint64_t buckets = 0) {
    buckets = buckets != 0 ? buckets : bucket_count_for(keys.size());
    table.assign(1 + buckets, {});
    std::memset(table.data(), 0xAB, table.size() * sizeof(Bucket));
    row_count = keys.size();
    return cpu_build({.struct_size = sizeof(PinionHashBuild),
                      .table = table.data(),
                      .bucket_count = buckets,
                      .seed = seed,
                      .keys = keys.data(),
                      .count = keys.size()},
                     threads(), path());
  }

  [[nodiscard]] Rows find(const Words& queries, PinionHashLookup lookup = {}) const {
    Rows rows(queries.size(), -7);
    lookup.table = table.data();
    lookup.bucket_count = table.size() - 1;
    lookup.row_count = row_count;
    lookup.queries = queries.data();
    lookup.count = queries.size();
    lookup.rows = rows.data();
    cpu_lookup(lookup, threads(), path());
    return rows;
  }

  void expect_model(const Words& keys) const {
    const Words queries = queries_for(keys);
    EXPECT_EQ(find(queries), model_rows(keys, queries)) << keys.size() << " keys";
  }

  std::vector<Bucket> table;
  uint64_t row_count = 0;
};

TEST_P(HashKernels, AgreeWithAMapAtEverySize) {
  for (const size_t count : {0, 1, 2, 5, 6, 21, 22, 23, 510, 511, 534, 535, 3000, 90000}) {
    const Words keys = random_words(count, count);
    ASSERT_EQ(build(keys, count), -1);
    expect_model(keys);
  }
}

TEST_P(HashKernels, ReserveNoKey) {
  const Words keys{UINT64_MAX, 0, uint64_t{1} << 63U, 1, UINT32_MAX};
  ASSERT_EQ(build(keys, 0), -1);
  expect_model(keys);
}

TEST_P(HashKernels, WrapRoundAFullTable) {
  for (uint64_t seed = 0; seed < 20; ++seed) {
    const Words keys = random_words(size_t{40} * kSlots, seed);
    ASSERT_EQ(build(keys, seed, 40), -1);
    expect_model(keys);
  }
}

TEST_P(HashKernels, LoseNoKeyThatOverflowsFromOneThreadsBucketsToAnothers) {
  const Words keys = random_words(120000, 3);
  ASSERT_EQ(build(keys, 1, 25000), -1);  // 96% full
  expect_model(keys);
}

TEST_P(HashKernels, ReportTheFirstRepeatAndKeepFirstRows) {
  std::mt19937 random(5);
  for (int trial = 0; trial < 3; ++trial) {
    Words keys = random_words(70000, trial);
    const size_t first_repeat = 1 + (random() % 60000);
    for (size_t position = first_repeat; position < keys.size(); position += 3) {
      keys[position] = keys[random() % position];
    }
    EXPECT_EQ(build(keys, trial), static_cast<int64_t>(first_repeat));
    expect_model(keys);
  }
}

TEST_P(HashKernels, SpreadPatternedKeysAsWellAsRandomOnes) {
  const auto overflowed = [&](const Words& keys, uint64_t seed) {
    build(keys, seed);
    return std::count_if(table.begin() + 1, table.end(),
                         [](const Bucket& bucket) { return bucket.state > kAllSlots; });
  };
  const auto expected = overflowed(random_words(30000, 1), 1);
  for (const uint64_t step :
       {1UL, 2UL, 1000UL, 1UL << 16U, 1UL << 32U, 1UL << 48U, 0x100000001UL}) {
    Words keys(30000);
    std::ranges::generate(keys, [step, next = uint64_t{0}]() mutable { return next += step; });
    for (const uint64_t seed : random_words(3, step)) {
      EXPECT_LT(overflowed(keys, seed), expected * 3 / 2) << "step " << step;
    }
  }
}

TEST_P(HashKernels, StayInBoundsInADamagedTable) {
  const Words keys = random_words(200, 1);
  build(keys);
  for (size_t line = 1; line < table.size(); ++line) {
    table[line].state = UINT32_MAX;
    table[line].rows[line % kSlots] = static_cast<uint32_t>(line * 0x04000001);
  }
  for (const int64_t row : find(queries_for(keys))) {
    EXPECT_TRUE(row >= -1 && row < 200) << row;
  }
}

TEST_P(HashKernels, GatherStridedRowsAndFillMisses) {
  const Words keys = random_words(3000, 2);
  const Words queries = queries_for(keys);
  build(keys);
  std::vector<uint8_t> valid(queries.size(), 1);
  Rows rows = model_rows(keys, queries);
  for (size_t i = 0; i < queries.size(); i += 7) {
    valid[i] = 0;
    rows[i] = -1;
  }
  for (const size_t row_bytes : {1, 4, 8, 20, 64, 700}) {
    const size_t stride = row_bytes + 3;
    std::vector<uint8_t> values(keys.size() * stride);
    std::ranges::generate(values, std::mt19937(1));
    std::vector<uint8_t> out(queries.size() * row_bytes);
    PinionHashLookup lookup{};
    lookup.valid = valid.data();
    lookup.out = out.data();
    lookup.values = values.data();
    lookup.row_bytes = row_bytes;
    lookup.row_stride = stride;
    std::iota(std::begin(lookup.fill), std::end(lookup.fill), 0);

    std::vector<uint8_t> expected;
    for (const int64_t row : rows) {
      for (size_t byte = 0; byte < row_bytes; ++byte) {
        expected.push_back(row < 0 ? byte % 16 : values[(row * stride) + byte]);
      }
    }
    EXPECT_EQ(find(queries, lookup), rows);
    EXPECT_EQ(out, expected) << row_bytes << " bytes a row";
  }
}

TEST_P(HashKernels, RefuseATableThatIsTooSmall) {
  EXPECT_THROW(build(random_words(11, 0), 0, 2), std::invalid_argument);
}

INSTANTIATE_TEST_SUITE_P(PathsAndThreads, HashKernels,
                         testing::Combine(testing::Values(VectorPath::kPortable, VectorPath::kAvx2),
                                          testing::Bool()));

}  // namespace
}  // namespace pinion::hash
