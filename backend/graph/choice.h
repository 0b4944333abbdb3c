// Chooses among one node's edges. A pick is a position in the range that is given.
#pragma once

#include <cstdint>
#include <span>
#include <utility>

#include "backend/graph/adjacency.h"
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

// Distinct picks below `degree`, uniform over subsets. There must be fewer picks than `degree`.
void choose_distinct(std::span<uint32_t> picks, uint32_t degree, Draws draws);

// Independent picks, in proportion to the weights. `before` is the sum that precedes the range.
void choose_weighted(std::span<uint32_t> picks, std::span<const Weight> weights, double before,
                     Draws draws);

// Weighted picks without replacement. `scratch` has one element for each pick.
using Candidate = std::pair<double, uint32_t>;
void choose_weighted_distinct(std::span<uint32_t> picks, std::span<const Weight> weights,
                              double before, Draws draws, Candidate* scratch);

}  // namespace pinion::graph
