// What the kernels share. A kernel is a struct that does one item of work when it is called.
// Threads meet only as launch_warps() arranges, so the same source runs on CPU threads too.
#pragma once

#include <launch_kernel.h>

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "backend/drivers/cuda/calls.h"
#include "backend/hash/layout.h"

namespace pinion::drivers::cuda {

template <class Kernel>
void launch(cudaStream_t stream, uint64_t count, const Kernel& kernel) {
  if (count > 0) {
    check(launch_kernel(stream, count, kernel), "launching a kernel");
  }
}

struct alignas(16) Bytes16 {
  uint64_t low;
  uint64_t high;
};

inline uint64_t bits_of(const void* address) {
  return reinterpret_cast<uintptr_t>(address);
}

// The widest access, of up to 16 bytes, for addresses and sizes whose bits are all in `bits`.
inline uint32_t widest_unit(uint64_t bits) {
  bits |= sizeof(Bytes16);
  return static_cast<uint32_t>(bits & -bits);
}

template <class T>
PINION_HOST_DEVICE const T& at(const std::byte* address) {
  return *reinterpret_cast<const T*>(address);
}

template <class T>
PINION_HOST_DEVICE T& at(std::byte* address) {
  return *reinterpret_cast<T*>(address);
}

// The first `unit` bytes of the result.
PINION_HOST_DEVICE inline Bytes16 load_unit(const std::byte* from, uint32_t unit) {
  switch (unit) {
    case 1:
      return {at<uint8_t>(from), 0};
    case 2:
      return {at<uint16_t>(from), 0};
    case 4:
      return {at<uint32_t>(from), 0};
    case 8:
      return {at<uint64_t>(from), 0};
    default:
      return at<Bytes16>(from);
  }
}

PINION_HOST_DEVICE inline void store_unit(std::byte* to, Bytes16 value, uint32_t unit) {
  switch (unit) {
    case 1:
      at<uint8_t>(to) = static_cast<uint8_t>(value.low);
      break;
    case 2:
      at<uint16_t>(to) = static_cast<uint16_t>(value.low);
      break;
    case 4:
      at<uint32_t>(to) = static_cast<uint32_t>(value.low);
      break;
    case 8:
      at<uint64_t>(to) = value.low;
      break;
    default:
      at<Bytes16>(to) = value;
  }
}

inline Bytes16 as_pattern(const uint8_t* bytes) {
  Bytes16 pattern{};
  std::memcpy(&pattern, bytes, sizeof(pattern));
  return pattern;
}

// The unit that starts `offset` bytes into a run of the pattern. It is aligned.
PINION_HOST_DEVICE inline Bytes16 pattern_at(Bytes16 pattern, uint64_t offset) {
  return {((offset & 8U) != 0 ? pattern.high : pattern.low) >> (8 * (offset & 7U)), pattern.high};
}

// Shares each row among up to a warp of neighbouring threads, so that their accesses coalesce.
struct RowLanes {
  RowLanes(uint64_t bytes, uint64_t address_bits)
      : row_bytes(bytes), unit(widest_unit(bytes | address_bits)) {
    while (shift < 5 && (uint64_t{unit} << shift) < bytes) {
      ++shift;
    }
  }

  [[nodiscard]] uint64_t items(uint64_t rows) const { return rows << shift; }
  [[nodiscard]] PINION_HOST_DEVICE uint64_t row_of(uint64_t item) const { return item >> shift; }
  [[nodiscard]] PINION_HOST_DEVICE uint64_t lane_of(uint64_t item) const {
    return item & ((1U << shift) - 1);
  }

  // Does this item's or lane's share of a row: from `from`, or if that is null from the pattern.
  PINION_HOST_DEVICE void write(uint64_t item, std::byte* to, const std::byte* from,
                                Bytes16 pattern = {}) const {
    for (uint64_t done = lane_of(item) * unit; done < row_bytes; done += unit << shift) {
      store_unit(to + done,
                 from != nullptr ? load_unit(from + done, unit) : pattern_at(pattern, done), unit);
    }
  }

  uint64_t row_bytes;
  uint32_t unit;
  uint32_t shift = 0;
};

}  // namespace pinion::drivers::cuda
