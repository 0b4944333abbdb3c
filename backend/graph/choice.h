// Chooses among one node's edges. A pick is a position in the range of candidates.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "backend/graph/adjacency.h"
#include "backend/graph/exclusions.h"
#include "backend/hash/layout.h"

namespace pinion::graph {

// A counter-based generator that applies the table's hash twice. A sequence per node costs nothing.
class Draws {
 public:
  Draws(uint64_t seed, uint64_t position) : seed_(mix(position, seed)) {}

  uint64_t bits() { return mix(++count_, seed_); }
  uint32_t below(uint32_t bound) { return hash::multiply_high(bits(), bound); }
  // Strictly between 0 and 1.
  double fraction() { return (static_cast<double>(bits() >> 12U) + 0.5) * 0x1p-52; }

 private:
  static uint64_t mix(uint64_t number, uint64_t seed) {
    return hash::hash_key(hash::hash_key(number, seed), seed);
  }

  uint64_t seed_;
  uint64_t count_ = 0;
};

// Uniform picks below `degree`. Without `replace`, there must be at most `degree` of them.
void choose_below(std::span<uint32_t> picks, uint32_t degree, bool replace, Draws& draws);

// A range of one node's edges. Those from an excluded source are no candidates.
struct Candidates {
  [[nodiscard]] bool is_excluded(uint32_t edge) const {
    return !excluded.empty() && excluded.contains(links[edge].source);
  }

  const Link* links;      // of the range
  const Weight* weights;  // of the node's whole list, or null if the edges have none
  uint32_t first;         // the range's position in that list
  uint32_t count;
  Exclusions::Sources excluded;
};

// It holds one thread's working memory.
class Chooser {
 public:
  // Without `replace`, there must be no more picks than edges in the range. Returns how many picks
  // it has filled, which is fewer than all only if too few candidates are left after exclusion.
  size_t choose(std::span<uint32_t> picks, const Candidates& edges, bool replace, Draws draws) {
    if (edges.weights != nullptr && (replace || picks.size() < edges.count)) {
      return choose_by_weight(picks, edges, replace, draws);
    }
    choose_below(picks, edges.count, replace, draws);
    return edges.excluded.empty() ? picks.size() : avoid_excluded(picks, edges, replace, draws);
  }

 private:
  // The earliest arrival in a block, in a race where each edge's rate is its weight.
  struct Arrival {
    long double time;  // a double would overflow for the smallest weights
    Block block;
  };

  size_t avoid_excluded(std::span<uint32_t> picks, const Candidates& edges, bool replace,
                        Draws& draws);
  size_t choose_by_weight(std::span<uint32_t> picks, const Candidates& edges, bool replace,
                          Draws& draws);
  size_t race(std::span<uint32_t> picks, size_t taken, const Candidates& edges, Draws& draws);

  std::vector<uint32_t> allowed_;
  std::vector<Arrival> arrivals_;
};

}  // namespace pinion::graph
