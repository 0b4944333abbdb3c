#include <pinion/threads.hpp>

#include <algorithm>
#include <bit>
#include <utility>
#include <vector>

#include "backend/embedding/cpu_kernels.h"

namespace pinion::embedding {

std::span<uint64_t> sort_by_high_half(std::span<uint64_t> items, std::span<uint64_t> spare,
                                      uint64_t limit, const PinionThreads& threads) {
  constexpr uint64_t kItemsPerThread = 65536;
  // A radix sort, whose counters fit the first cache and do not outnumber the items by much.
  const auto widest = std::clamp<uint32_t>(std::bit_width(items.size()), 4, 12);
  const auto bits = static_cast<uint32_t>(std::bit_width(std::max<uint64_t>(limit, 1) - 1));
  const uint32_t passes = (bits + widest - 1) / widest;
  const uint32_t digit_bits = passes > 0 ? (bits + passes - 1) / passes : 0;
  const uint64_t digits = uint64_t{1} << digit_bits;
  const Partition parts(threads, items.size(), kItemsPerThread);
  std::vector<uint32_t> counters(digits * parts.parts());
  for (uint32_t pass = 0; pass < passes; ++pass) {
    const auto digit_of = [shift = 32 + (pass * digit_bits), mask = digits - 1](uint64_t item) {
      return (item >> shift) & mask;
    };
    std::ranges::fill(counters, 0);
    parts.run([&](int32_t part, uint64_t begin, uint64_t end) {
      uint32_t* counts = counters.data() + (part * digits);
      for (const uint64_t item : items.subspan(begin, end - begin)) {
        ++counts[digit_of(item)];
      }
    });
    uint32_t total = 0;
    for (uint64_t digit = 0; digit < digits; ++digit) {
      for (uint64_t index = digit; index < counters.size(); index += digits) {
        total += std::exchange(counters[index], total);
      }
    }
    parts.run([&, digit_of](int32_t part, uint64_t begin, uint64_t end) {
      uint32_t* next = counters.data() + (part * digits);
      uint64_t* sorted = spare.data();
      for (const uint64_t item : items.subspan(begin, end - begin)) {
        sorted[next[digit_of(item)]++] = item;
      }
    });
    std::swap(items, spare);
  }
  return items;
}

uint64_t cpu_group(const Grouping& grouping, const PinionThreads& threads) {
  const auto [rows, row_count, bag_offsets, scratch, distinct, offsets, positions, bags] = grouping;
  // The low half is the bag, unless the caller wants the position as well.
  const bool sorts_bags = bag_offsets != nullptr && positions == nullptr;
  uint64_t count = 0;
  for (uint64_t position = 0, bag = 0; position < rows.size(); ++position) {
    if (bag_offsets != nullptr) {
      while (std::cmp_less_equal(bag_offsets[bag + 1], position)) {
        ++bag;
      }
      distinct[position] = static_cast<int64_t>(bag);  // until the rows replace them
    }
    const auto row = static_cast<uint64_t>(rows[position]);
    scratch[count] = row << 32U | (sorts_bags ? bag : position);
    count += row < row_count ? 1 : 0;
  }
  const std::span sorted =
      sort_by_high_half({scratch, count}, {scratch + count, count}, row_count, threads);
  for (uint64_t i = 0; i < count; ++i) {
    bags[i] = static_cast<uint32_t>(sorted[i]);
  }
  for (uint64_t i = 0; positions != nullptr && i < count; ++i) {
    positions[i] = bags[i];
    bags[i] = bag_offsets != nullptr ? distinct[bags[i]] : bags[i];
  }
  // Whether a row is new is unpredictable, so each is written, and is kept only if it is.
  uint64_t groups = 0;
  int64_t previous = -1;
  for (uint64_t i = 0; i < count; ++i) {
    const auto row = static_cast<int64_t>(sorted[i] >> 32U);
    distinct[groups] = row;
    offsets[groups] = static_cast<int64_t>(i);
    groups += row != std::exchange(previous, row) ? 1 : 0;
  }
  offsets[groups] = static_cast<int64_t>(count);
  return groups;
}

}  // namespace pinion::embedding
