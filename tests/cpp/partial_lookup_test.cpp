// The default lookup on opaque memory, against the CPU's, and the traffic that it causes.
#include <gtest/gtest.h>
#include <pinion/sim_extension.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstring>
#include <random>
#include <span>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "backend/hash/cpu_kernels.h"
#include "backend/hash/layout.h"
#include "backend/runtime/hash_tables.h"

namespace pinion {
namespace {

constexpr uint64_t kSeed = 7;
constexpr uint64_t kBuckets = 50000;

// Numbers, or strings with their words.
struct Keys {
  std::vector<uint64_t> words;
  std::vector<int64_t> ends;
  std::vector<uint8_t> bytes;

  void add(uint64_t word, const std::string& text) {
    words.push_back(word);
    bytes.insert(bytes.end(), text.begin(), text.end());
    ends.push_back(std::ssize(bytes));
  }

  // Keys of many lengths, of which number 7 is the empty string.
  void add(uint64_t number) {
    add(number, number == 7 ? "" : std::to_string(number) + std::string(number % 71, 'x'));
  }
};

Keys first_keys(uint64_t count) {
  Keys keys;
  for (uint64_t number = 0; number < count; ++number) {
    keys.add(number);
  }
  return keys;
}

// The first and last keys, the empty string, and then about as many misses as hits.
Keys some_queries(uint64_t count, uint64_t key_count) {
  Keys queries;
  std::mt19937_64 random(count);
  for (uint64_t i = 0; i < count; ++i) {
    const std::array<uint64_t, 4> edges{key_count - 1, 0, 7, key_count - 1};
    queries.add(i < edges.size() ? edges[i] : random() % (2 * key_count));
  }
  return queries;
}

enum class Gather : uint8_t { kWorks, kDeclines, kAbsent, kAbsentAndSynchronous };

Driver sim_driver(Gather gather) {
  PinionDriver api = Driver::load("sim").api();
  if (gather == Gather::kAbsent) {
    api.gather_rows = nullptr;
  }
  if (gather == Gather::kAbsentAndSynchronous) {
    api.struct_size = offsetof(PinionDriver, stream_create);
  }
  return {&api, "test"};
}

// The second parameter is whether the keys are strings.
class PartialLookup : public testing::TestWithParam<std::tuple<Gather, bool>> {
 protected:
  ~PartialLookup() override { free_buffers(); }

  static Gather gather() { return std::get<0>(GetParam()); }
  static bool strings() { return std::get<1>(GetParam()); }

  // Not from the pool, whose rounding would hide a read past the end from sim.
  template <class T>
  T* upload(const std::vector<T>& items) {
    const size_t bytes = std::max<size_t>(items.size() * sizeof(T), 1);
    void* address = memory.allocate(bytes);
    buffers.emplace_back(address, bytes);
    stream.copy_now(PINION_COPY_TO_DEVICE, address, items.data(), items.size() * sizeof(T));
    return static_cast<T*>(address);
  }

  void free_buffers() {
    for (const auto& [address, bytes] : std::exchange(buffers, {})) {
      memory.deallocate(address, bytes);
    }
  }

  template <class T>
  std::vector<T> download(const T* address, size_t count) const {
    std::vector<T> items(count);
    stream.copy_now(PINION_COPY_TO_HOST, items.data(), address, count * sizeof(T));
    return items;
  }

  [[nodiscard]] PinionHashUpdate update_of(const uint64_t* words, uint64_t count) {
    return {.struct_size = sizeof(PinionHashUpdate),
            .table = table.data(),
            .bucket_count = table.size() - 1,
            .keys = words,
            .rows = nullptr,
            .count = count,
            .row_end = keys.words.size()};
  }

  void build(Keys new_keys, uint64_t buckets = kBuckets) {
    keys = std::move(new_keys);
    table.assign(1 + buckets, {});
    const hash::Header header = hash::new_header(kSeed, 0);
    std::memcpy(table.data(), &header, sizeof(header));
    hash::cpu_append(update_of(keys.words.data(), keys.words.size()), kCallingThread);
  }

