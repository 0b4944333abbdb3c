// The reader through its C interface, without LibTorch, so that the sanitizers run it too.
#include <gtest/gtest.h>
#include <pinion/serving.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <filesystem>
#include <fstream>
#include <memory>
#include <random>
#include <thread>

#include "backend/files/header.h"
#include "backend/keys/words.h"
#include "backend/serving/folder.h"
#include "tests/cpp/scratch_folder.h"

namespace pinion::serving {
namespace {

namespace fs = std::filesystem;

using ReaderHandle = std::unique_ptr<PinionReader, decltype(&pinion_reader_free)>;
using SnapshotHandle = std::unique_ptr<PinionSnapshot, decltype(&pinion_snapshot_free)>;

ReaderHandle reader_of(const fs::path& path) {
  PinionReader* reader = nullptr;
  (void)pinion_reader_open(path.c_str(), &reader);
  return {reader, pinion_reader_free};
}

SnapshotHandle snapshot_of(const ReaderHandle& reader) {
  PinionSnapshot* snapshot = nullptr;
  EXPECT_EQ(pinion_reader_snapshot(reader.get(), &snapshot), PINION_OK);
  return {snapshot, pinion_snapshot_free};
}

// A file that can be changed, and is then written with the right checksums.
struct EditedFile {
  explicit EditedFile(const fs::path& path) {
    std::ifstream file(path, std::ios::binary);
    data.assign(std::istreambuf_iterator<char>(file), {});
    header = safetensors::parse(data);
    data.erase(0, header.bytes);
  }

  void write(const fs::path& path, uint64_t aligned = 0) {
    header.data_checksum = safetensors::combined(std::array{safetensors::checksum(data)});
    const fs::path draft = path.parent_path() / "draft";
    std::ofstream(draft, std::ios::binary) << safetensors::encode(header, aligned) << data;
    fs::rename(draft, path);
  }

