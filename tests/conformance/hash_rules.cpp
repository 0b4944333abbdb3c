// The hash extension's functions that write a table, which the CPU then reads. Where a driver lacks
// one, this checks Pinion's default over that driver.
#include <algorithm>
#include <numeric>

#include "backend/runtime/hash_tables.h"
#include "tests/conformance/tables.h"
#include "tests/conformance/trial.h"

namespace pinion::conformance {
namespace {

Rows first_rows(size_t count, size_t of) {
  Rows rows(of, -1);
  std::iota(rows.begin(), rows.begin() + count, 0);
  return rows;
}

void expect_sound(const Trial& trial, const Table& table, uint64_t rows, uint64_t size) {
  EXPECT_EQ(Words({table.header().seed, table.header().rows, table.header().size}),
            Words({kTableSeed, rows, size}))
      << trial.rule("leaves the seed, and the counts of rows and keys, in the header");
  EXPECT_STREQ(table.audit(), nullptr) << trial.rule("follows the shared layout");
}

// Returns what it reported as the duplicate.
int64_t build_on_device(Trial& trial, Table& table, const Words& keys) {
  uint8_t* lines = trial.output(random_bytes(table.lines.size(), 1), hash::kLineBytes);
  int64_t duplicate = 0;
  trial.run(PinionHashBuild{.struct_size = sizeof(PinionHashBuild),
                            .table = lines,
                            .bucket_count = table.bucket_count(),
                            .seed = kTableSeed,
                            .keys = trial.input(keys),
                            .count = keys.size()},
            [&](const Stream& stream, const PinionHashBuild& build) {
              duplicate = build_table(runtime(), stream, build);
              return true;
            });
  table.lines = trial.result(lines);
  return duplicate;
}

void update_on_device(Trial& trial, decltype(append_keys) function, Table& table, const Words& keys,
                      const Rows& rows, uint64_t row_end) {
  uint8_t* lines = trial.output(table.lines, hash::kLineBytes);
  trial.run(PinionHashUpdate{.struct_size = sizeof(PinionHashUpdate),
                             .table = lines,
                             .bucket_count = table.bucket_count(),
                             .keys = trial.input(keys),
                             .rows = trial.input(rows),
                             .count = keys.size(),
                             .row_end = row_end},
            [&](const Stream& stream, const PinionHashUpdate& update) {
              function(runtime(), stream, update);
              return true;
            });
  table.lines = trial.result(lines);
}

void check_build(Setting setting, size_t count = kKeyCount) {
  Words keys = awkward_keys();
  keys.resize(count);
  Table table(count, {});
  Trial trial("hash build", setting);
  EXPECT_EQ(build_on_device(trial, table, keys), -1) << trial.rule("reports -1 for distinct keys");
  EXPECT_TRUE(table.find(keys) == first_rows(count, count)) << trial.rule("gives key i row i");
  expect_sound(trial, table, count, count);
}

void check_append(Setting setting) {
  const Words keys = awkward_keys();
  Table table(kKeyCount, Words(keys.begin(), keys.begin() + 7));
  Trial trial("hash append", setting);
  update_on_device(trial, append_keys, table, Words(keys.begin() + 7, keys.end()), {}, kKeyCount);
  EXPECT_TRUE(table.find(keys) == first_rows(kKeyCount, kKeyCount))
      << trial.rule("gives the keys the last rows before row_end");
  expect_sound(trial, table, kKeyCount, kKeyCount);
}

// Key i is erased if i % 3 is 0. The others come with a row that is not theirs.
void check_erase(Setting setting) {
  const Words keys = awkward_keys();
  Table table(kKeyCount, keys);
  Rows expected = first_rows(kKeyCount, kKeyCount);
  Words words{keys[3], keys[3], keys[1], kTableSeed};
  Rows rows{3, 3, 1 - static_cast<int64_t>(k32Bits), 4};
  for (int64_t row = kKeyCount - 1; row >= 0; --row) {
    words.push_back(keys[row]);
    rows.push_back(row % 3 == 0 ? row : (row % 3 == 1 ? -1 : row - 1));
    expected[row] = row % 3 == 0 ? -1 : row;
  }
  Trial trial("hash erase", setting);
  update_on_device(trial, erase_keys, table, words, rows, 0);
  EXPECT_TRUE(table.find(keys) == expected) << trial.rule("takes out a word with its own row only");
  expect_sound(trial, table, kKeyCount, kKeyCount - std::ranges::count(expected, -1));
}

void check_rehash(Setting setting, uint64_t capacity = 3 * kKeyCount) {
  const Words keys = awkward_keys();
  Table from(kKeyCount, Words(keys.begin(), keys.end() - 2));
  from.append({keys[9], keys[9]}, {kKeyCount - 2, kKeyCount - 1});  // as strings may share a word
  from.erase({keys[4], keys[500]}, {4, 500});
  Table table(capacity, {});
  Trial trial("hash rehash", setting);
  uint8_t* lines = trial.output(random_bytes(table.lines.size(), 1), hash::kLineBytes);
  trial.run(PinionHashRehash{.struct_size = sizeof(PinionHashRehash),
                             .table = lines,
                             .bucket_count = table.bucket_count(),
                             .from = trial.input(from.lines, hash::kLineBytes),
                             .from_bucket_count = from.bucket_count()},
            [&](const Stream& stream, const PinionHashRehash& rehash) {
              rehash_table(runtime(), stream, rehash);
              return true;
            });
  table.lines = trial.result(lines);
  const bool same_rows = std::ranges::all_of(
      keys, [&](uint64_t key) { return table.rows_of(key) == from.rows_of(key); });
  EXPECT_TRUE(same_rows) << trial.rule("keeps each live key and its row, and no other");
  expect_sound(trial, table, kKeyCount, kKeyCount - 2);
}

TEST(Hash, TheDriverHasTheExtension) {
  skip_unless(api().get_extension(PINION_HASH_EXTENSION) != nullptr,
              "the driver has no hash extension, so the other tests check Pinion's default");
  EXPECT_NE(runtime().hash_extension(), nullptr) << rule("the hash extension is for this layout");
}

TEST(Hash, BuildWritesTheSharedLayout) {
  for (const size_t count : {kKeyCount, size_t{3}, size_t{1}, size_t{0}}) {
    check_build(Setting::kUnaligned, count);
  }
}

TEST(Hash, BuildReportsTheFirstDuplicate) {
  Words keys = awkward_keys();
  keys[900] = keys[2000] = keys[17];
  keys[1500] = keys[5];
  Table table(kKeyCount, {});
  Trial trial("hash build", Setting::kAligned);
  EXPECT_EQ(build_on_device(trial, table, keys), 900)
      << trial.rule("reports the position of the first duplicate key");
  EXPECT_EQ(table.find({keys[17], keys[5]}), Rows({17, 5}))
      << trial.rule("gives a duplicate key its first row");
}

TEST(Hash, AppendAddsKeysAtTheLastRows) {
  check_append(Setting::kUnaligned);
}

TEST(Hash, AppendTakesRowsAndRepeatedWords) {
  Table table(100, {5, 6, 7});
  table.erase({6, 7}, {1, 2});
  Trial trial("hash append", Setting::kUnaligned);
  update_on_device(trial, append_keys, table, {8, 6, 5, 7, 7, 8}, {20, 12, 15, 9, 3, 30}, 40);
  EXPECT_EQ(std::vector({table.rows_of(5), table.rows_of(6), table.rows_of(7), table.rows_of(8)}),
            std::vector<Rows>({{0, 15}, {12}, {3, 9}, {20, 30}}))
      << trial.rule("adds every word, with the row that it is given");
  EXPECT_EQ(table.taken_slots(), 7U) << trial.rule("gives a word its erased slot back");
  expect_sound(trial, table, 40, 7);
}

TEST(Hash, AppendReusesTheRowsOfOtherKeys) {
  skip_unless(api().abi_minor >= 2, "rows are reused since version 1.2");
  Table table(100, {5, 6, 7, 8});
  table.erase({6, 7}, {1, 2});
  Trial trial("hash append", Setting::kAligned);
  update_on_device(trial, append_keys, table, {9, 6, 10}, {1, 2, 0}, 4);
  EXPECT_EQ(table.find({5, 6, 7, 8, 9, 10}), Rows({0, 2, -1, 3, 1, 0}))
      << trial.rule("gives distinct words rows that are below the header's count");
}

TEST(Hash, EraseTakesOutExactPairs) {
  check_erase(Setting::kUnaligned);
}

TEST(Hash, EraseTellsApartTheRowsOfOneWord) {
  Table table(100, {});
  table.append(Words(8, 77), first_rows(8, 8));
  Trial trial("hash erase", Setting::kAligned);
  update_on_device(trial, erase_keys, table, {77, 77, 77}, {6, 1, 0}, 0);
  EXPECT_EQ(table.rows_of(77), Rows({2, 3, 4, 5, 7}))
      << trial.rule("looks at every slot that has the word");
}

TEST(Hash, RehashKeepsTheLiveKeys) {
  check_rehash(Setting::kUnaligned);
  check_rehash(Setting::kAligned, kKeyCount);
}

TEST(Hash, BuildInStreamOrder) {
  check_build(Setting::kInStreamOrder);
}

TEST(Hash, BuildWithoutAStream) {
  check_build(Setting::kWithoutStream);
}

TEST(Large, BuildAtFarOffsets) {
  check_build(Setting::kFarOffsets);
}

TEST(Hash, AppendInStreamOrder) {
  check_append(Setting::kInStreamOrder);
}

TEST(Hash, AppendWithoutAStream) {
  check_append(Setting::kWithoutStream);
}

TEST(Large, AppendAtFarOffsets) {
  check_append(Setting::kFarOffsets);
}

TEST(Hash, EraseInStreamOrder) {
  check_erase(Setting::kInStreamOrder);
}

TEST(Hash, EraseWithoutAStream) {
  check_erase(Setting::kWithoutStream);
}

TEST(Large, EraseAtFarOffsets) {
  check_erase(Setting::kFarOffsets);
}

TEST(Hash, RehashInStreamOrder) {
  check_rehash(Setting::kInStreamOrder);
}

TEST(Hash, RehashWithoutAStream) {
  check_rehash(Setting::kWithoutStream);
}

TEST(Large, RehashAtFarOffsets) {
  check_rehash(Setting::kFarOffsets);
}

}  // namespace
}  // namespace pinion::conformance