  // place(vector) gives the address that the lookup is to use.
  template <class Place>
  PinionHashLookup request(const Keys& queries, const Place& place) const {
    PinionHashLookup lookup{};
    lookup.struct_size = sizeof(lookup);
    lookup.table = place(table);
    lookup.bucket_count = table.size() - 1;
    lookup.row_count = keys.words.size();
    lookup.queries = place(queries.words);
    lookup.valid = valid.empty() ? nullptr : place(valid);
    lookup.count = queries.words.size();
    lookup.values = place(keys.words);
    lookup.row_bytes = lookup.row_stride = sizeof(uint64_t);
    std::ranges::fill(lookup.fill, 0xEE);
    if (strings()) {
      lookup.key_text = {place(keys.ends), place(keys.bytes), keys.bytes.size()};
      lookup.query_text = {place(queries.ends), place(queries.bytes), queries.bytes.size()};
    }
    return lookup;
  }

  [[nodiscard]] PinionSimCounts counts() const {
    PinionSimCounts now{};
    now.struct_size = sizeof(now);
    static_cast<const PinionSimExtension*>(
        runtime.driver().api().get_extension(PINION_SIM_EXTENSION))
        ->get_counts(&now);
    return now;
  }

  struct Traffic {
    uint64_t bytes;
    uint64_t calls;
  };

  // Expects the CPU's rows and values from the device.
  Traffic compare(const Keys& queries) {
    std::vector<int64_t> rows(queries.words.size(), -7);
    std::vector<uint64_t> values(rows.size());
    PinionHashLookup on_device = request(queries, [&](const auto& items) { return upload(items); });
    on_device.rows = upload(rows);
    on_device.out = upload(values);
    PinionHashLookup on_cpu = request(queries, [](const auto& items) { return items.data(); });
    on_cpu.rows = rows.data();
    on_cpu.out = values.data();
    hash::cpu_lookup(on_cpu, kCallingThread);
    hits = std::ranges::count_if(rows, [](int64_t row) { return row >= 0; });

    const PinionSimCounts before = counts();
    look_up(runtime, stream, on_device);
    const PinionSimCounts after = counts();
    EXPECT_EQ(download(on_device.rows, rows.size()), rows);
    EXPECT_EQ(download(static_cast<uint64_t*>(on_device.out), rows.size()), values);
    EXPECT_EQ(device.pool().stats().requested_bytes.current, 0U);
    free_buffers();
    return {.bytes = after.bytes_to_host - before.bytes_to_host + after.bytes_to_device -
                     before.bytes_to_device,
            .calls = after.calls - before.calls};
  }

  [[nodiscard]] uint64_t table_bytes() const { return table.size() * hash::kLineBytes; }

  Runtime runtime{
      sim_driver(gather()),
      {.driver_options = {{"hash_extension", "false"},
                          {"optional_functions", gather() == Gather::kWorks ? "true" : "false"}}}};
  Device& device = runtime.device(0);
  const Stream& stream = device.stream(Device::kDefaultStream);
  DriverMemory memory{runtime.driver(), 0, PINION_MEMORY_DEVICE};
  std::vector<std::pair<void*, size_t>> buffers;

