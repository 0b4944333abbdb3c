#include "backend/graph/choice.h"

#include <algorithm>
#include <cmath>

namespace pinion::graph {
namespace {

// Up to this many picks are searched one by one for a duplicate.
constexpr uint32_t kLongestSearch = 128;

bool is_among(std::span<const uint32_t> picks, uint32_t pick) {
  uint32_t matches = 0;  // an early exit would be mispredicted
  for (const uint32_t earlier : picks) {
    matches += earlier == pick ? 1 : 0;
  }
  return matches > 0;
}

uint32_t pick_by_weight(std::span<const Weight> weights, double before, Draws& draws) {
  const double point = before + (draws.fraction() * (weights.back().sum - before));
  const auto earlier = weights.first(weights.size() - 1);
  return std::ranges::upper_bound(earlier, point, {}, &Weight::sum) - earlier.begin();
}

}  // namespace

void choose_distinct(std::span<uint32_t> picks, uint32_t degree, Draws draws) {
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

void choose_weighted(std::span<uint32_t> picks, std::span<const Weight> weights, double before,
                     Draws draws) {
  std::ranges::generate(picks, [&] { return pick_by_weight(weights, before, draws); });
}

void choose_weighted_distinct(std::span<uint32_t> picks, std::span<const Weight> weights,
                              double before, Draws draws, Candidate* scratch) {
  // Drawing again after a duplicate reads few edges, unless the picks have most of the weight.
  uint32_t taken = 0;
  const bool is_sparse = picks.size() <= kLongestSearch && weights.size() >= 2 * picks.size();
  for (size_t tries = is_sparse ? 4 * picks.size() : 0; tries > 0 && taken < picks.size();
       --tries) {
    picks[taken] = pick_by_weight(weights, before, draws);
    taken += is_among(picks.first(taken), picks[taken]) ? 0 : 1;
  }
  if (taken == picks.size()) {
    return;
  }
  // For the remaining picks, each edge draws an exponential key, and the smallest keys are taken.
  const std::span first(scratch, picks.size() - taken);
  size_t filled = 0;
  for (uint32_t edge = 0; edge < weights.size(); ++edge) {
    const Candidate candidate(-std::log(draws.fraction()) / weights[edge].own, edge);
    if ((filled == first.size() && first.front() < candidate) ||
        is_among(picks.first(taken), edge)) {
      continue;
    }
    if (filled == first.size()) {
      std::ranges::pop_heap(first.first(filled--));
    }
    first[filled++] = candidate;
    std::ranges::push_heap(first.first(filled));
  }
  std::ranges::sort_heap(first);
  std::ranges::transform(first, picks.begin() + taken, &Candidate::second);
}

}  // namespace pinion::graph
