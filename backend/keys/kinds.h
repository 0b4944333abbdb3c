// What a table's keys stand for, beyond the numbers or strings of bytes that it stores.
//
// A kind is "number", "str", "bytes", "uuid", or a time with its unit, such as "datetime64[ns]" or
// "timedelta64[s]". Saved files hold these names. A category is a kind without its unit. Keys of
// different categories are never equal.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "backend/runtime/internal_api.h"

namespace pinion::hash {

inline constexpr const char* kNumberKind = "number";
inline constexpr const char* kStrKind = "str";
inline constexpr const char* kBytesKind = "bytes";
inline constexpr const char* kUuidKind = "uuid";
inline constexpr int64_t kUuidBytes = 16;

inline std::string category_of(std::string_view kind) {
  return std::string(kind.substr(0, kind.find('[')));
}

using Attoseconds = __int128_t;

// The length of one tick, or 0 if the kind is not a time.
PINION_INTERNAL Attoseconds time_unit(std::string_view kind);
PINION_INTERNAL bool is_kind(std::string_view kind);
PINION_INTERNAL bool is_time_kind(std::string_view kind);
PINION_INTERNAL bool is_text_kind(std::string_view kind);
// A plural noun for messages, such as "timestamps".
PINION_INTERNAL std::string describe_category(const std::string& category);

}  // namespace pinion::hash
