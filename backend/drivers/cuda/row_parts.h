// What the embedding kernels share. Neighbouring threads take neighbouring columns of a row, so
// that their accesses coalesce, and no kernel uses atomics, so that results repeat.
#pragma once

#include <pinion/embedding_extension.h>

#include "backend/drivers/cuda/kernel_parts.h"
#include "backend/embedding/rules.h"

namespace pinion::drivers::cuda {

using embedding::kChunk;
using embedding::narrow;
using embedding::widen;

inline constexpr uint32_t kWide = 4;

// One thread's columns of a row: kWide, if they can be one access.
template <class Element, uint32_t kCount = kWide>
struct alignas(sizeof(Element) * kCount) Columns {
  Element elements[kCount];
};

// Numbers the threads of each row from a power of two, which spares each of them a division.
struct RowThreads {
  explicit RowThreads(uint64_t count = 0) : used(count) {
    while ((uint64_t{1} << shift) < count) {
      ++shift;
    }
  }

  [[nodiscard]] uint64_t items(uint64_t rows) const { return rows << shift; }
  [[nodiscard]] PINION_HOST_DEVICE uint64_t row_of(uint64_t item) const { return item >> shift; }
  [[nodiscard]] PINION_HOST_DEVICE uint64_t thread_of(uint64_t item) const {
    return item - (row_of(item) << shift);
  }

  uint64_t used;
  uint32_t shift = 0;
};

// How many rows a thread loads before it adds the first, so that their latencies overlap. Each
// costs registers, which a kernel with few, long sums can spare.
inline constexpr uint32_t kFewInFlight = 4;
inline constexpr uint32_t kManyInFlight = 16;

struct Addend {
  int64_t row;  // negative if there is none
  float factor;
  bool may_be_followed;
};

// Adds factor * load(row) of addend(0), addend(1), ... in order. A thread stalls at a branch on a
// loaded value, so addend() should load from some valid address whatever it is given.
template <uint32_t kInFlight, uint32_t kCount, class AddendAt, class Load>
PINION_HOST_DEVICE Columns<float, kCount> sum_rows(const AddendAt& addend, const Load& load) {
  Columns<float, kCount> sums{};
  Addend addends[kInFlight];
  uint64_t first = 0;
  do {
    decltype(load(0)) rows[kInFlight] = {};
    PINION_UNROLL
    for (Addend& each : addends) {
      each = addend(first++);
    }
    PINION_UNROLL
    for (uint32_t k = 0; k < kInFlight; ++k) {
      addends[k].row >= 0 ? void(rows[k] = load(addends[k].row)) : void(addends[k].factor = 0);
    }
    PINION_UNROLL
    for (uint32_t k = 0; k < kInFlight; ++k) {
      for (uint32_t i = 0; i < kCount; ++i) {
        sums.elements[i] += addends[k].factor * widen(rows[k].elements[i]);
      }
    }
  } while (addends[kInFlight - 1].may_be_followed);
  return sums;
}

// The first of the numbers in [begin, end) for which is_before() is false, or else `end`.
template <class IsBefore>
PINION_HOST_DEVICE uint64_t partition_point(uint64_t begin, uint64_t end,
                                            const IsBefore& is_before) {
  while (begin < end) {
    const uint64_t middle = (begin + end) / 2;
    is_before(middle) ? begin = middle + 1 : end = middle;
  }
  return begin;
}

template <class Body>
PinionStatus for_element(int32_t device, PinionStream* stream, PinionType type, const Body& body) {
  return on_stream(device, stream, [&](cudaStream_t queue) {
    if (!embedding::with_element(type, [&](auto element) { body(queue, element); })) {
      throw Failure(PINION_UNSUPPORTED, "no embedding kernel takes this type");
    }
  });
}

}  // namespace pinion::drivers::cuda