  safetensors::Header header;
  std::string data;
};

// The history of these is in test_published_files.py. The row of the id n is n, 2n, 3n and so on.
std::vector<fs::path> fixture_files(const char* name) {
  std::vector<fs::path> files(fs::directory_iterator(fs::path(FIXTURES) / "published_1" / name),
                              {});
  std::ranges::sort(files);
  return files;
}

fs::path plain_folder() {
  return fixture_files("plain")[0].parent_path();
}

bool says(PinionStatus status, const std::string& words) {
  const std::string message = pinion_serving_last_error();
  EXPECT_NE(message.find(words), std::string::npos) << message;
  return status == PINION_INVALID_ARGUMENT;
}

TEST(Serving, DescribesFindsCopiesAndPools) {
  const SnapshotHandle own = snapshot_of(reader_of(plain_folder()));  // it outlives its reader
  const PinionSnapshot* tables = own.get();
  EXPECT_EQ(pinion_snapshot_version(tables), 3);
  EXPECT_STREQ(pinion_snapshot_name(tables, 1), "words");
  EXPECT_EQ(pinion_snapshot_name(tables, 3), nullptr);
  std::array<size_t, 3> sizes{};
  std::array<const char*, 2> types{};
  ASSERT_EQ(pinion_snapshot_describe(tables, "numbers", sizes.data(), types.data(), &types[1],
                                     &sizes[1], &sizes[2]),
            PINION_OK);
  EXPECT_EQ(sizes, (std::array<size_t, 3>{40, 3, 6}));
  EXPECT_EQ(std::string(types[0]) + types[1], "int64bfloat16");

  // Of the base, removed, of a delta, the padding, and back again.
  const std::array<int64_t, 5> ends{1, 2, 4, 5, 6};
  const PinionIds words{"str", "254173", ends.data(), ends.size()};
  std::array<float, 20> rows{};
  ASSERT_EQ(pinion_snapshot_lookup(tables, "words", &words, rows.data(), sizeof(rows)), PINION_OK);
  EXPECT_EQ((std::array{rows[0], rows[4], rows[9], rows[12], rows[19]}),
            (std::array<float, 5>{2, 0, 82, 0, 12}));
  const std::array<int64_t, 4> offsets{0, 4, 4, 5};
  const std::array<float, 5> weights{10, 1, 1, 1, -1};
  for (const auto& [bags, expected] :
       {std::pair(PinionBags{offsets.data(), 3, weights.data(), nullptr},
                  std::array<float, 3>{61, 0, -3}),
        std::pair(PinionBags{offsets.data(), 3, nullptr, "mean"},
                  std::array<float, 3>{21.5, 0, 3})}) {
    ASSERT_EQ(pinion_snapshot_pool(tables, "words", &words, &bags, rows.data(), 12 * sizeof(float)),
              PINION_OK);
    EXPECT_EQ((std::array{rows[0], rows[4], rows[8]}), expected);
  }

  const auto has = [&](const char* table, const char* type, const auto& id) {
    int64_t row = -2;
    const PinionIds ids{type, &id, nullptr, 1};
    EXPECT_EQ(pinion_snapshot_find(tables, table, &ids, &row), PINION_OK) << type;
    return row >= 0;
  };
  EXPECT_TRUE(has("numbers", "int8", int8_t{-7}) && has("numbers", "float32", -7.0F) &&
              has("numbers", "float16", uint16_t{0xC700}) &&
              has("numbers", "uint64", (uint64_t{1} << 50U) - 7) &&
              has("numbers", "complex64", std::array{-7.0F, -0.0F}) &&
              has("uuids", "uuid",
                  std::array<uint8_t, 16>{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 41}));
  EXPECT_FALSE(has("numbers", "uint8", uint8_t{249}) ||
               has("numbers", "uint64", static_cast<uint64_t>(-7)) ||
               has("numbers", "float64", -7.5) ||
               has("numbers", "complex64", std::array{-7.0F, 1.0F}));
}

TEST(Serving, RefusesBadArguments) {
  const SnapshotHandle own = snapshot_of(reader_of(plain_folder()));
  const std::array<int64_t, 2> ends{1, 0};
  alignas(float) std::array<char, 20> out{};
  const auto look_up = [&](const char* table, PinionIds ids, size_t bytes = 16,
                           size_t skipped = 0) {
    return pinion_snapshot_lookup(own.get(), table, &ids, out.data() + skipped, bytes);
  };
  const PinionIds one{"str", "1", ends.data(), 1};
  EXPECT_TRUE(says(look_up("nouns", one), "version 3 has 'numbers', 'words', 'uuids'"));
  EXPECT_TRUE(says(look_up(nullptr, one), "`table` must not be NULL"));
  EXPECT_TRUE(says(look_up("numbers", one), "table of numbers with strings"));
  EXPECT_TRUE(says(look_up("words", one, 12), "`out` has 12 bytes"));
  EXPECT_TRUE(says(look_up("words", one, 16, 1), "aligned"));
  EXPECT_TRUE(says(look_up("words", {"str", "1", ends.data(), 2}), "in order"));
  EXPECT_TRUE(says(look_up("words", {"str", "1", nullptr, 1}), "`ends` must not be NULL"));
  EXPECT_TRUE(says(look_up("words", {"text", "1", nullptr, 1}), "'text' is unknown"));
  EXPECT_TRUE(
      says(look_up("words", {"str", "1", ends.data(), SIZE_MAX}), "at most 4294967295 ids"));
  EXPECT_EQ(look_up("words", {"str", nullptr, nullptr, 0}, 0), PINION_OK);
  const auto pool = [&](const char* table, PinionBags bags) {
    return pinion_snapshot_pool(own.get(), table, &one, &bags, out.data(), 16);
  };
  const std::array<int64_t, 2> offsets{0, 1};
  EXPECT_TRUE(says(pool("words", {ends.data(), 1, nullptr, nullptr}), "offsets must start with 0"));
  EXPECT_TRUE(says(pool("words", {offsets.data(), 1, out.data(), "mean"}), "need the mode 'sum'"));
  EXPECT_TRUE(
      says(pool("uuids", {offsets.data(), 1, nullptr, nullptr}), "NULL for a published bag"));
  EXPECT_EQ(reader_of("no such folder"), nullptr);
}

TEST(Serving, ConvertsWordsByValueOrNotAtAll) {
  using hash::WordType;
  const auto convert = [](const char* from, const char* to, uint64_t word) {
    return hash::convert(word, WordType::of(from, from), WordType::of(to, to));
  };
  const uint64_t top = uint64_t{1} << 63U;
  EXPECT_EQ(convert("float64", "uint64", hash::word_of(0x1p63)), top);
  EXPECT_EQ(convert("float64", "int64", hash::word_of(-0x1p63)), top);
  EXPECT_EQ(convert("int64", "complex64", 3), hash::word_of(3, 0));
  EXPECT_EQ(convert("complex64", "float64", hash::word_of(-NAN, 0)), hash::word_of(NAN));
  EXPECT_EQ(convert("timedelta64[m]", "timedelta64[ms]", -2), -120'000);
  EXPECT_EQ(convert("timedelta64[ms]", "timedelta64[m]", -120'000), -2);
  EXPECT_FALSE(convert("float64", "int64", hash::word_of(0x1p63)) ||
               convert("float64", "uint64", hash::word_of(0x1p64)) ||
               convert("float64", "int64", hash::word_of(NAN)) ||
               convert("int64", "float64", (top >> 10U) + 1) ||
               convert("float64", "complex64", hash::word_of(0.1)) ||
               convert("uint64", "int64", top) ||
               convert("datetime64[ms]", "datetime64[s]", 1500) ||
               convert("datetime64[W]", "datetime64[as]", 1));
}

TEST(Serving, EachSnapshotHasOneVersionWhileTwoThreadsRefresh) {
  constexpr int64_t kVersions = 120;
  const ScratchFolder folder;
  const std::vector<fs::path> files = fixture_files("plain");
  fs::copy(files[0], folder / "");
  const ReaderHandle reader = reader_of(folder / "");
  std::atomic<int64_t> reached = 0;
  std::atomic<int> faults = 0;
  const auto refresh = [&] {
    for (int64_t version = 0; reached < kVersions; std::this_thread::yield()) {
      const int64_t before = version;
      faults +=
          pinion_reader_refresh(reader.get(), &version, nullptr) != PINION_OK || version < before
              ? 1
              : 0;
      version == kVersions ? void(reached = version) : void();
    }
  };
  // A base lacks the ids 40 and 41. The fixture's deltas each have one of them, and so take turns.
  const auto serve = [&] {
    const std::array<int64_t, 2> ends{2, 4};
    const PinionIds ids{"str", "4041", ends.data(), 2};
    while (reached < kVersions) {
      const SnapshotHandle tables = snapshot_of(reader);
      std::array<float, 8> rows{};
      const int64_t place = (pinion_snapshot_version(tables.get()) - 1) % 10;
      faults += pinion_snapshot_lookup(tables.get(), "words", &ids, rows.data(), sizeof(rows)) !=
                            PINION_OK ||
                        rows[0] != (place % 2 == 1 ? 40 : 0) || rows[4] != (place > 1 ? 41 : 0)
                    ? 1
                    : 0;
      std::this_thread::yield();
    }
  };
  {
    const std::jthread threads[]{std::jthread(refresh), std::jthread(refresh), std::jthread(serve),
                                 std::jthread(serve)};
    for (int64_t version = 2; version <= kVersions; ++version) {
      const int64_t place = (version - 1) % 10;
      EditedFile file(files[place == 0 ? 0 : 2 - (place % 2)]);
      file.header.metadata["version"] = std::to_string(version);
      file.write(folder / FileName{version, place == 0, 0, 1}.text().c_str());
      place == 0 ? remove_before(folder / "", version) : void();
    }
  }
  EXPECT_EQ(faults, 0);
}

void mutate(EditedFile& file, std::mt19937_64& random) {
  const auto pick = [&](auto& range) -> auto& {
    return *std::next(range.begin(), random() % range.size());
  };
  static const std::vector<std::string> kTexts{"",          "0",
                                               "1",         "2",
                                               "4",         "8",
                                               "-1",        "4097",
                                               "2,2",       "9223372036854775807",
                                               "str",       "uuid",
                                               "number",    "datetime64[s]",
                                               "float64",   "float16",
                                               "complex64", "int8",
                                               "int64",     "uint64",
                                               "mean",      "U8",
                                               "I64",       "F32"};
  static const std::vector<int64_t> kSizes{0, 1, 2, 3, 4, 8, 40, INT64_MAX, 0x100000000};
  safetensors::Entry& entry = pick(file.header.entries);
  switch (random() % 8) {
    case 0:
    case 1:
      pick(file.header.metadata).second = pick(kTexts);
      break;
    case 2:
      std::swap(entry.name, pick(file.header.entries).name);
      break;
    case 3:
      entry.dtype = pick(kTexts);
      break;
    case 4:
      random() % 2 == 0 ? void(pick(entry.shape) = pick(kSizes)) : entry.shape.push_back(1);
      break;
    case 5:
      std::swap(pick(entry.shape), pick(entry.shape));
      break;
    default:  // the start of a tensor matters most
      for (uint64_t i = random() % 30; entry.end > entry.begin && i-- > 0;) {
        const uint64_t reach =
            std::min<uint64_t>(entry.end - entry.begin, random() % 2 == 0 ? 64 : SIZE_MAX);
        file.data[entry.begin + (random() % reach)] =
            static_cast<char>(random() % 2 == 0 ? 0xFF : random());
      }
  }
}

// Returns the number of lookups that succeeded.
int use_every_table(const PinionSnapshot* tables) {
  const std::vector<int64_t> numbers{-7, 1, 2, 4, 5, 6};
  const std::vector<int64_t> offsets{0, 1, 3};
  int served = 0;
  for (size_t i = 0; const char* name = pinion_snapshot_name(tables, i); ++i) {
    size_t bytes = 0;
    const char* type = nullptr;
    EXPECT_EQ(pinion_snapshot_describe(tables, name, nullptr, &type, nullptr, nullptr, &bytes),
              PINION_OK);
    const bool is_text = type == std::string("str");
    const PinionIds ids{type, is_text ? "2341" : static_cast<const void*>(numbers.data()),
                        &numbers[1], 3};
    const PinionBags bags{offsets.data(), 2, nullptr, "mean"};
    std::vector<std::byte> out(3 * std::min<size_t>(bytes, 4096));
    served +=
        pinion_snapshot_lookup(tables, name, &ids, out.data(), out.size()) == PINION_OK ? 1 : 0;
    (void)pinion_snapshot_pool(tables, name, &ids, &bags, out.data(), out.size() / 3 * 2);
  }
  return served;
}

// Run it longer with --gtest_repeat and --gtest_shuffle, which change the seed.
TEST(Serving, AMutatedFileWithRightChecksumsIsRefusedOrServedWithinBounds) {
  std::mt19937_64 random(GTEST_FLAG_GET(shuffle) ? testing::UnitTest::GetInstance()->random_seed()
                                                 : 0);
  const fs::path saved = fs::path(FIXTURES) / "files_1";
  const std::array<std::vector<fs::path>, 4> sources{fixture_files("plain"), fixture_files("8"),
                                                     std::vector{saved / "quantized.safetensors"},
                                                     std::vector{saved / "tensor.safetensors"}};
  int opened = 0;
  int served = 0;
  for (const std::vector<fs::path>& files : sources) {
    const ScratchFolder folder;
    const bool is_saved = files.size() == 1;
    std::ranges::for_each(files, [&](const fs::path& file) { fs::copy(file, folder / ""); });
    for (int round = 0; round < (is_saved ? 100 : 300); ++round) {
      const fs::path& source = files[random() % files.size()];
      const fs::path target = folder / source.filename().c_str();
      EditedFile file(source);
      for (uint64_t edits = 1 + (random() % 2); edits > 0; --edits) {
        mutate(file, random);
      }
      file.write(target, is_saved ? file.header.entries[1].begin : 0);
      if (const ReaderHandle reader = reader_of(is_saved ? target : folder / "")) {
        ++opened;
        served += use_every_table(snapshot_of(reader).get());
      }
      fs::copy(source, target, fs::copy_options::overwrite_existing);
    }
  }
  EXPECT_TRUE(opened > 200 && opened < 750 && served > 500) << opened << " " << served;
}

}  // namespace
}  // namespace pinion::serving
