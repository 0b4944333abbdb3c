#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <map>
#include <memory>
#include <random>
#include <set>
#include <vector>

#include "backend/races/history.h"

namespace pinion::races {
namespace {

constexpr size_t kBytes = 1024;
std::array<char, kBytes> memory{};
const std::array<int, 2> kStreams{};

struct View {
  Region region;
  std::set<int64_t> bytes;
};

View random_view(std::mt19937& random) {
  const size_t element = size_t{1} << (random() % 3);
  const auto start = static_cast<int64_t>(random() % 64);
  std::vector<int64_t> sizes;
  std::vector<int64_t> strides;
  std::set<int64_t> bytes;
  for (size_t i = 0; i < element; ++i) {
    bytes.insert(start + i);
  }
  for (size_t rank = random() % 4; rank > 0; --rank) {
    sizes.push_back(1 + (random() % 4));
    strides.push_back(random() % 20);
    for (const int64_t byte : std::set(bytes)) {
      for (int64_t i = 1; i < sizes.back(); ++i) {
        bytes.insert(byte + (i * strides.back() * element));
      }
    }
  }
  return {.region = Region(&memory[start], element, sizes, strides), .bytes = bytes};
}

TEST(Region, OverlapsAndChangesExactlyAsItsBytesDo) {
  std::mt19937 random(1);
  for (int round = 0; round < 5000; ++round) {
    const View one = random_view(random);
    const View other = random_view(random);
    const auto in_one = [&](int64_t byte) { return one.bytes.contains(byte); };
    ASSERT_EQ(one.region.overlaps(other.region), std::ranges::any_of(other.bytes, in_one));

    const uint64_t before = one.region.fingerprint();
    const int64_t changed = *other.bytes.rbegin();
    ++memory[changed];
    ASSERT_EQ(one.region.fingerprint() != before, in_one(changed));
  }
}

struct Rows {
  Footprint footprint;
  std::set<int64_t> bytes;
};

Rows random_rows(std::mt19937& random) {
  const View row = random_view(random);
  std::vector<int64_t> offsets(random() % 4);
  if (offsets.empty()) {
    return {.footprint = row.region, .bytes = row.bytes};
  }
  std::set<int64_t> bytes;
  for (int64_t& offset : offsets) {
    offset = static_cast<int64_t>(random() % 200);
    for (const int64_t byte : row.bytes) {
      bytes.insert(byte + offset);
    }
  }
  return {.footprint = Footprint(row.region, offsets), .bytes = bytes};
}

Access access_on(const int& stream, bool writes) {
  static const Site kSite = std::make_shared<const Place>(Place{.line = "one line"});
  return {&stream, writes, "", kSite};
}

TEST(Lane, FindsAConflictExactlyWhereALaterUseOfSomeByteHasOne) {
  std::mt19937 random(2);
  int conflicts = 0;
  for (int round = 0; round < 20; ++round) {
    Lane lane;
    std::map<int64_t, std::array<uint64_t, 2>> last;  // each byte's read and write
    for (uint64_t tick = 1; tick < 200; ++tick) {
      const Rows rows = random_rows(random);
      const bool writes = random() % 2 == 0;
      const uint64_t known = tick - std::min<uint64_t>(tick, random() % 40);
      const bool expected = std::ranges::any_of(rows.bytes, [&](int64_t byte) {
        return last[byte][1] > known || (writes && last[byte][0] > known);
      });
      ASSERT_EQ(lane.conflict(rows.footprint, writes, known) != nullptr, expected);
      conflicts += expected ? 1 : 0;
      lane.add(rows.footprint, {tick, tick, access_on(kStreams[0], writes)}, 0);
      for (const int64_t byte : rows.bytes) {
        last[byte].at(writes ? 1 : 0) = tick;
      }
    }
  }
  EXPECT_GT(conflicts, 1000);
  EXPECT_LT(conflicts, 3500);
}

TEST(Lane, StaysSmallThoughTheHostNeverWaits) {
  std::mt19937 random(3);
  Lane lane;
  size_t most = 0;
  for (uint64_t tick = 1; tick < 5000; ++tick) {
    const Region slice(&memory[random() % 500], 1 + (random() % 500));
    const Footprint rows(Region(memory.data(), 8), {8 * static_cast<int64_t>(random() % 16)});
    lane.add(tick % 2 == 0 ? slice : rows, {tick, tick, access_on(kStreams[0], tick % 2 == 1)}, 0);
    most = std::max(most, lane.size());
  }
  EXPECT_LT(most, 100U);
}

TEST(History, ForgetsWhatTheHostHasWaitedForThoughTheStreamIsNeverIdle) {
  History history;
  const Allocation allocation{.address = memory.data(), .cache = {kStreams.data()}};
  const std::array<int, 2> events{};
  size_t most = 0;
  for (size_t step = 0; step < kBytes; ++step) {
    history.access(allocation, Region(&memory[step], 1), access_on(kStreams[0], true));
    history.ordering().record(&events[step % 2], kStreams.data());
    history.ordering().wait_for_event(kHostStream, &events[(step + 1) % 2]);
    most = std::max(most, history.size());
  }
  EXPECT_LT(most, 20U);
  history.release(memory.data(), nullptr);
  EXPECT_EQ(history.size(), 0U);
}

TEST(History, KeepsOneEntryForARepeatedAccessAndOneRaceForARepeatedPair) {
  History history;
  for (int step = 0; step < 100; ++step) {
    history.access({.address = memory.data()}, Region(memory.data(), 8),
                   access_on(kStreams[step % 2], true));
  }
  EXPECT_EQ(history.size(), 2U);
  EXPECT_EQ(history.findings().size(), 1U);
}

}  // namespace
}  // namespace pinion::races
