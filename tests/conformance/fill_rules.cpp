// fill. Where a driver lacks it, this checks Pinion's default over that driver.
#include <algorithm>
#include <array>

#include "backend/runtime/transfers.h"
#include "tests/conformance/sparse.h"
#include "tests/conformance/trial.h"

namespace pinion::conformance {
namespace {

using Pattern = std::array<uint8_t, FillPattern::extent>;

Pattern pattern_of_period(size_t period) {
  Pattern pattern{};
  for (size_t i = 0; i < pattern.size(); ++i) {
    pattern[i] = 0xF0 - (13 * (i % period));
  }
  return pattern;
}

void check_fill(Setting setting, size_t offset, size_t bytes, const Pattern& pattern) {
  SCOPED_TRACE(testing::Message() << bytes << " bytes at offset " << offset);
  Bytes expected = random_bytes(offset + bytes + 32, 1);
  Trial trial("fill", setting);
  uint8_t* target = trial.output(expected);
  trial.run(pattern, [&](const Stream& stream, const Pattern& kept) {
    fill(stream, target + offset, bytes, kept);
    return true;
  });
  for (size_t i = 0; i < bytes; ++i) {
    expected[offset + i] = pattern[i % pattern.size()];
  }
  EXPECT_TRUE(same(trial.result(target), expected))
      << trial.rule("repeats its pattern over exactly its range");
}

TEST(Optional, FillOfAnyRange) {
  for (const size_t bytes : {1, 15, 16, 17, 4096, 10001, 100001}) {
    for (const size_t offset : {0, 3, 8}) {
      check_fill(Setting::kAligned, offset, bytes, pattern_of_period(16));
    }
  }
}

// A driver may look for a shorter period, for which its device has a faster way.
TEST(Optional, FillWithAShortPeriod) {
  for (const size_t period : {1, 2, 4, 8}) {
    Pattern pattern = pattern_of_period(period);
    check_fill(Setting::kAligned, 0, 1024, pattern);
    check_fill(Setting::kAligned, 1, 1027, pattern);
    pattern.back() = 0;
    check_fill(Setting::kAligned, 0, 1024, pattern);
  }
  check_fill(Setting::kAligned, 5, 100, Pattern{});
}

TEST(Optional, FillInStreamOrder) {
  check_fill(Setting::kInStreamOrder, 3, 5001, pattern_of_period(16));
}

TEST(Optional, FillWithoutAStream) {
  check_fill(Setting::kWithoutStream, 3, 5001, pattern_of_period(16));
}

TEST(Large, FillAtFarOffsets) {
  check_fill(Setting::kFarOffsets, 3, 5001, pattern_of_period(16));
}

TEST(Large, FillOfManyBytes) {
  const uint64_t bytes = scaled(kPastThreads, kPast32Bits);
  const Pattern pattern = pattern_of_period(16);
  Sparse<uint8_t> target(bytes + 1);
  for (const uint64_t i : landmarks(bytes)) {
    target.await(i, pattern[i % pattern.size()]);
  }
  target.await(bytes, 1, 1);
  fill(default_stream(), target.at(), bytes, pattern);
  finish(default_stream());
  EXPECT_TRUE(target.as_awaited()) << rule("fill takes any number of bytes");
}

}  // namespace
}  // namespace pinion::conformance
