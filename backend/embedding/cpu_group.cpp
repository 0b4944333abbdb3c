// A thread takes the rows in a range, and sorts their positions by itself. So no thread waits for
// another between the passes of a sort, and the ranges one after another are sorted too.
#include <algorithm>
#include <array>
#include <bit>
#include <numeric>
#include <utility>
#include <vector>

#include "backend/embedding/cpu_kernels.h"
#include "backend/embedding/cpu_parts.h"

namespace pinion::embedding {
namespace {

constexpr uint64_t kItemsPerThread = 1024;

// An item is a row less the range's first, and its bag. With weights, it has the position instead.
struct SortedRange {
  size_t job = SIZE_MAX;
  uint64_t first_row = 0;
  uint64_t start = 0;  // the number of positions with earlier rows
  std::span<const uint64_t> items{};
  uint64_t groups = 0;
};

// A row below which about so many of the positions have theirs.
uint64_t quantile(const Grouping& grouping, uint64_t positions) {
  const std::span rows = grouping.rows;
  if (positions == 0 || positions == rows.size()) {
    return positions == 0 ? 0 : grouping.row_count;
  }
  std::array<uint32_t, 255> sample;
  for (uint64_t i = 0; i < sample.size(); ++i) {
    sample[i] = std::min<uint64_t>(rows[mix64(i) % rows.size()], grouping.row_count);
  }
  const auto chosen = sample.begin() + (positions * sample.size() / rows.size());
  std::ranges::nth_element(sample, chosen);
  return *chosen;
}

// Follows the bags along positions that only increase.
class BagCursor {
 public:
  BagCursor(std::span<const int64_t> offsets, uint64_t position)
      : offsets_(offsets.data()),
        bag_(std::ranges::upper_bound(offsets, static_cast<int64_t>(position)) - offsets.begin() -
             1) {}

  uint64_t operator()(uint64_t position) {
    while (std::cmp_less_equal(offsets_[bag_ + 1], position)) {
      ++bag_;
    }
    return bag_;
  }

