// The kernels that change a table, and those for strings.
#include <atomic>
#include <numeric>
#include <set>
#include <string>

#include "backend/hash/text.h"
#include "tests/cpp/hash_fixture.h"

namespace pinion::hash {
namespace {

class HashUpdates : public HashFixture {
 protected:
  void start(uint64_t capacity, uint64_t seed = 7) {
    build({}, seed, bucket_count_for(capacity));
    row_count = capacity;
  }

  [[nodiscard]] const Header& header() const {
    return *reinterpret_cast<const Header*>(table.data());
  }

  PinionHashUpdate update(const Words& keys, const int64_t* rows) {
    return {.struct_size = sizeof(PinionHashUpdate),
            .table = table.data(),
            .bucket_count = table.size() - 1,
            .keys = keys.data(),
            .rows = rows,
            .count = keys.size(),
            .row_end = header().rows + keys.size()};
  }

  void append(const Words& keys) { cpu_append(update(keys, nullptr), threads(), path()); }

  void erase(const Words& keys) { cpu_erase(update(keys, find(keys).data()), threads()); }

  void grow(uint64_t capacity) {
    std::vector<Bucket> larger(1 + bucket_count_for(capacity));
    std::memset(larger.data(), 0xAB, larger.size() * sizeof(Bucket));
    cpu_rehash({.struct_size = sizeof(PinionHashRehash),
                .table = larger.data(),
                .bucket_count = larger.size() - 1,
                .from = table.data(),
                .from_bucket_count = table.size() - 1},
               threads());
    table = std::move(larger);
    row_count = capacity;
  }

  Rows insert(const Words& keys, Words& added) {
    Rows rows(keys.size());
    added.resize(keys.size());
    added.resize(cpu_insert({.table = table.data(),
                             .bucket_count = table.size() - 1,
                             .keys = keys.data(),
                             .count = keys.size(),
                             .rows = rows.data(),
                             .items = keys.data(),
                             .added = added.data(),
                             .item_bytes = sizeof(uint64_t)},
                            threads(), path()));
    return rows;
  }

