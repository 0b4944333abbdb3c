#include "backend/keys/words.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "backend/hash/text.h"

namespace pinion::hash {
namespace {

using Number = WordType::Number;

static_assert(std::numeric_limits<long double>::digits >= 64, "it must hold every word's value");

// Integer operations ignore flush-to-zero.
template <class Bits, class Float>
Bits canonical_bits(Float number) {
  using Limits = std::numeric_limits<Float>;
  const Bits size = std::bit_cast<Bits>(number) << 1U >> 1U;
  return size > std::bit_cast<Bits>(Limits::infinity()) ? std::bit_cast<Bits>(Limits::quiet_NaN())
         : size == 0                                    ? 0
                                                        : std::bit_cast<Bits>(number);
}

float half_of(uint64_t word, uint32_t shift) {
  return std::bit_cast<float>(static_cast<uint32_t>(word >> shift));
}

long double real_part(uint64_t word, Number number) {
  switch (number) {
    case Number::kInt64:
      return static_cast<int64_t>(word);
    case Number::kUInt64:
      return word;
    case Number::kFloat64:
      return std::bit_cast<double>(word);
    default:
      return half_of(word, 0);
  }
}

std::optional<uint64_t> convert_ticks(int64_t ticks, Attoseconds from, Attoseconds to) {
  const Attoseconds ratio = std::max(from, to) / std::min(from, to);
  if (from < to) {
    return ticks % ratio == 0 ? std::optional<uint64_t>(ticks / ratio) : std::nullopt;
  }
  const Attoseconds limit = INT64_MAX / ratio;
  return ticks >= -limit && ticks <= limit ? std::optional<uint64_t>(ticks * ratio) : std::nullopt;
}

uint64_t mixed(uint64_t word) {
  for (const uint64_t factor : {0x2545F4914F6CDD1DU, 0x5851F42D4C957F2DU}) {
    word = (word ^ (word >> 32U)) * factor;
  }
  return word;
}

// A whole number of up to 64 bits maps to its integer bits.
uint64_t whole_number_word(double number) {
  const uint64_t word = word_of(number);
  return convert(word, {Number::kFloat64}, {number < 0 ? Number::kInt64 : Number::kUInt64})
      .value_or(word);
}

// A time maps to whole nanoseconds, modulo 2^64.
uint64_t value_word(uint64_t word, WordType type) {
  constexpr Attoseconds kNanosecond = 1'000'000'000;
  if (type.unit >= kNanosecond) {
    return word * static_cast<uint64_t>(type.unit / kNanosecond);
  }
  if (type.unit > 0) {
    const auto ticks = static_cast<int64_t>(word);
    const auto each = static_cast<int64_t>(kNanosecond / type.unit);
    return (ticks / each) - (ticks % each < 0 ? 1 : 0);
  }
  if (type.number == Number::kComplex64) {
    return mixed(whole_number_word(half_of(word, 32))) + whole_number_word(half_of(word, 0));
  }
  return type.number == Number::kFloat64 ? whole_number_word(std::bit_cast<double>(word)) : word;
}

uint64_t value_word(Text text) {
  uint64_t sum = 0;
  for (uint64_t place = 0; place < text.size; ++place) {
    sum += mixed(place << 8U | text.bytes[place]);
  }
  return sum;
}

}  // namespace

WordType WordType::of(std::string_view kind, std::string_view dtype) {
  return {dtype.find("complex") != std::string_view::npos ? Number::kComplex64
          : dtype.find("float") != std::string_view::npos ? Number::kFloat64
          : dtype == "uint64"                             ? Number::kUInt64
                                                          : Number::kInt64,
          time_unit(kind)};
}

uint64_t word_of(double number) {
  return canonical_bits<uint64_t>(number);
}

uint64_t word_of(float real, float imaginary) {
  return uint64_t{canonical_bits<uint32_t>(imaginary)} << 32U | canonical_bits<uint32_t>(real);
}

std::optional<uint64_t> convert(uint64_t word, WordType from, WordType to) {
  if (from == to) {
    return word;
  }
  if (from.unit != 0) {
    return convert_ticks(static_cast<int64_t>(word), from.unit, to.unit);
  }
  if (from.number == Number::kComplex64 && word >> 32U != 0) {
    return std::nullopt;
  }
  const long double value = real_part(word, from.number);
  if (to.number == Number::kInt64 || to.number == Number::kUInt64) {
    const long double least = to.number == Number::kInt64 ? -0x1p63L : 0;
    if (value != std::trunc(value) || value < least || value >= least + 0x1p64L) {
      return std::nullopt;
    }
    return value < 0 ? static_cast<uint64_t>(static_cast<int64_t>(value))
                     : static_cast<uint64_t>(value);
  }
  const double rounded =
      to.number == Number::kFloat64 ? static_cast<double>(value) : static_cast<float>(value);
  if (rounded != value && !std::isnan(value)) {
    return std::nullopt;
  }
  return to.number == Number::kFloat64 ? word_of(rounded) : word_of(static_cast<float>(rounded), 0);
}

void to_value_words(std::span<uint64_t> words, WordType type) {
  std::ranges::transform(words, words.begin(),
                         [&](uint64_t word) { return value_word(word, type); });
}

void find_owners(const uint64_t* keys, WordType type, const PinionHashText& texts, uint64_t ranks,
                 std::span<int64_t> owners) {
  const auto each = [&](const auto& word_at) {
    for (uint64_t i = 0; i < owners.size(); ++i) {
      owners[i] = static_cast<int64_t>(((mixed(word_at(i)) >> 32U) * ranks) >> 32U);
    }
  };
  if (texts.ends != nullptr) {
    each([&](uint64_t i) { return value_word(text_at(texts, i)); });
  } else if (type == WordType()) {
    each([&](uint64_t i) { return keys[i]; });
  } else {
    each([&](uint64_t i) { return value_word(keys[i], type); });
  }
}

}  // namespace pinion::hash
