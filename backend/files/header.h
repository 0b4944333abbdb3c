// The header of a safetensors file, with Pinion's checksums.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "backend/runtime/internal_api.h"

namespace pinion::safetensors {

// Pinion's own headers have 3 levels, and under 2 KiB and 200 values for each table.
inline constexpr uint64_t kMaxHeaderBytes = uint64_t{16} << 20U;
inline constexpr int kMaxNesting = 8;
inline constexpr int kMaxValues = 1U << 20U;

// The data's checksum is a checksum of per-block checksums, so that threads can share the work.
// Blocks count from the start of the file, and leave out the header.
inline constexpr uint64_t kBlockBytes = uint64_t{4} << 20U;

struct Entry {
  std::string name;
  std::string dtype;
  std::vector<int64_t> shape;
  uint64_t begin = 0;  // in bytes, from the end of the header
  uint64_t end = 0;

  bool operator==(const Entry&) const = default;
};

struct Header {
  std::map<std::string, std::string> metadata;
  std::vector<Entry> entries;  // in the order of their data, which has no gaps
  uint64_t data_checksum = 0;
  uint64_t bytes = 0;  // the header's size in the file
};

// Returns the bytes that precede the data, padded so that the data offset `aligned` starts a cache
// line. Their number does not depend on the checksum. Throws as parse() does past the limits.
PINION_INTERNAL std::string encode(const Header& header, uint64_t aligned);

// Reads only the header's bytes. Throws std::invalid_argument, with a clause such as "it is cut
// short", unless the header is whole and its entries fill the rest of the file.
Header parse(std::string_view file);

PINION_INTERNAL uint64_t checksum(std::string_view bytes);
PINION_INTERNAL uint64_t combined(std::span<const uint64_t> checksums);

}  // namespace pinion::safetensors