  Keys keys;
  std::vector<hash::Bucket> table;
  std::vector<uint8_t> valid;
  int64_t hits = 0;  // in the last comparison
};

TEST_P(PartialLookup, AgreesWithTheCpuOnHitsMissesAndErasedOrInvalidKeys) {
  build(first_keys(32500), 10000);
  for (int64_t row = 1; row < 32500; row += 5) {
    PinionHashUpdate erase = update_of(&keys.words[row], 1);
    erase.rows = &row;
    hash::cpu_erase(erase, kCallingThread);
  }
  for (const uint64_t count : {1, 4, 12, 60}) {
    valid.assign(count, 1);
    valid[count / 2] = count < 4 ? 1 : 0;
    EXPECT_LT(compare(some_queries(count, 32500)).bytes, table_bytes() / 10) << count;
    EXPECT_GT(hits, 0);
  }
  valid.assign(100, 0);
  EXPECT_LT(compare(some_queries(100, 32500)).bytes, table_bytes() / 10);
}

TEST_P(PartialLookup, TrafficDoesNotGrowWithTheTable) {
  const Keys queries = some_queries(100, 2000);
  build(first_keys(4000), 25000);
  const uint64_t small = compare(queries).bytes;
  build(first_keys(16000), 100000);
  const uint64_t large = compare(queries).bytes;
  EXPECT_LT(large, small * 5 / 4);
  EXPECT_LT(large, 100 * (strings() ? 500 : 200));
}

TEST_P(PartialLookup, MirrorsSoonerIfTheDriverDoesNotGather) {
  build(first_keys(5000), 200000);
  const Traffic medium = compare(some_queries(17000, 5000));  // more than one batch of scratch
  if (gather() == Gather::kWorks) {
    EXPECT_LT(medium.bytes, table_bytes() / 2);
    EXPECT_LT(medium.calls, 100U);
  } else {
    EXPECT_GT(medium.bytes, table_bytes());
  }
  build(first_keys(2000), 1000);
  compare(some_queries(2000, 2000));
}

TEST_P(PartialLookup, FollowsALongChainRoundTheEndOfTheTable) {
  constexpr uint64_t kLength = 100000;
  Keys crowded;
  Keys queries;
  for (uint64_t number = 0; crowded.words.size() < 400; ++number) {
    if (hash::home_bucket(hash::hash_key(number, kSeed), kLength) >= kLength - 20) {
      (number % 50 == 0 ? queries : crowded).add(number);
      if (crowded.words.size() % 20 == 0) {
        queries.add(number);
      }
    }
  }
  build(crowded, kLength);
  ASSERT_NE(table[40].state, 0U);
  EXPECT_LT(compare(queries).bytes, table_bytes() / 10);
  EXPECT_GE(hits, 20);
  EXPECT_LT(hits, std::ssize(queries.words));
}

TEST_P(PartialLookup, StringsWithOneWordStayApart) {
  Keys colliding;
  Keys queries;
  for (int i = 0; i < 60; ++i) {
    colliding.add(77, i == 30 ? "" : std::string(40, 'a') + std::to_string(i));
  }
  for (const char* suffix : {"0", "17", "59", "60", "x", ""}) {
    queries.add(77, std::string(40, 'a') + suffix);
  }
  queries.add(77, "");
  build(colliding);
  EXPECT_LT(compare(queries).bytes, table_bytes() / 10);
  EXPECT_EQ(hits, strings() ? 4 : 7);
}

TEST_P(PartialLookup, FindsStringsInATextShorterThanAPiece) {
  for (const char* text : {"", "abc"}) {
    Keys one;
    Keys queries;
    one.add(5, text);
    for (int i = 0; i < 20; ++i) {
      queries.add(5, text);
    }
    build(one);
    EXPECT_LT(compare(queries).bytes, table_bytes() / 10);
    EXPECT_EQ(hits, 20);
  }
}

TEST_P(PartialLookup, AgreesWithTheCpuOnDamagedBucketsAndEnds) {
  build(first_keys(2000));
  Keys queries = some_queries(200, 2000);
  std::mt19937_64 random(1);
  for (hash::Bucket& bucket : std::span(table).subspan(1)) {
    bucket.state |= static_cast<uint32_t>(random()) & hash::kOverflowBits;
    bucket.rows[0] = random() % 4 == 0 ? random() % 4000 : bucket.rows[0];
  }
  for (Keys* damaged : {&keys, &queries}) {
    const std::array<int64_t, 5> wrong{-1, 0, std::ssize(damaged->bytes) + 1, INT64_MAX, INT64_MIN};
    for (int64_t& end : damaged->ends) {
      end = random() % 4 == 0 ? wrong[random() % wrong.size()] : end;
    }
  }
  EXPECT_LT(compare(queries).bytes, table_bytes() / 10);
  EXPECT_GT(hits, 0);
}

TEST_P(PartialLookup, AnEndlessChainCostsAtMostTwoMirrors) {
  build(first_keys(10), 20000);
  for (hash::Bucket& bucket : std::span(table).subspan(1)) {
    bucket.state |= hash::kOverflowBits;
  }
  const Traffic traffic = compare(some_queries(20, 10));
  EXPECT_LT(traffic.bytes, 2 * table_bytes());
  EXPECT_LT(traffic.calls, 500U);
}

TEST_P(PartialLookup, WorksIfThePoolHasNoRoom) {
  build(first_keys(2000), 100000);
  // No room at all, then room for the trial gather only, then for 40 buckets but no indices.
  for (const size_t limit : {0, 512, 2560}) {
    device.pool().set_limit(limit);
    EXPECT_LT(compare(some_queries(40, 2000)).bytes, table_bytes() / 10) << limit;
  }
  compare(some_queries(400, 2000));
}

TEST_P(PartialLookup, BesideUpdatesFindsAKeysOwnRowOrNone) {
  constexpr int64_t kCount = 40;
  build(first_keys(kCount), 20000);
  PinionHashLookup lookup = request(keys, [&](const auto& items) { return upload(items); });
  lookup.rows = upload(std::vector<int64_t>(kCount));
  // The first half comes and goes. Each key is its own row.
  PinionHashUpdate update = update_of(lookup.queries, kCount / 2);
  update.table = const_cast<void*>(lookup.table);
  update.rows = reinterpret_cast<const int64_t*>(lookup.queries);
  std::atomic<bool> done = false;
  const std::jthread writer([&, &side = device.stream(1)] {
    for (int round = 0; round < 5; ++round) {
      erase_keys(runtime, side, update);
      append_keys(runtime, side, update);
    }
    done = true;
  });
  do {
    look_up(runtime, stream, lookup);
    const std::vector<int64_t> rows = download(lookup.rows, kCount);
    for (int64_t key = 0; key < kCount; ++key) {
      EXPECT_TRUE(rows[key] == key || (rows[key] == -1 && key < kCount / 2)) << key;
    }
  } while (!done);
}

class SynchronousPartialLookup : public PartialLookup {};

TEST_P(SynchronousPartialLookup, CopiesStraightToTheHostOrMirrors) {
  build(first_keys(2000), 100000);
  EXPECT_LT(compare(some_queries(40, 2000)).bytes, table_bytes() / 10);
  EXPECT_GT(compare(some_queries(400, 2000)).bytes, table_bytes());
  EXPECT_EQ(device.pool().stats().reserved_bytes.current, 0U);
}

std::string name_of(const testing::TestParamInfo<PartialLookup::ParamType>& info) {
  const std::array<std::string, 4> names{"GatherWorks", "GatherDeclines", "GatherAbsent",
                                         "Synchronous"};
  return names[static_cast<size_t>(std::get<0>(info.param))] +
         (std::get<1>(info.param) ? "Strings" : "Numbers");
}

INSTANTIATE_TEST_SUITE_P(Sim, PartialLookup,
                         testing::Values(std::tuple(Gather::kWorks, false),
                                         std::tuple(Gather::kWorks, true),
                                         std::tuple(Gather::kDeclines, true),
                                         std::tuple(Gather::kAbsent, false)),
                         name_of);
INSTANTIATE_TEST_SUITE_P(Sim, SynchronousPartialLookup,
                         testing::Combine(testing::Values(Gather::kAbsentAndSynchronous),
                                          testing::Bool()),
                         name_of);

}  // namespace
}  // namespace pinion
