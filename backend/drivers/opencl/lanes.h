// How work-items share the rows that they copy or sum. lanes.cl is the kernels' side.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "kernel.h"

namespace pinion::drivers::opencl {

// Each row of `length` elements has 2^shift work-items, its lanes. On a GPU they interleave, so
// that their accesses coalesce. On a CPU each takes one contiguous piece.
struct Lanes {
  uint64_t length;
  uint64_t shift;

  [[nodiscard]] Grid grid(uint64_t rows) const { return items(rows << shift); }
};

inline Lanes lanes_for(const Device& device, uint64_t length) {
  constexpr uint64_t kCpuPiece = 512;
  constexpr uint64_t kGpuPiece = 4;
  constexpr uint64_t kNeighbours = 32;  // the work-items whose accesses a GPU merges
  const uint64_t lanes = device.is_cpu
                             ? length / kCpuPiece
                             : std::max(length / kGpuPiece, std::min(length, kNeighbours));
  return {length, static_cast<uint64_t>(std::countr_zero(std::bit_ceil(lanes)))};
}

inline uint64_t bits_of(const void* address) {
  return reinterpret_cast<uintptr_t>(address);
}

// The widest aligned access, up to 16 bytes. `bits` is the OR of all the addresses and sizes. A
// device address has the same alignment as its offset in the buffer.
inline uint32_t widest_unit(uint64_t bits) {
  bits |= 16U;
  return static_cast<uint32_t>(bits & -bits);
}

}  // namespace pinion::drivers::opencl
