// The hash extension with many keys, and with tables and values of more than 4 GiB.
#include <algorithm>
#include <numeric>

#include "backend/hash/probe.h"
#include "backend/runtime/hash_tables.h"
#include "tests/conformance/sparse.h"
#include "tests/conformance/tables.h"

namespace pinion::conformance {
namespace {

const PinionHashExtension& own_hash() {
  skip_unless(runtime().hash_extension() != nullptr, "the driver has no hash extension");
  return *runtime().hash_extension();
}

// A table that stays on the device, and is read a line at a time.
class RemoteTable {
 public:
  explicit RemoteTable(uint64_t bucket_count)
      : bucket_count_(bucket_count),
        lines_(WhereMemoryAllows{}, (1 + bucket_count) * hash::kLineBytes) {}

  // Writes the header, and the home of each key with only that key in it, or with nothing.
  void write_homes(const Words& keys, bool filled) const {
    write(0, hash::new_header(kTableSeed, filled ? keys.size() : 0));
    for (uint32_t row = 0; row < keys.size(); ++row) {
      write(1 + hash::home_bucket(hash::hash_key(keys[row], kTableSeed), bucket_count_),
            filled ? hash::Bucket{{keys[row]}, {row}, hash::slot_bits(0)} : hash::Bucket{});
    }
  }

  // With no keys, this makes the table empty.
  [[nodiscard]] PinionHashBuild build(const uint64_t* keys, uint64_t count) const {
    return {sizeof(PinionHashBuild), lines_.at(), bucket_count_, kTableSeed, keys, count};
  }

  [[nodiscard]] PinionHashUpdate update(const uint64_t* keys, const int64_t* rows,
                                        uint64_t count) const {
    return {sizeof(PinionHashUpdate), lines_.at(), bucket_count_, keys, rows, count, count};
  }

  [[nodiscard]] PinionHashRehash rehash(const RemoteTable& from) const {
    return {sizeof(PinionHashRehash), lines_.at(), bucket_count_, from.lines_.at(),
            from.bucket_count_};
  }

  [[nodiscard]] PinionHashLookup lookup(const uint64_t* queries, uint64_t count,
                                        uint64_t row_count) const {
    PinionHashLookup lookup{};
    lookup.struct_size = sizeof(lookup);
    lookup.table = lines_.at();
    lookup.bucket_count = bucket_count_;
    lookup.row_count = row_count;
    lookup.queries = queries;
    lookup.count = count;
    return lookup;
  }

  // Whether key i has row i, or if not `live` has none, at the landmarks and at 100 other places.
  [[nodiscard]] bool has(const Words& keys, bool live) const {
    Words places = landmarks(keys.size());
    for (uint64_t part = 0; part < 100; ++part) {
      places.push_back(keys.size() * part / 100);
    }
    return read<hash::Header>(0).size == (live ? keys.size() : 0) &&
           std::ranges::all_of(
               places, [&](uint64_t i) { return row_of(keys[i]) == (live ? i : UINT64_MAX); });
  }

 private:
  template <class Line>
  void write(uint64_t index, const Line& line) const {
    write_to(PINION_MEMORY_DEVICE, lines_.at<Line>(index), &line, sizeof(line));
  }

  template <class Line>
  [[nodiscard]] Line read(uint64_t index) const {
    Line line{};
    default_stream().copy_now(PINION_COPY_TO_HOST, &line, lines_.at<Line>(index), sizeof(line));
    return line;
  }

  [[nodiscard]] uint64_t row_of(uint64_t key) const {
    uint64_t row = UINT64_MAX;
    hash::probe([&](uint64_t index) { return read<hash::Bucket>(1 + index); }, bucket_count_,
                kTableSeed, key,
                [&](const hash::Bucket& bucket, uint32_t slot) {
                  row = bucket.rows[slot];
                  return true;
                });
    return row;
  }

