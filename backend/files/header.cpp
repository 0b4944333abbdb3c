#include "backend/files/header.h"

#define XXH_INLINE_ALL
#include <nlohmann/json.hpp>
#include <xxhash.h>

#include <algorithm>
#include <charconv>
#include <cstring>
#include <stdexcept>
#include <tuple>

#include "backend/files/errors.h"

namespace pinion::safetensors {
namespace {

using Json = nlohmann::json;

constexpr size_t kLengthBytes = sizeof(uint64_t);
constexpr size_t kDigits = 16;
constexpr const char* kMetadata = "__metadata__";
constexpr std::string_view kBeforeOwnChecksum = R"("header_checksum":")";

std::string hexadecimal(uint64_t number) {
  std::string digits(kDigits, '0');
  for (size_t i = kDigits; i-- > 0; number >>= 4U) {
    digits[i] = "0123456789abcdef"[number & 15U];
  }
  return digits;
}

// Sets the header's checksum, which is computed with the checksum's own digits set to zeros.
std::string sealed(std::string header) {
  const size_t found = header.find(kBeforeOwnChecksum, kLengthBytes);
  require(found != std::string::npos, "it was not written by Pinion's save_file() or Publisher");
  const size_t place = found + kBeforeOwnChecksum.size();
  header.replace(place, kDigits, hexadecimal(0));
  return header.replace(place, kDigits, hexadecimal(checksum(header)));
}

// A first pass over the text. The parser's own filter would take quadratic time.
struct Limits {
  int depth = 0;
  int values = 0;

  bool add(int levels = 0) {
    require((depth += levels) <= kMaxNesting && ++values <= kMaxValues, "its header has more than ",
            kMaxNesting, " levels or ", kMaxValues, " values");
    return true;
  }

  bool null() { return add(); }
  bool boolean(bool /*value*/) { return add(); }
  bool number_integer(int64_t /*value*/) { return add(); }
  bool number_unsigned(uint64_t /*value*/) { return add(); }
  bool number_float(double /*value*/, const std::string& /*text*/) { return add(); }
  bool string(const std::string& /*value*/) { return add(); }
  bool binary(const Json::binary_t& /*value*/) { return add(); }
  bool key(const std::string& /*name*/) { return add(); }
  bool start_object(size_t /*size*/) { return add(1); }
  bool end_object() { return add(-1); }
  bool start_array(size_t /*size*/) { return add(1); }
  bool end_array() { return add(-1); }
  static bool parse_error(size_t /*place*/, const std::string& /*token*/,
                          const Json::exception& /*error*/) {
    return false;  // the second pass reports it
  }
};

void check_limits(std::string_view text) {
  Limits limits;
  Json::sax_parse(text, &limits);
}

void check_length(uint64_t length) {
  require(length <= kMaxHeaderBytes, "its header has more than ", kMaxHeaderBytes >> 20U, " MiB");
}

void require_whole(bool condition) {
  if (!condition) {
    throw CutShort("it is cut short");
  }
}

std::vector<int64_t> counts(const Json& list) {
  const auto is_count = [](const Json& each) {
    return each.is_number_unsigned() && each.get<uint64_t>() <= INT64_MAX;
  };
  require(list.is_array() && std::all_of(list.begin(), list.end(), is_count),
          "a size or an offset in its header is not a whole number");
  return list.get<std::vector<int64_t>>();
}

Header from_json(const Json& json) {
  Header header;
  json.at(kMetadata).get_to(header.metadata);
  const std::string digits = json.at(kMetadata).at("data_checksum").get<std::string>();
  std::from_chars(digits.data(), digits.data() + digits.size(), header.data_checksum, 16);
  header.metadata.erase("data_checksum");
  header.metadata.erase("header_checksum");
  for (const auto& [name, entry] : json.items()) {
    if (name != kMetadata) {
      const std::vector<int64_t> offsets = counts(entry.at("data_offsets"));
      require(offsets.size() == 2 && offsets[0] <= offsets[1], "a tensor's offsets are no range");
      header.entries.push_back({.name = name,
                                .dtype = entry.at("dtype").get<std::string>(),
                                .shape = counts(entry.at("shape")),
                                .begin = static_cast<uint64_t>(offsets[0]),
                                .end = static_cast<uint64_t>(offsets[1])});
    }
  }
  std::ranges::sort(header.entries, {}, [](const Entry& entry) {
    return std::tie(entry.begin, entry.end, entry.name);
  });
  return header;
}

}  // namespace

std::string encode(const Header& header, uint64_t aligned) {
  Json json;
  json[kMetadata] = header.metadata;
  json[kMetadata]["data_checksum"] = hexadecimal(header.data_checksum);
  json[kMetadata]["header_checksum"] = hexadecimal(0);
  for (const Entry& entry : header.entries) {
    json[entry.name] = {
        {"dtype", entry.dtype}, {"shape", entry.shape}, {"data_offsets", {entry.begin, entry.end}}};
  }
  std::string bytes = std::string(kLengthBytes, '\0') + json.dump();
  bytes.append(-(bytes.size() + aligned) % 64, ' ');
  const uint64_t length = bytes.size() - kLengthBytes;
  check_length(length);
  check_limits(std::string_view(bytes).substr(kLengthBytes));
  std::memcpy(bytes.data(), &length, kLengthBytes);
  return sealed(std::move(bytes));
}

Header parse(std::string_view file) {
  require(!file.starts_with("PK\3\4"),
          "it is a zip file, as torch.save() writes; use torch.load()");
  require(file.size() > kLengthBytes && file[kLengthBytes] == '{', "it is not a safetensors file");
  uint64_t length = 0;
  std::memcpy(&length, file.data(), kLengthBytes);
  check_length(length);
  require_whole(length <= file.size() - kLengthBytes);
  const std::string bytes(file.substr(0, kLengthBytes + length));
  require(sealed(bytes) == bytes, "its header is damaged, or another program has rewritten it");

  Header header;
  try {
    check_limits(std::string_view(bytes).substr(kLengthBytes));
    header = from_json(Json::parse(std::string_view(bytes).substr(kLengthBytes)));
  } catch (const Json::exception& error) {
    throw std::invalid_argument("its header is not valid (JSON error " + std::to_string(error.id) +
                                ")");
  }
  header.bytes = bytes.size();
  uint64_t end = 0;
  for (const Entry& entry : header.entries) {
    require(entry.begin == end, "its tensors overlap, or have gaps between them");
    end = entry.end;
  }
  require_whole(end <= file.size() - header.bytes);
  require(end == file.size() - header.bytes, "it has bytes after its last tensor");
  return header;
}

uint64_t checksum(std::string_view bytes) {
  return XXH3_64bits(bytes.data(), bytes.size());
}

uint64_t combined(std::span<const uint64_t> checksums) {
  return XXH3_64bits(checksums.data(), checksums.size_bytes());
}

}  // namespace pinion::safetensors
