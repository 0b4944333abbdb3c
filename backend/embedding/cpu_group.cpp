#include <pinion/threads.hpp>

#include <algorithm>
#include <bit>
#include <numeric>
#include <utility>
#include <vector>

#include "backend/embedding/cpu_kernels.h"

namespace pinion::embedding {
namespace {

constexpr uint64_t kItemsPerThread = 8192;

uint64_t row_of(uint64_t item) {
  return item >> 32U;
}

}  // namespace

std::span<uint64_t> sort_by_high_half(std::span<uint64_t> items, std::span<uint64_t> spare,
                                      uint64_t limit, const PinionThreads& threads) {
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
  const uint64_t size = grouping.rows.size();
  // An item is a row and its bag, or its position if the caller wants that too. Rows out of bounds
  // sort last.
  const bool has_bags = !grouping.bag_offsets.empty();
  Partition(threads, size, kItemsPerThread)
      .run([grouping, has_bags](int32_t, uint64_t begin, uint64_t end) {
        const std::span offsets = grouping.bag_offsets;
        int64_t bag =
            std::ranges::upper_bound(offsets, static_cast<int64_t>(begin)) - offsets.begin() - 1;
        for (uint64_t position = begin; position < end; ++position) {
          while (has_bags && std::cmp_less_equal(offsets[bag + 1], position)) {
            ++bag;
          }
          const uint64_t row = std::min<uint64_t>(grouping.rows[position], grouping.row_count);
          grouping.scratch[position] =
              row << 32U | (has_bags && grouping.positions == nullptr ? bag : position);
          if (grouping.positions != nullptr) {
            grouping.distinct[position] =
                has_bags ? bag : static_cast<int64_t>(position);  // for now
          }
        }
      });
  std::span sorted = sort_by_high_half({grouping.scratch, size}, {grouping.scratch + size, size},
                                       grouping.row_count + 1, threads);
  sorted = {sorted.begin(), std::ranges::lower_bound(sorted, grouping.row_count << 32U)};

  const auto starts_group = [sorted](uint64_t i) {
    return i == 0 || row_of(sorted[i]) != row_of(sorted[i - 1]);
  };
  const Partition parts(threads, sorted.size(), kItemsPerThread);
  std::vector<uint64_t> first_groups(parts.parts() + 1);
  parts.run([&, grouping](int32_t part, uint64_t begin, uint64_t end) {
    uint64_t groups = 0;
    for (uint64_t i = begin; i < end; ++i) {
      const auto low = static_cast<uint32_t>(sorted[i]);
      grouping.bags[i] =
          grouping.positions != nullptr ? grouping.distinct[grouping.positions[i] = low] : low;
      groups += starts_group(i) ? 1 : 0;
    }
    first_groups[part + 1] = groups;
  });
  std::partial_sum(first_groups.begin(), first_groups.end(), first_groups.begin());
  parts.run([&, grouping](int32_t part, uint64_t begin, uint64_t /*end*/) {
    // Whether a row is new is unpredictable, so each is written, and is kept only if it is.
    const uint64_t last = first_groups[part + 1];
    for (uint64_t i = begin, group = first_groups[part]; group < last; ++i) {
      grouping.distinct[group] = static_cast<int64_t>(row_of(sorted[i]));
      grouping.offsets[group] = static_cast<int64_t>(i);
      group += starts_group(i) ? 1 : 0;
    }
  });
  grouping.offsets[first_groups.back()] = std::ssize(sorted);
  return first_groups.back();
}

}  // namespace pinion::embedding