 private:
  const int64_t* offsets_;
  uint64_t bag_;
};

// Each position's bag if there are weights, and each bag's size if it is a mean.
uint64_t* notes_of(const Grouping& grouping) {
  return grouping.scratch + (2 * grouping.rows.size());
}

void take_notes(const Grouping& grouping, uint64_t begin, uint64_t end) {
  const std::span offsets = grouping.bag_offsets;
  uint64_t* notes = notes_of(grouping);
  if (grouping.weights != nullptr) {
    for (BagCursor bag_of(offsets, begin); begin < end; ++begin) {
      notes[begin] = bag_of(begin);
    }
    return;
  }
  for (auto bag = std::ranges::lower_bound(offsets, static_cast<int64_t>(begin));
       std::cmp_less(*bag, end); ++bag) {
    notes[bag - offsets.begin()] = std::count_if(
        grouping.counted + bag[0], grouping.counted + bag[1], [](int64_t row) { return row >= 0; });
  }
}

SortedRange sort_range(const Grouping& grouping, const SharedWork::Piece& piece) {
  const uint64_t first_row = quantile(grouping, piece.begin);
  const uint64_t length = quantile(grouping, piece.end) - first_row;
  uint64_t start = 0;
  uint64_t count = 0;
  for (const uint64_t row : grouping.rows) {
    start += row < first_row ? 1 : 0;
    count += row - first_row < length ? 1 : 0;
  }
  // Whether a row is in the range is unpredictable, so each is written, and is kept only if it is.
  uint64_t* items = grouping.scratch + start;
  const auto collect = [&, rows = grouping.rows.data()](auto low_half) {
    for (uint64_t position = 0, kept = 0; kept < count; ++position) {
      const uint64_t row = rows[position] - first_row;
      items[kept] = row << 32U | low_half(position);
      kept += row < length ? 1 : 0;
    }
  };
  grouping.bag_offsets.empty() || grouping.weights != nullptr
      ? collect(std::identity())
      : collect(BagCursor(grouping.bag_offsets, 0));
  const std::span sorted =
      sort_by_high_half({items, count}, {items + grouping.rows.size(), count}, length);
  uint64_t groups = std::min<uint64_t>(count, 1);
  for (uint64_t i = 1; i < count; ++i) {
    groups += (sorted[i] ^ sorted[i - 1]) >> 32U != 0 ? 1 : 0;
  }
  return {piece.job, first_row, start, sorted, groups};
}

template <class Real>
void write_factors(const Grouping& grouping, const SortedRange& range) {
  const auto* weights = static_cast<const Real*>(grouping.weights);
  const uint64_t* notes = notes_of(grouping);
  for (uint64_t i = range.start; i < range.start + range.items.size(); ++i) {
    const int64_t low = grouping.bags[i];
    static_cast<Real*>(grouping.factors)[i] =
        weights != nullptr ? weights[low] : 1 / static_cast<Real>(static_cast<int64_t>(notes[low]));
    grouping.bags[i] = weights != nullptr ? static_cast<int64_t>(notes[low]) : low;
  }
}

void write_groups(const Grouping& grouping, const SortedRange& range, uint64_t first_group) {
  const auto [job, first_row, start, items, groups] = range;
  std::ranges::transform(items, grouping.bags + start,
                         [](uint64_t item) { return static_cast<uint32_t>(item); });
  if (grouping.has_factors()) {
    grouping.has_doubles ? write_factors<double>(grouping, range)
                         : write_factors<float>(grouping, range);
  }
  int64_t* distinct = grouping.distinct + first_group;
  int64_t* offsets = grouping.offsets + first_group;
  for (uint64_t i = 0, group = 0, previous = UINT64_MAX; group < groups; ++i) {
    const uint64_t row = items[i] >> 32U;
    distinct[group] = static_cast<int64_t>(first_row + row);
    offsets[group] = static_cast<int64_t>(start + i);
    group += std::exchange(previous, row) != row ? 1 : 0;
  }
}

}  // namespace

std::span<uint64_t> sort_by_high_half(std::span<uint64_t> items, std::span<uint64_t> spare,
                                      uint64_t limit) {
  // A radix sort, whose counters fit the first cache and do not outnumber the items by much.
  constexpr uint32_t kWidest = 11;
  const auto widest = std::clamp<uint32_t>(std::bit_width(items.size()), 4, kWidest);
  const auto bits = static_cast<uint32_t>(std::bit_width(std::max<uint64_t>(limit, 1) - 1));
  const uint32_t passes = (bits + widest - 1) / widest;
  const uint32_t digit_bits = passes > 0 ? (bits + passes - 1) / passes : 0;
  const uint64_t mask = (uint64_t{1} << digit_bits) - 1;
  std::array<uint32_t, 2U << kWidest> memory;
  std::span counters = std::span(memory).first(mask + 1);
  std::span next_counters = std::span(memory).subspan(mask + 1, mask + 1);
  std::ranges::fill(counters, 0);
  for (const uint64_t item : items) {
    ++counters[(item >> 32U) & mask];
  }
  for (uint32_t pass = 0, shift = 32; pass < passes; ++pass, shift += digit_bits) {
    std::exclusive_scan(counters.begin(), counters.end(), counters.begin(), uint32_t{0});
    const auto scatter = [&](auto counts_next) {
      for (const uint64_t item : items) {
        spare[counters[(item >> shift) & mask]++] = item;
        counts_next ? void(++next_counters[(item >> shift >> digit_bits) & mask]) : void();
      }
    };
    std::ranges::fill(next_counters, 0);
    pass + 1 < passes ? scatter(std::true_type()) : scatter(std::false_type());
    std::swap(items, spare);
    std::swap(counters, next_counters);
  }
  return items;
}

void cpu_group(std::span<Grouping> groupings, const PinionThreads& threads) {
  const SharedWork work(threads, groupings, kItemsPerThread, [](const Grouping& grouping) {
    return SharedWork::Size{grouping.rows.size()};
  });
  // From one piece to the next, the job or the part grows. So their sum numbers the pieces.
  std::vector<SortedRange> ranges(groupings.size() + work.parts());
  work.run([&](const SharedWork::Piece& piece) {
    const Grouping& grouping = groupings[piece.job];
    run_vectorised(best_vector_path(), [&](auto) {
      grouping.has_factors() ? take_notes(grouping, piece.begin, piece.end) : void();
      ranges[piece.job + piece.part] = sort_range(grouping, piece);
    });
  });
  for (Grouping& grouping : groupings) {
    grouping.groups = grouping.offsets[0] = 0;
  }
  work.run([&](const SharedWork::Piece& piece) {
    Grouping& grouping = groupings[piece.job];
    const SortedRange& range = ranges[piece.job + piece.part];
    uint64_t first_group = 0;
    for (const SortedRange& earlier : std::span(ranges).subspan(piece.job, piece.part)) {
      first_group += earlier.job == piece.job ? earlier.groups : 0;
    }
    run_vectorised(best_vector_path(), [&](auto) { write_groups(grouping, range, first_group); });
    if (piece.end == grouping.rows.size()) {
      grouping.groups = first_group + range.groups;
      grouping.offsets[grouping.groups] = static_cast<int64_t>(range.start + range.items.size());
    }
  });
}

}  // namespace pinion::embedding
