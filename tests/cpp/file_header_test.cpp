// The parser of safetensors headers, fuzzed. `make sanitize` runs this under ASan and UBSan too.
#include <gtest/gtest.h>

#include <array>
#include <cstring>
#include <iomanip>
#include <random>
#include <sstream>
#include <stdexcept>
#include <string>

#include "backend/files/header.h"

namespace {

namespace st = pinion::safetensors;

constexpr size_t kDataBytes = 24;

st::Header sample_header() {
  return {.metadata = {{"kind", "a \"quoted\" é"}},
          .entries = {{"keys", "I64", {2}, 0, 16}, {"values", "U8", {2, 4}, 16, kDataBytes}},
          .data_checksum = 0xFEDCBA9876543210};
}

std::string sample_json() {
  return st::encode(sample_header(), 16).substr(8);
}

// A file with a right length and checksum, so that the parser gets past those.
std::string file_with(const std::string& json) {
  std::string file = std::string(8, '\0') + json;
  const uint64_t length = json.size();
  std::memcpy(file.data(), &length, sizeof(length));
  const std::string before = R"("header_checksum":")";
  if (const size_t place = file.find(before); place < file.size() - before.size() - 16) {
    file.replace(place + before.size(), 16, 16, '0');
    std::ostringstream digits;
    digits << std::hex << std::setw(16) << std::setfill('0') << st::checksum(file);
    file.replace(place + before.size(), 16, digits.str());
  }
  return file + std::string(kDataBytes, 'x');
}

std::string fault_of(const std::string& file) {
  try {
    st::parse(file);
    return "";
  } catch (const std::invalid_argument& error) {
    return error.what();
  }
}

TEST(FileHeader, IsReadAsItWasWrittenAndAlignsTheData) {
  const st::Header header = st::parse(file_with(sample_json()));
  EXPECT_EQ(header.metadata, sample_header().metadata);
  EXPECT_EQ(header.entries, sample_header().entries);
  EXPECT_EQ(header.data_checksum, sample_header().data_checksum);
  EXPECT_EQ((header.bytes + 16) % 64, 0);
}

TEST(FileHeader, EveryFlippedBitAndEveryOtherLengthIsRefused) {
  const std::string file = file_with(sample_json());
  for (size_t bit = 0; bit < 8 * (file.size() - kDataBytes); ++bit) {
    std::string damaged = file;
    damaged[bit / 8] = static_cast<char>(static_cast<uint8_t>(file[bit / 8]) ^ (1U << (bit % 8)));
    EXPECT_NE(fault_of(damaged), "") << bit;
  }
  for (size_t size = 0; size < file.size() + 9; ++size) {
    EXPECT_EQ(fault_of((file + std::string(8, ' ')).substr(0, size)).empty(), size == file.size());
  }
}

TEST(FileHeader, IsRefusedPastItsLimits) {
  const auto with = [](const std::string& value) {
    return fault_of(file_with("{\"x\":" + value + "," + sample_json().substr(1)));
  };
  const std::string limits = "its header has more than 8 levels or 1048576 values";
  EXPECT_EQ(with(std::string(400'000, '[') + std::string(400'000, ']')), limits);
  std::string objects = "[";
  for (int i = 0; i < 600'000; ++i) {
    objects += "{},";
  }
  EXPECT_EQ(with(objects + "0]"), limits);
  EXPECT_EQ(with('"' + std::string(st::kMaxHeaderBytes, 'a') + '"'),
            "its header has more than 16 MiB");
}

TEST(FileHeader, AMutatedOneIsRefusedOrTilesTheData) {
  const std::array<std::string, 16> tokens{
      "-1", "0",  "8", "24",   "1e3", "1.5", "18446744073709551615", "9223372036854775807",
      "[]", "{}", ",", "null", "\"",  "\\u", std::string(1, '\0'),   "\xFF"};
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed)
  int accepted = 0;
  for (int round = 0; round < 10'000; ++round) {
    std::string json = sample_json();
    for (uint32_t edits = 1 + (random() % 3); edits > 0; --edits) {
      const std::string piece = random() % 2 == 0
                                    ? tokens[random() % tokens.size()]
                                    : json.substr(random() % json.size(), random() % 20);
      json.replace(random() % json.size(), random() % 4, piece);
    }
    if (const std::string file = file_with(json); fault_of(file).empty()) {
      const st::Header header = st::parse(file);
      uint64_t end = 0;
      for (const st::Entry& entry : header.entries) {
        ASSERT_TRUE(entry.begin == end && entry.end >= end) << json;
        end = entry.end;
      }
      ASSERT_EQ(header.bytes + end, file.size()) << json;
      ++accepted;
    }
  }
  EXPECT_GT(accepted, 100);
}

}  // namespace
