// pinion/hash_layout.h, compiled as C, on tables that the CPU's kernels made.
#include "backend/hash/layout.h"

#include <gtest/gtest.h>
#include <pinion/threads.hpp>

#include <algorithm>
#include <cstring>
#include <random>
#include <vector>

#include "backend/hash/cpu_kernels.h"

extern "C" {
using Find = int64_t(const void* table, uint64_t capacity, uint64_t row_count, uint64_t word);
Find find_in_c_wide;
Find find_in_c_narrow;
}

namespace pinion::hash {
namespace {

class LayoutInC : public testing::TestWithParam<Find*> {
 protected:
  static constexpr int64_t kKeys = 20000;

  LayoutInC() {
    std::ranges::generate(keys, std::mt19937_64(1));
    keys[0] = 0;
    keys[1] = UINT64_MAX;
    cpu_build({sizeof(PinionHashBuild), table.data(), buckets, 12345, keys.data(), kKeys},
              kCallingThread);
  }

  int64_t find(uint64_t word, uint64_t row_count = kKeys) {
    return GetParam()(table.data(), kKeys, row_count, word);
  }

  const uint64_t buckets = bucket_count_for(kKeys);
  std::vector<uint64_t> keys = std::vector<uint64_t>(kKeys);
  std::vector<Bucket> table = std::vector<Bucket>(1 + buckets);
};

TEST_P(LayoutInC, FindsEveryKeyAndNoStranger) {
  for (int64_t row = 0; row < kKeys; ++row) {
    ASSERT_EQ(find(keys[row]), row);
    ASSERT_EQ(find(keys[row] ^ 0x5555U), -1);
  }
}

TEST_P(LayoutInC, MissesAnErasedKey) {
  const int64_t row = 7;
  cpu_erase({sizeof(PinionHashUpdate), table.data(), buckets, &keys[row], &row, 1, 0},
            kCallingThread);
  EXPECT_EQ(find(keys[row]), -1);
}

TEST_P(LayoutInC, MissesARowBeyondTheCount) {
  EXPECT_EQ(find(keys[9], 10), 9);
  EXPECT_EQ(find(keys[10], 10), -1);
}

TEST_P(LayoutInC, EndsInADamagedTable) {
  std::memset(table.data(), 0xFF, table.size() * sizeof(Bucket));
  EXPECT_EQ(find(UINT64_MAX), -1);
}

INSTANTIATE_TEST_SUITE_P(Products, LayoutInC, testing::Values(find_in_c_wide, find_in_c_narrow),
                         [](const auto& info) { return info.index == 0 ? "Wide" : "Narrow"; });

}  // namespace
}  // namespace pinion::hash
