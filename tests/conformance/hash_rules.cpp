// The hash extension, against the CPU's kernels. Where a driver lacks it, this checks Pinion's
// default over that driver.
#include <algorithm>

#include <random>
#include <ranges>

#include "backend/hash/cpu_kernels.h"
#include "backend/hash/layout.h"
#include "backend/runtime/hash_tables.h"
#include "tests/conformance/subject.h"

namespace pinion::conformance {
namespace {

using Words = std::vector<uint64_t>;

constexpr uint64_t kRowBytes = 24;
constexpr uint64_t kRowStride = 40;

class Hash : public testing::Test {
 protected:
  Hash() : keys(20000) {
    std::ranges::generate(keys, std::mt19937_64(1));
    std::ranges::copy(Words{0, UINT64_MAX, uint64_t{1} << 63U}, keys.begin());
  }

  [[nodiscard]] PinionHashBuild request(void* table, const uint64_t* words) const {
    return {.struct_size = sizeof(PinionHashBuild),
            .table = table,
            .bucket_count = buckets,
            .seed = 12345,
            .keys = words,
            .count = keys.size()};
  }

  // The table as the device builds it.
  Bytes build(int64_t& duplicate) const {
    const Buffer words(PINION_MEMORY_DEVICE, keys);
    const Buffer table(PINION_MEMORY_DEVICE, random_bytes((1 + buckets) * hash::kLineBytes, 2));
    duplicate = build_table(runtime(), stream, request(table.at(), words.at<uint64_t>()));
    return table.read();
  }

  [[nodiscard]] PinionHashLookup lookup_in(const void* table, size_t count) const {
    PinionHashLookup lookup{};
    lookup.struct_size = sizeof(lookup);
    lookup.table = table;
    lookup.bucket_count = buckets;
    lookup.row_count = keys.size();
    lookup.count = count;
    return lookup;
  }

  // Every third query is a stranger, and every seventh is marked invalid.
  void expect_lookups(const Bytes& table, size_t count) const {
    const Bytes values = random_bytes(keys.size() * kRowStride, 3);
    const Bytes marker = random_bytes(8, 4);
    Words queries(count);
    Bytes valid(count);
    std::vector<int64_t> rows(count);
    Bytes out(count * kRowBytes);
    for (size_t i = 0; i < count; ++i) {
      const size_t row = i % keys.size();
      queries[i] = i % 3 == 2 ? keys[row] ^ 0x5555U : keys[row];
      valid[i] = i % 7 == 6 ? 0 : 1;
      rows[i] = i % 3 == 2 || valid[i] == 0 ? -1 : static_cast<int64_t>(row);
      for (size_t byte = 0; byte < kRowBytes; ++byte) {
        out[(i * kRowBytes) + byte] =
            rows[i] < 0 ? marker[byte % 8] : values[(row * kRowStride) + byte];
      }
    }
    const Buffer table_buffer(PINION_MEMORY_DEVICE, table);
    const Buffer values_buffer(PINION_MEMORY_DEVICE, values);
    const Buffer valid_buffer(PINION_MEMORY_DEVICE, valid);
    const Buffer pinned_queries(PINION_MEMORY_PINNED, queries);
    const Buffer queries_buffer(PINION_MEMORY_DEVICE, Words(count));
    const Buffer rows_buffer(PINION_MEMORY_DEVICE, Words(count));
    const Buffer out_buffer(PINION_MEMORY_DEVICE, out.size());
    PinionHashLookup lookup = lookup_in(table_buffer.at(), count);
    lookup.queries = queries_buffer.at<uint64_t>();
    lookup.valid = valid_buffer.at();
    lookup.rows = rows_buffer.at<int64_t>();
    lookup.out = out_buffer.at();
    lookup.values = values_buffer.at();
    lookup.row_bytes = kRowBytes;
    lookup.row_stride = kRowStride;
    std::ranges::copy(marker, std::ranges::copy(marker, lookup.fill).out);

    const Ballast ballast;
    ballast.load(stream);
    stream.copy(PINION_COPY_TO_DEVICE, queries_buffer.at(), pinned_queries.at(),
                pinned_queries.size());
    look_up(runtime(), stream, lookup);
    finish(stream);
    EXPECT_TRUE(same(rows_buffer.read(), as_bytes(rows)))
        << rule("lookup gives each query's row or -1, in stream order");
    EXPECT_TRUE(same(out_buffer.read(), out))
        << rule("lookup gathers found rows and fills the others");
  }

  Words keys;
  const uint64_t buckets = hash::bucket_count_for(keys.size());
  const Stream& stream = runtime().device(device()).stream(Device::kDefaultStream);
};

TEST_F(Hash, TheDriverHasTheExtension) {
  if (api().get_extension(PINION_HASH_EXTENSION) == nullptr) {
    GTEST_SKIP() << "the driver has no hash extension, so the other tests check Pinion's default";
  }
  EXPECT_NE(runtime().hash_extension(), nullptr)
      << rule("the hash extension is complete and for this layout");
}

TEST_F(Hash, TheCpuCanReadATableFromTheDevice) {
  int64_t duplicate = 0;
  const Bytes table = build(duplicate);
  EXPECT_EQ(duplicate, -1) << rule("build reports -1 for distinct keys");
  std::vector<int64_t> rows(keys.size());
  PinionHashLookup lookup = lookup_in(table.data(), keys.size());
  lookup.queries = keys.data();
  lookup.rows = rows.data();
  hash::cpu_lookup(lookup, kCallingThread);
  EXPECT_TRUE(std::ranges::equal(rows, std::views::iota(int64_t{0}, std::ssize(keys))))
      << rule("build writes the shared layout, with key i at row i");
}

TEST_F(Hash, TheDeviceCanReadATableFromTheCpu) {
  Bytes table((1 + buckets) * hash::kLineBytes);
  hash::cpu_build(request(table.data(), keys.data()), kCallingThread);
  expect_lookups(table, 20);
  expect_lookups(table, 30000);
}

TEST_F(Hash, TheFirstRepeatIsReported) {
  keys[9000] = keys[17];
  keys[15000] = keys[5];
  int64_t duplicate = 0;
  build(duplicate);
  EXPECT_EQ(duplicate, 9000) << rule("build reports the first repeated key");
}

TEST_F(Hash, ADamagedTableGivesOnlyRowsThatExist) {
  constexpr size_t kQueries = 8;
  const Buffer table(PINION_MEMORY_DEVICE, Bytes((1 + buckets) * hash::kLineBytes, 0xFF));
  const Buffer queries(PINION_MEMORY_DEVICE, Words(keys.begin(), keys.begin() + kQueries));
  const Buffer rows(PINION_MEMORY_DEVICE, Words(kQueries));
  PinionHashLookup lookup = lookup_in(table.at(), kQueries);
  lookup.queries = queries.at<uint64_t>();
  lookup.rows = rows.at<int64_t>();
  look_up(runtime(), stream, lookup);
  finish(stream);
  EXPECT_TRUE(same(rows.read(), Bytes(rows.size(), 0xFF)))
      << rule("a stored row that is not below row_count is a miss");
}

}  // namespace
}  // namespace pinion::conformance
