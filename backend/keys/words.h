// Keys as 64-bit words, one at a time. ops/hash/numbers.h makes the same words with PyTorch's
// operators, so that keys on a device stay there.
#pragma once

#include <pinion/hash_extension.h>

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "backend/keys/kinds.h"

namespace pinion::hash {

// What a word stands for. There is one pattern for zero, and one for NaN.
struct WordType {
  enum class Number : uint8_t { kInt64, kUInt64, kFloat64, kComplex64 };

  // For a table's kind and dtype of keys.
  PINION_INTERNAL static WordType of(std::string_view kind, std::string_view dtype);

  Number number = Number::kInt64;
  Attoseconds unit = 0;  // of ticks

  bool operator==(const WordType&) const = default;
};

uint64_t word_of(double number);
uint64_t word_of(float real, float imaginary);

// The word for the same value, if the other type has one. Both or neither are times.
std::optional<uint64_t> convert(uint64_t word, WordType from, WordType to);

// Replaces each word by one that depends only on its value. New rows and checksums depend on these.
PINION_INTERNAL void to_value_words(std::span<uint64_t> words, WordType type);

// Which of so many ranks owns each key. That depends only on the key's value, and not on its dtype
// or time unit, or on a table's seed. `keys` are the words, unless there are `texts`.
PINION_INTERNAL void find_owners(const uint64_t* keys, WordType type, const PinionHashText& texts,
                                 uint64_t ranks, std::span<int64_t> owners);

}  // namespace pinion::hash
