// The hash extension's lookup, in tables that the CPU wrote. Where a driver lacks it, this checks
// Pinion's default over that driver.
#include <algorithm>

#include "backend/runtime/hash_tables.h"
#include "tests/conformance/tables.h"
#include "tests/conformance/trial.h"

namespace pinion::conformance {
namespace {

PinionHashLookup lookup_of(Trial& trial, const Table& table, const Words& queries,
                           uint64_t row_count) {
  PinionHashLookup lookup{};
  lookup.struct_size = sizeof(lookup);
  lookup.table = trial.input(table.lines, hash::kLineBytes);
  lookup.bucket_count = table.bucket_count();
  lookup.row_count = row_count;
  lookup.queries = trial.input(queries);
  lookup.count = queries.size();
  lookup.rows = trial.output(Rows(queries.size(), -7));
  return lookup;
}

// Returns the rows that it found.
Rows run_lookup(Trial& trial, const PinionHashLookup& lookup) {
  trial.run(lookup, [](const Stream& stream, const PinionHashLookup& kept) {
    look_up(runtime(), stream, kept);
    return true;
  });
  return trial.result(lookup.rows);
}

struct Gathered {
  size_t element_bytes = 8;
  size_t row_bytes = 24;  // 0 for no gather
  size_t row_stride = 40;
};

// Among the first 20 queries is each awkward key. After them, every third is a stranger.
void check_lookup(Setting setting, size_t count, const Gathered& gathered, bool with_rows,
                  bool with_valid) {
  const auto [element_bytes, row_bytes, row_stride] = gathered;
  SCOPED_TRACE(testing::Message() << count << " queries for rows of " << row_bytes << " bytes");
  const Words keys = awkward_keys();
  Table table(kKeyCount, keys);
  table.erase({keys[7]}, {7});
  const Bytes values = random_bytes(kKeyCount * row_stride, 1);
  const Bytes filler = random_bytes(element_bytes, 2);
  Words queries(count);
  Bytes valid(count);
  Rows rows(count);
  Bytes out(count * row_bytes);
  for (size_t i = 0; i < count; ++i) {
    const size_t row = i < 20 ? i : (i * 7) % kKeyCount;
    const bool stranger = i >= 20 && i % 3 == 2;
    queries[i] = stranger ? keys[row] ^ (uint64_t{0x55} << (i % 56)) : keys[row];
    valid[i] = with_valid ? i % 5 * 2 : 1;
    rows[i] = stranger || row == 7 || valid[i] == 0 ? -1 : static_cast<int64_t>(row);
    for (size_t byte = 0; byte < row_bytes; ++byte) {
      out[(i * row_bytes) + byte] =
          rows[i] < 0 ? filler[byte % element_bytes] : values[(row * row_stride) + byte];
    }
  }
  Trial trial("hash lookup", setting);
  PinionHashLookup lookup = lookup_of(trial, table, queries, kKeyCount);
  lookup.rows = with_rows ? lookup.rows : nullptr;
  lookup.valid = with_valid ? trial.input(valid) : nullptr;
  uint8_t* out_at = trial.output(random_bytes(out.size(), 3), element_bytes);
  lookup.out = out_at;
  lookup.values = trial.input(values, element_bytes);
  lookup.row_bytes = row_bytes;
  lookup.row_stride = row_stride;
  for (size_t byte = 0; byte < sizeof(lookup.fill); ++byte) {
    lookup.fill[byte] = filler[byte % element_bytes];
  }
  const Rows found = run_lookup(trial, lookup);
  EXPECT_TRUE(!with_rows || found == rows) << trial.rule("gives each valid query's row, or -1");
  EXPECT_TRUE(same(trial.result(out_at), out))
      << trial.rule("gathers the rows that it finds, and fills the others");
}

PinionHashText text_of(Trial& trial, const std::vector<std::string>& strings) {
  Rows ends;
  Bytes bytes;
  for (const std::string& text : strings) {
    bytes.insert(bytes.end(), text.begin(), text.end());
    ends.push_back(std::ssize(bytes));
  }
  return {.ends = trial.input(ends), .bytes = trial.input(bytes), .byte_count = bytes.size()};
}

// All strings have one word. The last `cut` bytes of the keys lie beyond their byte_count.
void check_strings(Setting setting, const std::vector<std::string>& queries, size_t cut,
                   const Rows& expected, const std::string& promise) {
  const std::vector<std::string> keys{
      "a", "b", "", "hh", {"n\0a", 3}, std::string(300, 'x') + "1", "\xC3\xA9", "last"};
  Table table(100, {});
  table.append(Words(keys.size(), 77), {0, 1, 2, 3, 4, 5, 6, 7});
  Trial trial("hash lookup", setting);
  PinionHashLookup lookup = lookup_of(trial, table, Words(queries.size(), 77), keys.size());
  lookup.key_text = text_of(trial, keys);
  lookup.key_text.byte_count -= cut;
  lookup.query_text = text_of(trial, queries);
  EXPECT_EQ(run_lookup(trial, lookup), expected) << trial.rule(promise);
}

void check_all_strings(Setting setting) {
  const std::string run(300, 'x');
  check_strings(setting,
                {"hh",
                 "h",
                 "hhh",
                 "b",
                 "",
                 "a",
                 {"n\0a", 3},
                 {"n\0b", 3},
                 run + "1",
                 run + "2",
                 "\xC3\xA9",
                 "last"},
                0, {3, -1, -1, 1, 2, 0, 4, -1, 5, -1, 6, 7}, "compares strings in full");
}

TEST(Hash, LookupFindsRows) {
  for (const size_t count : {1, 20, 3001, 30001}) {
    check_lookup(Setting::kUnaligned, count, {1, 0, 0}, true, false);
  }
  check_lookup(Setting::kAligned, 500, {1, 0, 0}, true, true);
}

TEST(Hash, LookupGathersValues) {
  for (const Gathered& gathered :
       {Gathered{}, {1, 1, 1}, {1, 7, 9}, {2, 6, 6}, {4, 16, 20}, {16, 48, 64}, {4, 600, 600}}) {
    check_lookup(Setting::kAligned, 131, gathered, true, true);
    check_lookup(Setting::kUnaligned, 45, gathered, false, false);
  }
}

TEST(Hash, LookupKeepsStringsWithOneWordApart) {
  check_all_strings(Setting::kUnaligned);
}

TEST(Hash, LookupStaysWithinDamagedStrings) {
  check_strings(Setting::kAligned, {"last", "b"}, 2, {-1, 1}, "reads no string beyond byte_count");
}

TEST(Hash, LookupGivesOnlyRowsThatExist) {
  constexpr auto kEnd = static_cast<int64_t>(hash::kMaxKeys) - 1;
  Table table(3, {});
  *hash::buckets_of(table.lines.data()) = {
      {5, 6, 7}, {3, kEnd - 1, kEnd}, hash::slot_bits(0) | hash::slot_bits(1) | hash::slot_bits(2)};
  Trial trial("hash lookup", Setting::kAligned);
  EXPECT_EQ(run_lookup(trial, lookup_of(trial, table, {5, 6, 7}, kEnd)), Rows({3, kEnd - 1, -1}))
      << trial.rule("finds exactly the rows below row_count");
}

TEST(Hash, LookupEndsInADamagedTable) {
  Table table(100, {});
  std::ranges::fill(table.lines, 0xFF);
  Trial trial("hash lookup", Setting::kAligned);
  EXPECT_EQ(run_lookup(trial, lookup_of(trial, table, {0, UINT64_MAX, 7}, 100)), Rows(3, -1))
      << trial.rule("finds exactly the rows below row_count");
}

TEST(Hash, LookupInStreamOrder) {
  check_lookup(Setting::kInStreamOrder, 131, {}, true, true);
}

TEST(Hash, LookupWithoutAStream) {
  check_lookup(Setting::kWithoutStream, 131, {}, true, true);
}

TEST(Large, LookupAtFarOffsets) {
  check_lookup(Setting::kFarOffsets, 131, {}, true, true);
  check_all_strings(Setting::kFarOffsets);
}

}  // namespace
}  // namespace pinion::conformance
