#include <ATen/ops/from_blob.h>
#include <gtest/gtest.h>
#include <pinion/c_api.h>
#include <pinion/pinning.h>

#include <array>
#include <map>
#include <memory>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "tests/cpp/scratch_folder.h"

namespace {

using Longs = std::vector<int64_t>;
using Table = std::unique_ptr<PinionTable, decltype(&pinion_table_free)>;

testing::AssertionResult refused(PinionStatus status, const std::string& text,
                                 PinionStatus expected = PINION_INVALID_ARGUMENT) {
  if (status == expected && std::string(pinion_last_error()).find(text) != std::string::npos) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "status " << status << ": " << pinion_last_error();
}

Table build(const Longs& keys, const char* value_type = nullptr, const void* values = nullptr,
            size_t width = 0) {
  PinionTable* table = nullptr;
  EXPECT_EQ(pinion_table_build("int64", keys.data(), nullptr, keys.size(), value_type, values,
                               width, &table),
            PINION_OK);
  return {table, pinion_table_free};
}

bool torch_sees_pinned(void* address) {
  return at::from_blob(address, {1}, at::kByte).is_pinned();
}

TEST(CApi, RegistersOnceAndChecksItsOptions) {
  const auto with = [](const char* name, const char* value) {
    const PinionOption option{name, value};
    return pinion_register(nullptr, &option, 1);
  };
  EXPECT_TRUE(refused(with("devices", "-1"), "devices must be an integer"));
  EXPECT_TRUE(refused(with("pinned_memory_limit", "1 GiB"), "not '1 GiB'"));
  EXPECT_TRUE(refused(with("strict_lock", "yes"), "'true' or 'false'"));
  EXPECT_TRUE(refused(with("devices", nullptr), "NULL"));
  EXPECT_EQ(pinion_register("host", nullptr, 0), PINION_OK);
  EXPECT_EQ(with("name", "pinion"), PINION_OK);
  EXPECT_TRUE(refused(with("devices", "2"), "already registered", PINION_ERROR));
}

TEST(CApi, PinnedMemoryLastsAsLongAsItsHandle) {
  ASSERT_EQ(pinion_register(nullptr, nullptr, 0), PINION_OK);
  const size_t before = pinion::pinned_stats().requested_bytes;
  std::vector<char> own(100);
  void* pooled = nullptr;
  std::array<PinionPinned*, 3> handles{};
  ASSERT_EQ(pinion_pinned_allocate(50, &pooled, handles.data()), PINION_OK);
  ASSERT_EQ(pinion_pinned_register(own.data(), own.size(), &handles[1]), PINION_OK);
  EXPECT_TRUE(torch_sees_pinned(pooled) && torch_sees_pinned(&own.back()));
  EXPECT_EQ(pinion_is_pinned(own.data()), 1);
  ASSERT_EQ(pinion_pinned_register(pooled, 50, &handles[2]), PINION_OK);  // changes nothing
  EXPECT_EQ(pinion::pinned_stats().requested_bytes, before + 150);

  EXPECT_TRUE(refused(pinion_pinned_allocate(size_t{1} << 60U, &pooled, &handles[2]), "pinned",
                      PINION_OUT_OF_MEMORY));
  EXPECT_TRUE(refused(pinion_pinned_allocate(SIZE_MAX, &pooled, &handles[2]), "address space"));
  EXPECT_TRUE(refused(pinion_pinned_register(own.data(), 0, &handles[2]), "empty"));
  EXPECT_TRUE(refused(pinion_pinned_register(nullptr, 1, &handles[2]), "`address`"));
  for (PinionPinned* handle : handles) {
    pinion_pinned_free(handle);
  }
  EXPECT_EQ(pinion_is_pinned(own.data()) + pinion_is_pinned(pooled) + pinion_is_pinned(nullptr), 0);
  EXPECT_EQ(pinion::pinned_stats().requested_bytes, before);
}

TEST(CApi, RandomTablesAgreeWithAMapBeforeAndAfterSaving) {
  const ScratchFolder folder;
  std::mt19937_64 random(0);
  for (size_t count = 0; count < 200; count += 1 + (count / 2)) {
    const size_t width = count % 4;
    std::map<int64_t, int64_t> model;
    Longs keys;
    Longs values;
    Longs query;
    while (keys.size() < count) {
      keys.push_back(static_cast<int64_t>(random()));
      model[keys.back()] = std::ssize(keys) - 1;
      values.insert(values.end(), width, keys.back());
      query.push_back(random() % 2 == 0 ? keys[random() % keys.size()] : keys.back() / 2);
    }
    Longs expected_rows;
    Longs expected_values;
    for (const int64_t key : query) {
      expected_rows.push_back(model.contains(key) ? model[key] : -1);
      expected_values.insert(expected_values.end(), width, model.contains(key) ? key : -1);
    }
    const Table built = build(keys, "int64", values.data(), width);
    values.assign(values.size(), 0);  // the table has a copy
    PinionTable* loaded = nullptr;
    ASSERT_EQ(pinion_table_save(built.get(), (folder / "t.pt").c_str()), PINION_OK);
    ASSERT_EQ(pinion_table_load((folder / "t.pt").c_str(), &loaded), PINION_OK);
    for (const PinionTable* table : {built.get(), loaded}) {
      Longs rows(count);
      EXPECT_EQ(pinion_table_find(table, "int64", query.data(), nullptr, count, rows.data()), 0);
      EXPECT_EQ(pinion_table_get(table, "int64", query.data(), nullptr, count, nullptr,
                                 values.data(), 8 * values.size()),
                PINION_OK);
      EXPECT_EQ(rows, expected_rows);
      EXPECT_EQ(values, expected_values);
    }
    pinion_table_free(loaded);
  }
}

TEST(CApi, NumbersCompareByValue) {
  const Table table = build({-1, 2});
  const uint64_t all_ones = UINT64_MAX;
  const float two = 2;
  int64_t row = 9;
  pinion_table_find(table.get(), "uint64", &all_ones, nullptr, 1, &row);
  EXPECT_EQ(row, -1);
  pinion_table_find(table.get(), "float32", &two, nullptr, 1, &row);
  EXPECT_EQ(row, 1);
}

TEST(CApi, UnsignedValuesNeedAFillForAMiss) {
  const uint8_t value = 7;
  const uint8_t fill = 200;
  const Table table = build({1}, "uint8", &value, 1);
  const Longs query{1, 2};
  std::array<uint8_t, 2> out{};
  const auto get = [&](const void* filler, size_t capacity) {
    return pinion_table_get(table.get(), "int64", query.data(), nullptr, 2, filler, &out, capacity);
  };
  EXPECT_TRUE(refused(get(nullptr, 2), "give a default"));
  EXPECT_TRUE(refused(get(&fill, 1), "need 2 bytes"));
  EXPECT_EQ(out[0], 0);
  EXPECT_EQ(get(&fill, 2), PINION_OK);
  EXPECT_EQ(out, (std::array{value, fill}));
}

TEST(CApi, BadArgumentsAreMessages) {
  const Longs twice{2, 2};
  const Longs backwards{2, 1};
  PinionTable* made = nullptr;
  const auto from = [&](const char* type, const void* keys, const int64_t* ends, size_t count) {
    return pinion_table_build(type, keys, ends, count, nullptr, nullptr, 0, &made);
  };
  EXPECT_TRUE(refused(from("int64", twice.data(), nullptr, 2), "2 is at positions 0 and 1"));
  EXPECT_TRUE(refused(from("int65", twice.data(), nullptr, 1), "'int65' is no type of key"));
  EXPECT_TRUE(refused(from("complex128", twice.data(), nullptr, 1), "at most 8"));
  EXPECT_TRUE(refused(from(nullptr, twice.data(), nullptr, 1), "`key_type`"));
  EXPECT_TRUE(refused(from("int64", nullptr, nullptr, 1), "`keys`"));
  EXPECT_TRUE(refused(from("int64", twice.data(), nullptr, SIZE_MAX), "address space"));
  EXPECT_TRUE(refused(from("int64", reinterpret_cast<const char*>(twice.data()) + 1, nullptr, 1),
                      "aligned"));
  EXPECT_TRUE(refused(from("str", "ab", nullptr, 1), "`ends`"));
  EXPECT_TRUE(refused(from("bytes", "ab", backwards.data(), 2), "in order"));
  EXPECT_TRUE(refused(from("str", "\xc0\x80", twice.data(), 1), "not UTF-8"));
  EXPECT_TRUE(refused(pinion_table_build("int8", "a", nullptr, 1, "real", "", 1, &made), "'real'"));
  EXPECT_TRUE(refused(pinion_table_load("absent.pt", &made), "absent.pt", PINION_ERROR));
  EXPECT_EQ(made, nullptr);

  const Table table = build({1});
  int64_t row = 0;
  EXPECT_TRUE(refused(pinion_table_find(table.get(), "datetime64[s]", &row, nullptr, 1, &row),
                      "table of int64 keys with datetime64[s]"));
  EXPECT_TRUE(refused(pinion_table_find(nullptr, "int64", &row, nullptr, 1, &row), "`table`"));
  EXPECT_TRUE(refused(pinion_table_get(table.get(), "int64", &row, nullptr, 1, nullptr, &row, 8),
                      "no values"));
  EXPECT_TRUE(refused(pinion_table_save(table.get(), nullptr), "`path`"));
  std::thread([] { EXPECT_STREQ(pinion_last_error(), ""); }).join();
}

template <class Make>
Table made_by(const Make& make) {
  PinionTable* table = nullptr;
  EXPECT_EQ(make(&table), PINION_OK) << pinion_last_error();
  return {table, pinion_table_free};
}

TEST(CApi, AMapGrowsOnTheDeviceAndComesBackFromAFile) {
  ASSERT_EQ(pinion_register(nullptr, nullptr, 0), PINION_OK);
  const ScratchFolder folder;
  const std::string path = folder / "map";
  const Table first = build({5});
  const Table map = made_by([&](auto* to) { return pinion_table_to(first.get(), "pinion", to); });
  const Longs keys{7, 5, 7, 9};
  Longs rows(keys.size());
  ASSERT_EQ(pinion_table_insert(map.get(), "int64", keys.data(), nullptr, 4, rows.data()),
            PINION_OK);
  EXPECT_EQ(rows, (Longs{1, 0, 1, 2}));
  std::array<uint8_t, 2> erased{};
  const Longs gone{5, 6};
  ASSERT_EQ(pinion_table_erase(map.get(), "int64", gone.data(), nullptr, 2, erased.data()),
            PINION_OK);
  EXPECT_EQ(erased, (std::array<uint8_t, 2>{1, 0}));
  ASSERT_EQ(pinion_table_save_file(map.get(), path.c_str()), PINION_OK);

  const Table loaded =
      made_by([&](auto* to) { return pinion_table_load_file(path.c_str(), 0, to); });
  ASSERT_EQ(pinion_table_insert(loaded.get(), "int64", &gone[1], nullptr, 1, nullptr), PINION_OK);
  const Longs query{5, 6, 7, 9};
  ASSERT_EQ(pinion_table_find(loaded.get(), "int64", query.data(), nullptr, 4, rows.data()),
            PINION_OK);
  EXPECT_EQ(rows, (Longs{-1, 3, 1, 2}));
  ASSERT_EQ(pinion_table_find(first.get(), "int64", query.data(), nullptr, 4, rows.data()),
            PINION_OK);
  EXPECT_EQ(rows, (Longs{0, -1, -1, -1}));

  PinionTable* none = nullptr;
  EXPECT_TRUE(refused(pinion_table_to(first.get(), "gpu", &none), "no device 'gpu'"));
  EXPECT_TRUE(refused(pinion_table_load(path.c_str(), &none), "cannot load"));
  EXPECT_TRUE(refused(pinion_table_quantize(first.get(), 8, &none), "no values"));
  EXPECT_EQ(none, nullptr);
}

TEST(CApi, QuantisedRowsAreServedFromAFileAndOnTheDevice) {
  ASSERT_EQ(pinion_register(nullptr, nullptr, 0), PINION_OK);
  const ScratchFolder folder;
  const std::string path = folder / "rows";
  const std::vector<float> values{0, 15, 7.2F, 1, 1, 1};
  const Table plain = build({4, 2}, "float32", values.data(), 3);
  const Table packed = made_by([&](auto* to) { return pinion_table_quantize(plain.get(), 4, to); });
  EXPECT_TRUE(refused(pinion_table_save(packed.get(), path.c_str()), "use save_file()"));
  ASSERT_EQ(pinion_table_save_file(packed.get(), path.c_str()), PINION_OK);
  const Table loaded =
      made_by([&](auto* to) { return pinion_table_load_file(path.c_str(), 1, to); });
  const Table moved =
      made_by([&](auto* to) { return pinion_table_to(loaded.get(), "pinion:0", to); });
  const Longs query{4, 3};
  for (PinionTable* table : {loaded.get(), moved.get()}) {
    std::vector<float> out(6);
    const float fill = -3;
    ASSERT_EQ(pinion_table_get(table, "int64", query.data(), nullptr, 2, &fill, out.data(), 24),
              PINION_OK);
    EXPECT_EQ(out, (std::vector<float>{0, 15, 7, -3, -3, -3}));
    EXPECT_TRUE(refused(pinion_table_insert(table, "int64", query.data(), nullptr, 2, nullptr),
                        "cannot change its keys"));
  }
}

}  // namespace
