// For the group `Large`: huge operands, of which the suite touches only a few places.
#pragma once

#include <array>
#include <cmath>
#include <cstring>
#include <map>
#include <string>
#include <type_traits>
#include <vector>

#include "tests/conformance/subject.h"

namespace pinion::conformance {

// Counts just past a grid of 65,535 blocks: with one item for each block, with one for each warp of
// 1,024 threads, and with 256 and 1,024 items for each block. The last is past 32 bits.
inline constexpr uint64_t kPastBlocks = 70001;
inline constexpr uint64_t kPastWarps = (uint64_t{1} << 21U) + 77;
inline constexpr uint64_t kPastSmallBlocks = (uint64_t{1} << 24U) + 77;
inline constexpr uint64_t kPastThreads = (uint64_t{1} << 26U) + 77;
inline constexpr uint64_t kPast32Bits = k32Bits + 77;

// The nearer comes first, so that a device which is too small for the other still gets it.
inline constexpr std::array kFarDistances{k32Bits / 2, k32Bits};

// A count that a CPU gets through quickly, or with --exhaustive the full one.
inline uint64_t scaled(uint64_t quick, uint64_t full) {
  return exhaustive() ? full : quick;
}

// The indices below `count` that are at either end, or beside a limit of grids or of integers.
std::vector<uint64_t> landmarks(uint64_t count);

// From 1 to 100, and different for indices that are a power of two apart.
inline uint8_t mark(uint64_t index) {
  return 1 + (index % 97);
}

// Fills device memory with copies of its first `period` bytes.
void repeat_start(void* start, size_t period, size_t bytes);

// An array on the device. The test is skipped if there is no room for it.
template <class T>
class Sparse {
 public:
  explicit Sparse(uint64_t count) : buffer_(WhereMemoryAllows{}, count * sizeof(T)) {}
  // For indices, of which a driver reads every one.
  Sparse(uint64_t count, T everywhere) : Sparse(count) { set_all(0, count, everywhere); }

  [[nodiscard]] T* at(uint64_t index = 0) const { return buffer_.at<T>(index); }

  void set(uint64_t index, T value) {
    write_to(PINION_MEMORY_DEVICE, at(index), &value, sizeof(T));
  }

  void set_all(uint64_t begin, uint64_t end, T value) {
    set(begin, value);
    repeat_start(at(begin), sizeof(T), (end - begin) * sizeof(T));
  }

  // Notes what an element is to become, and makes it something else for now.
  void await(uint64_t index, T value, T for_now = T{111}) {
    set(index, for_now);
    awaited_[index] = value;
  }

  [[nodiscard]] testing::AssertionResult as_awaited() const {
    for (const auto& [index, value] : awaited_) {
      T found{};
      std::memcpy(&found, read_from(PINION_MEMORY_DEVICE, at(index), sizeof(T)).data(), sizeof(T));
      const double slack = std::is_floating_point_v<T> ? 1e-4 : 0;
      if (!(std::abs(static_cast<double>(found) - value) <=
            slack * std::abs(static_cast<double>(value)))) {
        return testing::AssertionFailure()
               << "element " << index << " is " << +found << ", not " << +value;
      }
    }
    return testing::AssertionSuccess();
  }

 private:
  Buffer buffer_;
  std::map<uint64_t, T> awaited_;
};

// Runs the driver's own function to the end. Pinion's defaults would be too slow at these sizes.
template <class Request>
void run_or_skip(const std::string& name,
                 PinionStatus (*function)(int32_t, PinionStream*, const Request*),
                 const Request& request) {
  skip_unless(
      function != nullptr && takes(function(device(), default_stream().handle(), &request), name),
      "the driver leaves this call of " + name + " to Pinion");
  finish(default_stream());
}

}  // namespace pinion::conformance
