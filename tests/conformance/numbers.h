// A model of the interface's types, from arithmetic alone: it shares no code with any driver.
#pragma once

#include <array>
#include <cstdint>
#include <limits>
#include <span>
#include <vector>

#include "tests/conformance/subject.h"

namespace pinion::conformance {

// Holds every value of every type exactly.
using Exact = long double;
static_assert(std::numeric_limits<Exact>::digits >= 64);

struct Format {
  PinionType type;
  const char* name;
  uint32_t bytes;
  int digits = 0;  // of a floating-point type's significand, with the hidden one

  [[nodiscard]] bool is_bool() const { return type == PINION_TYPE_BOOL; }
  [[nodiscard]] bool is_floating() const { return digits > 0; }

  [[nodiscard]] Exact value_of(uint64_t bits) const;
  // Whether C defines the cast of this floating-point value to this type.
  [[nodiscard]] bool can_take(Exact value) const;
  // Casts: integers are truncated and wrap round, and the others go to nearest, ties to even.
  [[nodiscard]] uint64_t bits_of(Exact value) const;
  [[nodiscard]] Exact rounded(Exact value) const { return value_of(bits_of(value)); }

  [[nodiscard]] uint64_t load(const Bytes& elements, size_t index) const;
  void store(Bytes& elements, size_t index, uint64_t bits) const;
  [[nodiscard]] Bytes elements(const std::vector<double>& values) const;
  [[nodiscard]] std::vector<double> values(const Bytes& elements) const;

  // The bits of the values at which casts from this type tend to go wrong.
  [[nodiscard]] std::vector<uint64_t> edges() const;
};

inline constexpr std::array<Format, 10> kFormats{{{PINION_TYPE_BOOL, "bool", 1},
                                                  {PINION_TYPE_UINT8, "uint8", 1},
                                                  {PINION_TYPE_INT8, "int8", 1},
                                                  {PINION_TYPE_INT16, "int16", 2},
                                                  {PINION_TYPE_INT32, "int32", 4},
                                                  {PINION_TYPE_INT64, "int64", 8},
                                                  {PINION_TYPE_FLOAT16, "float16", 2, 11},
                                                  {PINION_TYPE_BFLOAT16, "bfloat16", 2, 8},
                                                  {PINION_TYPE_FLOAT32, "float32", 4, 24},
                                                  {PINION_TYPE_FLOAT64, "float64", 8, 53}}};

constexpr const Format& format_of(PinionType type) {
  return kFormats.at(type - PINION_TYPE_BOOL);
}

inline constexpr const Format& kFloat = format_of(PINION_TYPE_FLOAT32);

}  // namespace pinion::conformance
