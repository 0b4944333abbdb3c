#include "backend/graph/choice.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <numeric>

namespace pinion::graph {
namespace {

// Up to this many picks are searched one by one for a duplicate.
constexpr uint32_t kLongestSearch = 128;
constexpr size_t kSpunTogether = 16;

bool is_among(std::span<const uint32_t> picks, uint32_t pick) {
  uint32_t matches = 0;  // an early exit would be mispredicted
  for (const uint32_t earlier : picks) {
    matches += earlier == pick ? 1 : 0;
  }
  return matches > 0;
}

// Draws edges independently, in proportion to their weights.
class Wheel {
 public:
  explicit Wheel(const Candidates& edges) : weights_(edges.weights), first_(edges.first) {
    starts_[0] = 0;
    for_blocks(edges.first, edges.first + edges.count, [&](Block block) {
      blocks_[count_] = block;
      starts_[count_ + 1] = starts_[count_] + sum_of(weights_, block);
      ++count_;
    });
  }

  // The draws walk down the tree together, so that their cache misses overlap.
  void spin(std::span<uint32_t> picks, Draws& draws) const {
    struct Walk {
      Block block;
      double point;
    };
    std::array<Walk, kSpunTogether> all;
    const std::span walks(all.data(), picks.size());
    uint32_t largest = 0;
    for (auto& [block, point] : walks) {
      point = draws.fraction() * starts_[count_];
      size_t index = 0;
      for (size_t later = 1; later < count_; ++later) {
        index += starts_[later] <= point ? 1 : 0;
      }
      point -= starts_[index];
      block = blocks_[index];
      largest = std::max(largest, block.size);
    }
    for (; largest > 1; largest /= 2) {
      for (auto& [block, point] : walks) {     // without a branch, which would be mispredicted
        const uint32_t half = block.size / 2;  // 0 once it has reached its edge
        block.size -= half;
        const double left = sum_of(weights_, block);
        const auto goes_right = static_cast<uint32_t>(point >= left);
        point -= left * goes_right;
        block.first += half * goes_right;
      }
    }
    std::ranges::transform(walks, picks.begin(),
                           [&](const Walk& walk) { return walk.block.first - first_; });
  }

 private:
  const Weight* weights_;
  uint32_t first_;
  size_t count_ = 0;
  std::array<Block, kMostBlocks> blocks_;
  std::array<double, kMostBlocks + 1> starts_;
};

// Distinct picks below `degree`, uniform over subsets. There must be fewer picks than `degree`.
void choose_distinct(std::span<uint32_t> picks, uint32_t degree, Draws& draws) {
  const auto count = static_cast<uint32_t>(picks.size());
  if (count <= kLongestSearch) {  // Floyd's method, whose time does not grow with the degree
    for (uint32_t taken = 0; taken < count; ++taken) {
      const uint32_t last = degree - count + taken;
      const uint32_t pick = draws.below(last + 1);
      picks[taken] = is_among(picks.first(taken), pick) ? last : pick;
    }
  } else if (degree / count > kLongestSearch) {  // duplicates are rare, and are drawn again
    for (auto next = picks.begin(); next != picks.end();
         next = std::ranges::unique(picks).begin()) {
      std::generate(next, picks.end(), [&] { return draws.below(degree); });
      std::ranges::sort(picks);
    }
  } else {
    for (uint32_t edge = 0, taken = 0; taken < count; ++edge) {
      if (draws.below(degree - edge) < count - taken) {
        picks[taken++] = edge;
      }
    }
  }
}

}  // namespace

void choose_below(std::span<uint32_t> picks, uint32_t degree, bool replace, Draws& draws) {
  if (replace) {
    std::ranges::generate(picks, [&] { return draws.below(degree); });
  } else if (picks.size() == degree) {
    std::iota(picks.begin(), picks.end(), 0);
  } else {
    choose_distinct(picks, degree, draws);
  }
}

// Picks that happen to miss the excluded edges are uniform among the others. The longer the range,
// the likelier that is, so on average reading the whole range costs no more for a hub.
size_t Chooser::avoid_excluded(std::span<uint32_t> picks, const Candidates& edges, bool replace,
                               Draws& draws) {
  const auto is_excluded = [&](uint32_t edge) { return edges.is_excluded(edge); };
  if (std::ranges::none_of(picks, is_excluded)) {
    return picks.size();
  }
  allowed_.resize(edges.count);
  std::iota(allowed_.begin(), allowed_.end(), 0);
  std::erase_if(allowed_, is_excluded);
  picks = picks.first(replace && !allowed_.empty() ? picks.size()
                                                   : std::min(picks.size(), allowed_.size()));
  choose_below(picks, allowed_.size(), replace, draws);
  for (uint32_t& pick : picks) {
    pick = allowed_[pick];
  }
  return picks.size();
}

// Drawing again after a duplicate or an excluded edge is quickest, unless those have most of the
// weight. A race then gives the remaining picks.
size_t Chooser::choose_by_weight(std::span<uint32_t> picks, const Candidates& edges, bool replace,
                                 Draws& draws) {
  const Wheel wheel(edges);
  size_t taken = 0;
  size_t tries = replace || picks.size() <= kLongestSearch ? 4 * picks.size() : 0;
  while (tries > 0 && taken < picks.size()) {
    const std::span spun =
        picks.subspan(taken, std::min({picks.size() - taken, tries, kSpunTogether}));
    wheel.spin(spun, draws);
    tries -= spun.size();
    for (const uint32_t pick : spun) {
      picks[taken] = pick;
      taken += edges.is_excluded(pick) || (!replace && is_among(picks.first(taken), pick)) ? 0 : 1;
    }
  }
  if (!replace) {
    return taken < picks.size() ? race(picks, taken, edges, draws) : taken;
  }
  while (taken < picks.size() && race(picks.subspan(taken, 1), 0, edges, draws) > 0) {
    ++taken;
  }
  return taken;
}

// Edges arrive after exponential waits, which gives the order of draws without replacement. Only
// each block's first arrival is drawn, until it is the earliest of all. It is then in one half of
// the block, and the other half starts its wait. So a pick reads one path down the tree.
size_t Chooser::race(std::span<uint32_t> picks, size_t taken, const Candidates& edges,
                     Draws& draws) {
  const std::span<const uint32_t> earlier = picks.first(taken);
  const auto enter = [&](Block block, long double now) {
    const long double wait = -std::log(draws.fraction());
    arrivals_.push_back({.time = now + (wait / sum_of(edges.weights, block)), .block = block});
    std::ranges::push_heap(arrivals_, std::greater(), &Arrival::time);
  };
  arrivals_.clear();
  for_blocks(edges.first, edges.first + edges.count, [&](Block block) { enter(block, 0); });
  while (taken < picks.size() && !arrivals_.empty()) {
    std::ranges::pop_heap(arrivals_, std::greater(), &Arrival::time);
    auto [now, block] = arrivals_.back();
    arrivals_.pop_back();
    while (block.size > 1) {
      const long double share = static_cast<long double>(sum_of(edges.weights, block.left())) /
                                sum_of(edges.weights, block);
      const bool is_left = draws.fraction() < share;
      enter(is_left ? block.right() : block.left(), now);
      block = is_left ? block.left() : block.right();
    }
    const uint32_t pick = block.first - edges.first;
    if (!edges.is_excluded(pick) && !is_among(earlier, pick)) {
      picks[taken++] = pick;
    }
  }
  return taken;
}

}  // namespace pinion::graph