  [[nodiscard]] const char* audit() const {
    return cpu_audit(table.data(), table.size() - 1, row_count);
  }
};

TEST_P(HashUpdates, AppendEraseAndRehashAgreeWithAMap) {
  for (const uint64_t most : {3, 40, 30000}) {
    std::mt19937_64 random(most);
    const Words universe = random_words(2 * most, most);
    std::unordered_map<uint64_t, int64_t> model;
    start(2, random());
    for (int step = 0; step < (most > 100 ? 4 : 200); ++step) {
      Words batch;
      std::ranges::sample(universe, std::back_inserter(batch), 1 + (random() % most), random);
      if (step % 3 == 2) {
        erase(batch);
        std::ranges::for_each(batch, [&](uint64_t key) { model.erase(key); });
      } else {
        std::erase_if(batch, [&](uint64_t key) { return model.contains(key); });
        auto row = static_cast<int64_t>(header().rows);
        if (row + batch.size() > row_count) {
          grow(row + batch.size() + (random() % most));
        }
        append(batch);
        std::ranges::for_each(batch, [&](uint64_t key) { model[key] = row++; });
      }
      Rows expected;
      for (const uint64_t key : universe) {
        expected.push_back(model.contains(key) ? model[key] : -1);
      }
      ASSERT_EQ(find(universe), expected) << "step " << step;
      ASSERT_EQ(header().size, model.size());
      ASSERT_STREQ(audit(), nullptr);
    }
  }
}

TEST_P(HashUpdates, RehashKeepsKeysThatWrappedOrCrossedBetweenThreads) {
  for (const auto& [count, buckets] : {std::pair{200, 40}, {120000, 24100}}) {
    const Words keys = random_words(count, 1);
    build(keys, 3, buckets);
    grow(count);
    expect_model(keys);
  }
}

TEST_P(HashUpdates, InsertNumbersKeysAsTheyFirstStand) {
  for (const uint64_t range : {1UL, 50UL, 20000UL, UINT64_MAX}) {
    // Nearly full, so that many keys leave their thread's buckets.
    build({}, range, 12100);
    row_count = 60000;
    Words distinct;
    std::set<uint64_t> seen;
    for (const size_t count : {0, 1, 63, 64, 65, 9000, 50000}) {
      Words keys = random_words(count, count);
      Words expected;
      for (uint64_t& key : keys) {
        key %= range;
        if (seen.insert(key).second) {
          expected.push_back(key);
        }
      }
      distinct.insert(distinct.end(), expected.begin(), expected.end());
      Words added;
      ASSERT_EQ(insert(keys, added), model_rows(distinct, keys));
      ASSERT_EQ(added, expected);
    }
    expect_model(distinct);
    EXPECT_EQ(header().size, distinct.size());
  }
}

TEST_P(HashUpdates, InsertRefusesATableWithErasedKeysOrNoRoom) {
  Words added;
  start(4);
  EXPECT_THROW(insert(random_words(11, 0), added), std::invalid_argument);
  append({1});
  erase({1});
  EXPECT_THROW(insert({2}, added), std::invalid_argument);
}

TEST_P(HashUpdates, UniqueNumbersKeysInOrderOfFirstOccurrence) {
  for (const uint64_t count : {0, 1, 63, 65, 70'001}) {
    for (const uint64_t spread : {uint64_t{1}, count / 3, UINT64_MAX - 1}) {
      Words keys = random_words(count, count);
      std::vector<uint16_t> items(count);
      std::unordered_map<uint64_t, int64_t> model;
      Rows expected_rows;
      std::vector<uint16_t> expected_items;
      for (uint64_t i = 0; i < count; ++i) {
        items[i] = static_cast<uint16_t>(keys[i]);
        keys[i] %= spread + 1;
        expected_rows.push_back(model.try_emplace(keys[i], model.size()).first->second);
        expected_items.resize(model.size(), items[i]);
      }
      std::vector<uint32_t> scratch(count);
      for (const bool are_few : {false, true}) {
        Rows rows(count);
        std::vector<uint16_t> distinct(count);
        const Unique unique{keys.data(),     count,           7,
                            rows.data(),     scratch.data(),  items.data(),
                            distinct.data(), sizeof(uint16_t)};
        distinct.resize(are_few ? cpu_unique_few(unique) : cpu_unique(unique, threads()));
        EXPECT_EQ(rows, expected_rows);
        EXPECT_EQ(distinct, expected_items);
      }
    }
  }
}

TEST_P(HashUpdates, ALookupBesideChangesFindsTheRightRowOrNone) {
  // The vector load also reads slots that are being filled, and then ignores them.
#ifdef __SANITIZE_THREAD__
  if (path() != VectorPath::kPortable) {
    GTEST_SKIP() << "ThreadSanitizer cannot know that";
  }
#endif
  Words keys = random_words(6000, 4);
  keys[5000] = 0;  // which every free slot holds
  start(keys.size());
  std::atomic<bool> done = false;
  const std::jthread reader([&] {
    while (!done) {
      const Rows rows = find(keys, {}, load_acquire(header().rows));
      for (int64_t row = 0; row < std::ssize(rows); ++row) {
        ASSERT_TRUE(rows[row] == row || rows[row] == -1) << row;
      }
    }
  });
  Words added;
  for (auto first = keys.begin(); first != keys.end(); first += 10) {
    if (const Words batch(first, first + 10); first < keys.begin() + 3000) {
      Words with_duplicate{batch[0]};  // so that the other keys' first rows are corrected
      with_duplicate.insert(with_duplicate.end(), batch.begin(), batch.end());
      insert(with_duplicate, added);
    } else {
      append(batch);
      erase({batch[1]});
    }
  }
  done = true;
}

TEST_P(HashUpdates, ADamagedTableIsRefusedOrStillSafeToUse) {
  std::mt19937_64 random(9);
  const Words keys = random_words(60, 1);
  int refused = 0;
  for (int trial = 0; trial < 3000; ++trial) {
    start(120, trial);
    append(keys);
    for (uint64_t flips = 1 + (random() % 4); flips > 0; --flips) {
      reinterpret_cast<uint8_t*>(table.data())[random() % (table.size() * kLineBytes)] ^=
          1U << (random() % 8);
    }
    if (audit() != nullptr) {
      ++refused;
    } else if (header().rows == keys.size()) {
      append(random_words(60, 2));
      grow(500);
      erase(keys);
    }
    for (const int64_t row : find(queries_for(keys))) {
      ASSERT_TRUE(row >= -1 && row < static_cast<int64_t>(row_count));
    }
  }
  EXPECT_GT(refused, 300);
}

INSTANTIATE_TEST_SUITE_P(PathsAndThreads, HashUpdates, paths_and_threads());

Text text_of(const std::string& text) {
  return {.bytes = reinterpret_cast<const uint8_t*>(text.data()), .size = text.size()};
}

TEST(HashTexts, DependOnEveryByteTheLengthAndTheSeed) {
  std::set<uint64_t> words;
  size_t count = 0;
  for (const uint64_t seed : {0, 1}) {
    for (size_t size = 0; size <= 50; ++size) {
      for (size_t changed = 0; changed <= size; ++changed, ++count) {
        std::string text(size, '\0');
        if (changed < size) {
          text[changed] = 'x';
        }
        words.insert(hash_text(text_of(text), seed));
      }
    }
  }
  EXPECT_EQ(words.size(), count);
}

TEST(HashTexts, AreSeparatedWhereTheirWordsCollide) {
  const std::string bytes = "abacb";
  const Rows ends{1, 2, 3, 4, 5};
  Rows rows{0, 0, 0, 1, 0};
  Rows firsts{0, 3, -1, -1, -1};
  EXPECT_EQ(cpu_separate_texts({ends.data(), text_of(bytes).bytes, bytes.size()}, rows,
                               firsts.data(), 2, kCallingThread),
            3);
  EXPECT_EQ(rows, Rows({0, 1, 0, 2, 1}));
  EXPECT_EQ(firsts, Rows({0, 1, 3, -1, -1}));
}

TEST(HashTexts, WithDamagedEndsAreEmpty) {
  const Rows ends{-1, 2, 1, 9};
  const std::string bytes = "abc";
  for (uint64_t i = 0; i < ends.size(); ++i) {
    EXPECT_EQ(text_at({ends.data(), text_of(bytes).bytes, bytes.size()}, i).size, 0);
  }
}

}  // namespace
}  // namespace pinion::hash
