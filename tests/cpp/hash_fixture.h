// A table in host memory, for tests of the CPU's kernels on each vector path and thread count.
#pragma once

#include <gtest/gtest.h>
#include <pinion/threads.hpp>

#include <algorithm>
#include <cstring>
#include <random>
#include <thread>
#include <unordered_map>
#include <vector>

#include "backend/hash/cpu_kernels.h"
#include "backend/hash/layout.h"
#include "fresh_threads.h"

namespace pinion::hash {

using Words = std::vector<uint64_t>;
using Rows = std::vector<int64_t>;

inline constexpr PinionThreads kFiveThreads = fresh_threads<5>();

inline Words random_words(size_t count, uint64_t seed) {
  Words words(count);
  std::ranges::generate(words, std::mt19937_64(seed));
  return words;
}

inline Rows model_rows(const Words& keys, const Words& queries) {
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
inline Words queries_for(const Words& keys) {
  Words queries = random_words(keys.size(), 99);
  queries.insert(queries.end(), keys.begin(), keys.end());
  queries.insert(queries.end(), {0, 1, UINT64_MAX, uint64_t{1} << 63U});
  std::ranges::shuffle(queries, std::mt19937(0));
  return queries;
}

class HashFixture : public testing::TestWithParam<std::tuple<VectorPath, bool>> {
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

  [[nodiscard]] Rows find(const Words& queries, PinionHashLookup lookup = {},
                          uint64_t final_rows = kMaxKeys) const {
    Rows rows(queries.size(), -7);
    lookup.table = table.data();
    lookup.bucket_count = table.size() - 1;
    lookup.row_count = std::min(row_count, final_rows);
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

inline auto paths_and_threads() {
#ifdef __SANITIZE_THREAD__
  const auto threaded = testing::Values(true);  // one thread cannot race
#else
  const auto threaded = testing::Bool();
#endif
  return testing::Combine(testing::Values(VectorPath::kPortable, VectorPath::kAvx2), threaded);
}

}  // namespace pinion::hash
