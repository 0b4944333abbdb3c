#include "ops/hash/key_types.h"

#include <algorithm>
#include <array>
#include <bit>
#include <span>
#include <string>

#include "ops/files/dtype_names.h"
#include "ops/hash/texts.h"

namespace pinion::hash {
namespace {

using Bytes = std::span<const uint8_t>;

// Surrogates pass, as Python's strings may hold them.
bool is_utf8(Bytes text) {
  constexpr std::array<uint32_t, 5> kLeast{0, 0, 0x80, 0x800, 0x10000};  // by length
  while (!text.empty()) {
    const auto length = static_cast<size_t>(std::countl_one(text[0]));
    if (length == 1 || length >= kLeast.size() || length > text.size()) {
      return false;
    }
    uint32_t point = text[0] & (0x7FU >> length);
    for (size_t i = 1; i < length; ++i) {
      if (std::countl_one(text[i]) != 1) {
        return false;
      }
      point = point << 6U | (text[i] & 0x3FU);
    }
    if (point < kLeast[length] || point > 0x10FFFF) {
      return false;
    }
    text = text.subspan(std::max<size_t>(length, 1));
  }
  return true;
}

template <class Fits>
void check_each(const Keys& keys, const char* meaning, const Fits& fits) {
  const Keys checked = checked_texts(keys);
  const PinionHashText texts = as_texts(checked);
  for (int64_t i = 0; i < checked.count(); ++i) {
    const Text key = text_at(texts, i);
    TORCH_CHECK_VALUE(fits(Bytes(key.bytes, key.size)), "the key ", keys.describe(i), " is not ",
                      meaning, "; the kind 'bytes' takes any string");
  }
}

}  // namespace

std::string KeyType::name() const {
  return kind == kNumberKind ? "torch." + name_of(dtype) : kind;
}

void check_kind(const Keys& keys, std::string_view kind) {
  const bool is_time = is_time_kind(kind);
  TORCH_CHECK_VALUE(is_kind(kind), "the kind of key '", kind,
                    "' is unknown. The kinds are 'number', 'str', 'bytes', 'uuid', and times "
                    "such as 'datetime64[ns]'");
  TORCH_CHECK_VALUE(keys.text.has_value() == is_text_kind(kind) &&
                        (!is_time || keys.items.scalar_type() == at::kLong),
                    "keys of the kind '", kind, "' cannot be ",
                    keys.text ? "strings" : c10::toString(keys.items.scalar_type()));
  if (kind == kStrKind) {
    check_each(keys, "UTF-8", is_utf8);
  } else if (kind == kUuidKind) {
    check_each(keys, "the 16 bytes of a UUID", [](Bytes key) { return key.size() == kUuidBytes; });
  } else if (is_time) {
    TORCH_CHECK_VALUE(!keys.items.cpu().eq(INT64_MIN).any().item<bool>(),
                      "a key is the least int64, which stands for no time (NaT)");
  }
}

}  // namespace pinion::hash
