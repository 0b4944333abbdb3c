// Converts elements between two of the driver interface's types, as PyTorch's CPU kernels do.
#pragma once

#include <pinion/driver.h>

#include <cstddef>
#include <cstdint>

#include "backend/drivers/cuda/kernel_parts.h"
#include "backend/embedding/elements.h"

namespace pinion::drivers::cuda {

using embedding::same_bits;

PINION_HOST_DEVICE inline uint16_t to_bfloat16(float number) {
  return embedding::narrow<embedding::BFloat16>(number).bits;
}

inline constexpr uint32_t kWidestAccess = sizeof(Bytes16);

// Adjacent elements, which are loaded and stored in as few accesses as there can be.
template <class T, uint32_t kCount>
struct alignas(sizeof(T) * kCount < kWidestAccess ? sizeof(T) * kCount : kWidestAccess) Pack {
  T elements[kCount];
};

template <class To, class From, uint32_t kCount, class Convert>
PINION_HOST_DEVICE Pack<To, kCount> converted(const Pack<From, kCount>& from, Convert convert) {
  Pack<To, kCount> to;
  for (uint32_t i = 0; i < kCount; ++i) {
    // NOLINTNEXTLINE(bugprone-signed-char-misuse): int8 is a number here.
    to.elements[i] = static_cast<To>(convert(from.elements[i]));
  }
  return to;
}

template <class To, class Number, uint32_t kCount, class Convert>
PINION_HOST_DEVICE void store_pack(std::byte* to, const Pack<Number, kCount>& numbers,
                                   Convert convert) {
  at<Pack<To, kCount>>(to) = converted<To>(numbers, convert);
}

// `Number` is int64_t, float or double, each of which represents the narrower types of its kind
// exactly.
template <class Number, uint32_t kCount>
PINION_HOST_DEVICE void store_as(std::byte* to, PinionType type,
                                 const Pack<Number, kCount>& numbers) {
  const auto integer = [](Number number) { return static_cast<int64_t>(number); };
  const auto single = [](Number number) { return static_cast<float>(number); };
  switch (type) {
    case PINION_TYPE_BOOL:
      return store_pack<uint8_t>(to, numbers, [](Number number) { return number != 0; });
    case PINION_TYPE_UINT8:
    case PINION_TYPE_INT8:
      return store_pack<uint8_t>(to, numbers, integer);
    case PINION_TYPE_INT16:
      return store_pack<int16_t>(to, numbers, integer);
    case PINION_TYPE_INT32:
      return store_pack<int32_t>(to, numbers, integer);
    case PINION_TYPE_INT64:
      return store_pack<int64_t>(to, numbers, integer);
    case PINION_TYPE_FLOAT16:
      return store_pack<uint16_t>(to, numbers, [](Number number) {
        return same_bits<uint16_t>(static_cast<Half>(static_cast<float>(number)));
      });
    case PINION_TYPE_BFLOAT16:
      return store_pack<uint16_t>(
          to, numbers, [](Number number) { return to_bfloat16(static_cast<float>(number)); });
    case PINION_TYPE_FLOAT32:
      return store_pack<float>(to, numbers, single);
    default:
      return store_pack<double>(to, numbers, [](Number number) { return number; });
  }
}

template <class Number, class From, uint32_t kCount>
PINION_HOST_DEVICE Pack<Number, kCount> load_pack(const std::byte* from) {
  const Pack<From, kCount> loaded = at<Pack<From, kCount>>(from);
  return converted<Number>(loaded, [](From element) { return element; });
}

template <uint32_t kCount>
PINION_HOST_DEVICE Pack<int64_t, kCount> load_integers(const std::byte* from, PinionType type) {
  switch (type) {
    case PINION_TYPE_BOOL:
      return converted<int64_t>(load_pack<uint8_t, uint8_t, kCount>(from),
                                [](uint8_t element) { return element != 0; });
    case PINION_TYPE_UINT8:
      return load_pack<int64_t, uint8_t, kCount>(from);
    case PINION_TYPE_INT8:
      return load_pack<int64_t, int8_t, kCount>(from);
    case PINION_TYPE_INT16:
      return load_pack<int64_t, int16_t, kCount>(from);
    case PINION_TYPE_INT32:
      return load_pack<int64_t, int32_t, kCount>(from);
    default:
      return load_pack<int64_t, int64_t, kCount>(from);
  }
}

template <uint32_t kCount>
PINION_HOST_DEVICE Pack<float, kCount> load_floats(const std::byte* from, PinionType type) {
  if (type == PINION_TYPE_FLOAT32) {
    return load_pack<float, float, kCount>(from);
  }
  return converted<float>(load_pack<uint16_t, uint16_t, kCount>(from), [type](uint16_t bits) {
    return type == PINION_TYPE_FLOAT16 ? static_cast<float>(same_bits<Half>(bits))
                                       : same_bits<float>(uint32_t{bits} << 16U);
  });
}

// Converts `kCount` adjacent elements. Both addresses are aligned as a Pack of them is.
template <uint32_t kCount>
PINION_HOST_DEVICE void convert(std::byte* to, PinionType to_type, const std::byte* from,
                                PinionType from_type) {
  if (from_type <= PINION_TYPE_INT64) {
    store_as(to, to_type, load_integers<kCount>(from, from_type));
  } else if (from_type == PINION_TYPE_FLOAT64) {
    store_as(to, to_type, load_pack<double, double, kCount>(from));
  } else {
    store_as(to, to_type, load_floats<kCount>(from, from_type));
  }
}

}  // namespace pinion::drivers::cuda
