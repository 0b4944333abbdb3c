// The pairs of nodes between which a sample takes no edge.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

namespace pinion::graph {

class Exclusions {
 public:
  using Pair = std::pair<uint32_t, uint32_t>;  // a target and a source

  // The excluded sources of one target.
  struct Sources {
    [[nodiscard]] bool empty() const { return pairs.empty(); }
    [[nodiscard]] bool contains(uint32_t source) const {
      return pairs.size() == 1 ? pairs[0].second == source
                               : std::ranges::binary_search(pairs, source, {}, &Pair::second);
    }

    std::span<const Pair> pairs;
  };

  Exclusions() = default;
  explicit Exclusions(std::span<const Pair> pairs)
      : pairs_(pairs.size()), starts_(std::bit_ceil(4 * pairs.size()) + 2) {
    for (const Pair& pair : pairs) {
      ++starts_[bucket_of(pair.first) + 2];
    }
    for (size_t i = 1; i < starts_.size(); ++i) {
      starts_[i] += starts_[i - 1];
    }
    for (const Pair& pair : pairs) {
      pairs_[starts_[bucket_of(pair.first) + 1]++] = pair;
    }
    for (size_t i = 0; i + 2 < starts_.size(); ++i) {
      if (starts_[i + 1] - starts_[i] > 1) {
        std::sort(pairs_.begin() + starts_[i], pairs_.begin() + starts_[i + 1]);
      }
    }
  }

  [[nodiscard]] bool empty() const { return pairs_.empty(); }

  [[nodiscard]] Sources of(uint32_t target) const {
    if (empty()) {
      return {};
    }
    const size_t bucket = bucket_of(target);
    const std::span near(pairs_.begin() + starts_[bucket], pairs_.begin() + starts_[bucket + 1]);
    return {std::ranges::equal_range(near, target, {}, &Pair::first)};
  }

 private:
  [[nodiscard]] size_t bucket_of(uint32_t target) const {
    const uint32_t hash = target * 0x9E3779B1U;
    return (hash * (starts_.size() - 2)) >> 32U;
  }

  std::vector<Pair> pairs_;  // by bucket, and sorted in each
  std::vector<uint32_t> starts_;
};

}  // namespace pinion::graph
