// The element types of a weight, for the CPU and for CUDA. The conversions have no branches, so
// that loops over them vectorise.
#pragma once

#include <pinion/driver.h>

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "backend/hash/layout.h"

namespace pinion::embedding {

struct Float16 {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

// The type of arithmetic, optimizer state and per-sample weights.
template <class Element>
using RealOf = std::conditional_t<std::is_same_v<Element, double>, double, float>;

template <class To, class From>
PINION_HOST_DEVICE To same_bits(From from) {
  To to;
  std::memcpy(static_cast<void*>(&to), &from, sizeof(to));
  return to;
}

template <class Element>
PINION_HOST_DEVICE RealOf<Element> widen(Element element) {
  if constexpr (std::is_same_v<Element, BFloat16>) {
    return same_bits<float>(uint32_t{element.bits} << 16U);
  } else if constexpr (std::is_same_v<Element, Float16>) {
    constexpr uint32_t kBiasGap = (127U - 15U) << 23U;
    const uint32_t bits = element.bits;
    const uint32_t exponent = bits & 0x7C00U;
    const uint32_t normal = ((bits & 0x7FFFU) << 13U) + kBiasGap;
    const auto subnormal = same_bits<uint32_t>(same_bits<float>(normal + (1U << 23U)) - 0x1p-14F);
    const uint32_t size = exponent == 0 ? subnormal : normal + (exponent == 0x7C00U ? kBiasGap : 0);
    return same_bits<float>(size | ((bits & 0x8000U) << 16U));
  } else {
    return element;
  }
}

// To nearest, ties to even.
template <class Element>
PINION_HOST_DEVICE Element narrow(RealOf<Element> number) {
  if constexpr (std::is_floating_point_v<Element>) {
    return number;
  } else {
    const auto bits = same_bits<uint32_t>(number);
    const uint32_t size = bits & 0x7FFFFFFFU;
    const bool is_nan = size > 0x7F800000U;
    if constexpr (std::is_same_v<Element, BFloat16>) {
      const uint32_t rounded = (bits + 0x7FFFU + ((bits >> 16U) & 1U)) >> 16U;
      return {static_cast<uint16_t>(is_nan ? 0x7FC0U : rounded)};
    } else {
      // The last place of 0.5 is that of a subnormal, so the addition does the rounding.
      const uint32_t subnormal = same_bits<uint32_t>(same_bits<float>(size) + 0.5F) - 0x3F000000U;
      const uint32_t normal = (size - (112U << 23U) + 0xFFFU + ((size >> 13U) & 1U)) >> 13U;
      const uint32_t finite = size < 0x38800000U ? subnormal : normal;
      const uint32_t other = is_nan ? 0x7E00U : 0x7C00U;
      return {
          static_cast<uint16_t>((size < 0x47800000U ? finite : other) | ((bits >> 16U) & 0x8000U))};
    }
  }
}

// Rounds away from zero with the probability of the dropped part. `noise` is uniformly random.
template <class Element>
PINION_HOST_DEVICE Element narrow_stochastically(float number, uint32_t noise) {
  constexpr bool kIsBrain = std::is_same_v<Element, BFloat16>;
  constexpr uint32_t kDropped = kIsBrain ? 16 : 13;
  const uint32_t sign = same_bits<uint32_t>(number) & 0x80000000U;
  const auto size = same_bits<float>(same_bits<uint32_t>(number) ^ sign);
  // A subnormal float16 has the last place of the least normal one.
  const float lift = !kIsBrain && size < 0x1p-14F ? 0x1p-14F : 0;
  const uint32_t noisy = same_bits<uint32_t>(size + lift) + (noise >> (32 - kDropped));
  const float rounded = same_bits<float>(noisy >> kDropped << kDropped) - lift;
  const bool is_nan = same_bits<uint32_t>(size) > 0x7F800000U;
  return narrow<Element>(is_nan ? number : same_bits<float>(same_bits<uint32_t>(rounded) | sign));
}

// Calls body(Element()) for a type that the extension takes. Returns false for any other.
template <class Body>
bool with_element(PinionType type, const Body& body) {
  switch (type) {
    case PINION_TYPE_FLOAT32:
      body(float());
      return true;
    case PINION_TYPE_FLOAT16:
      body(Float16());
      return true;
    case PINION_TYPE_BFLOAT16:
      body(BFloat16());
      return true;
    default:
      return false;
  }
}

}  // namespace pinion::embedding