  uint64_t bucket_count_;
  Buffer lines_;
};

// The numbers from 0, which serve as keys and as their rows.
struct Counted {
  explicit Counted(uint64_t count)
      : on_device(WhereMemoryAllows{}, count * sizeof(uint64_t)), words(count) {
    std::iota(words.begin(), words.end(), 0);
    write_to(PINION_MEMORY_DEVICE, on_device.at(), words.data(), on_device.size());
  }

  [[nodiscard]] const uint64_t* keys() const { return on_device.at<uint64_t>(); }
  [[nodiscard]] const int64_t* rows() const { return on_device.at<int64_t>(); }

  Buffer on_device;
  Words words;
};

// Even the quick count needs more than 65,535 buckets.
uint64_t many_keys() {
  own_hash();
  return scaled(4 * kPastBlocks, kPastThreads);
}

// Half of them lie beyond 4 GiB.
constexpr uint64_t kFarBuckets = (2 * k32Bits / hash::kLineBytes) - 2;

TEST(Large, BuildOfManyKeys) {
  const Counted counted(many_keys());
  const RemoteTable table(hash::bucket_count_for(counted.words.size()));
  const PinionHashBuild build = table.build(counted.keys(), counted.words.size());
  EXPECT_TRUE(build_table(runtime(), default_stream(), build) == -1 &&
              table.has(counted.words, true))
      << rule("hash build takes any number of keys");
  write_to(PINION_MEMORY_DEVICE, counted.on_device.at<uint64_t>(build.count - 1), &counted.words[5],
           sizeof(uint64_t));
  EXPECT_EQ(build_table(runtime(), default_stream(), build), static_cast<int64_t>(build.count - 1))
      << rule("hash build takes any number of keys");
}

TEST(Large, AppendAndEraseOfManyKeys) {
  const Counted counted(many_keys());
  const uint64_t count = counted.words.size();
  const RemoteTable table(hash::bucket_count_for(count));
  build_table(runtime(), default_stream(), table.build(nullptr, 0));
  append_keys(runtime(), default_stream(), table.update(counted.keys(), nullptr, count));
  ASSERT_TRUE(table.has(counted.words, true)) << rule("hash append takes any number of keys");
  erase_keys(runtime(), default_stream(), table.update(counted.keys(), counted.rows(), count));
  EXPECT_TRUE(table.has(counted.words, false)) << rule("hash erase takes any number of keys");
}

TEST(Large, RehashOfManyKeys) {
  const Counted counted(many_keys());
  const RemoteTable from(hash::bucket_count_for(counted.words.size()));
  const RemoteTable table(hash::bucket_count_for(counted.words.size() * 5 / 4));
  build_table(runtime(), default_stream(), from.build(counted.keys(), counted.words.size()));
  run_or_skip("hash rehash", own_hash().rehash, table.rehash(from));
  EXPECT_TRUE(table.has(counted.words, true)) << rule("hash rehash takes any number of buckets");
}

TEST(Large, BuildAndRehashOfAFarTable) {
  own_hash();
  skip_unless(exhaustive(), "this writes 8 GiB, and needs --exhaustive");
  const Counted counted(100);
  const RemoteTable small(100);
  const RemoteTable table(kFarBuckets);
  build_table(runtime(), default_stream(), table.build(counted.keys(), 100));
  EXPECT_TRUE(table.has(counted.words, true))
      << rule("hash build takes a table of more than 4 GiB");
  table.write_homes(counted.words, false);
  build_table(runtime(), default_stream(), small.build(counted.keys(), 100));
  run_or_skip("hash rehash", own_hash().rehash, table.rehash(small));
  EXPECT_TRUE(table.has(counted.words, true))
      << rule("hash rehash takes a table of more than 4 GiB");
}

TEST(Large, AppendAndEraseInAFarTable) {
  const Counted counted(16);
  const RemoteTable table(kFarBuckets);
  table.write_homes(counted.words, false);
  run_or_skip("hash append", own_hash().append, table.update(counted.keys(), nullptr, 16));
  ASSERT_TRUE(table.has(counted.words, true))
      << rule("hash append takes a table of more than 4 GiB");
  run_or_skip("hash erase", own_hash().erase, table.update(counted.keys(), counted.rows(), 16));
  EXPECT_TRUE(table.has(counted.words, false))
      << rule("hash erase takes a table of more than 4 GiB");
}

struct SparseLookup {
  uint64_t count = 5;
  uint64_t row_count = 5;  // key i has row i, and query i is for key i % row_count
  uint64_t bucket_count = 1000;
  uint64_t row_bytes = 0;  // without which it asks for the rows
  uint64_t row_stride = 0;
};

void check_sparse_lookup(const SparseLookup& shape, const std::string& promise) {
  const auto function = own_hash().lookup;
  const Counted counted(shape.row_count);
  const RemoteTable table(shape.bucket_count);
  table.write_homes(counted.words, true);
  const bool gathers = shape.row_bytes > 0;
  Sparse<uint64_t> queries(shape.count, 0);
  Sparse<int64_t> rows(gathers ? 1 : shape.count);
  Sparse<uint8_t> values(((shape.row_count - 1) * shape.row_stride) + shape.row_bytes + 1);
  Sparse<uint8_t> out((shape.count * shape.row_bytes) + 1);
  for (const uint64_t i : landmarks(shape.count)) {
    const uint64_t row = i % shape.row_count;
    queries.set(i, row);
    if (!gathers) {
      rows.await(i, static_cast<int64_t>(row));
    }
    for (const uint64_t byte : landmarks(shape.row_bytes)) {
      values.set((row * shape.row_stride) + byte, mark((row * shape.row_stride) + byte));
      out.await((i * shape.row_bytes) + byte, mark((row * shape.row_stride) + byte));
    }
  }
  PinionHashLookup lookup = table.lookup(queries.at(), shape.count, shape.row_count);
  lookup.rows = gathers ? nullptr : rows.at();
  lookup.out = gathers ? out.at() : nullptr;
  lookup.values = gathers ? values.at() : nullptr;
  lookup.row_bytes = shape.row_bytes;
  lookup.row_stride = shape.row_stride;
  run_or_skip("hash lookup", function, lookup);
  EXPECT_TRUE(gathers ? out.as_awaited() : rows.as_awaited()) << rule("hash lookup " + promise);
}

TEST(Large, LookupInAFarTable) {
  check_sparse_lookup({.count = 16, .row_count = 16, .bucket_count = kFarBuckets},
                      "takes a table of more than 4 GiB");
}

TEST(Large, LookupOfFarValues) {
  const std::string promise = "takes strides and offsets past 32 bits";
  for (const uint64_t far : kFarDistances) {
    check_sparse_lookup({.count = 2, .row_count = 2, .row_bytes = 3, .row_stride = far + 5},
                        promise);
    check_sparse_lookup({.row_bytes = 3, .row_stride = (far / 4) + 1}, promise);
  }
  if (exhaustive()) {
    check_sparse_lookup({.count = 65538, .row_bytes = 65536, .row_stride = 65536}, promise);
  }
}

TEST(Large, LookupOfManyQueries) {
  const std::string promise = "takes any number of queries";
  check_sparse_lookup({.count = scaled(kPastSmallBlocks, kPastThreads)}, promise);
  check_sparse_lookup({.count = scaled(kPastWarps, kPastThreads), .row_bytes = 1, .row_stride = 1},
                      promise);
}

TEST(Large, LookupOfWideRows) {
  const uint64_t width = scaled(kPastSmallBlocks, kPastThreads);
  check_sparse_lookup({.count = 1, .row_count = 1, .row_bytes = width, .row_stride = width},
                      "takes rows of any width");
}

}  // namespace
}  // namespace pinion::conformance
