// The arithmetic of embedding_extension.h: one source for the CPU and for CUDA.
#pragma once

#include <pinion/embedding_extension.h>

#include <cmath>
#include <cstdint>
#include <type_traits>
#include <utility>

#include "backend/embedding/elements.h"

namespace pinion::embedding {

inline constexpr uint64_t kChunk = PINION_POOL_CHUNK;

PINION_HOST_DEVICE constexpr uint64_t scratch_rows(uint64_t count) {
  return 2 * ((count / kChunk) + 1);
}

// The row of scratch for a long bag's chunk. At most two chunks start among kChunk positions: the
// last of one long bag, and the first of the next.
PINION_HOST_DEVICE constexpr uint64_t scratch_row(uint64_t chunk_start, uint64_t bag_start) {
  return (2 * (chunk_start / kChunk)) + (chunk_start == bag_start ? 1 : 0);
}

PINION_HOST_DEVICE inline bool has_row(const PinionEmbeddingPool& pool, uint64_t position) {
  return static_cast<uint64_t>(pool.rows[position]) < pool.row_count;
}

PINION_HOST_DEVICE inline uint64_t mean_divisor(const PinionEmbeddingPool& pool, uint64_t begin,
                                                uint64_t end) {
  uint64_t rows = 0;
  for (uint64_t position = begin; position < end; ++position) {
    rows += has_row(pool, position) ? 1 : 0;
  }
  return rows > 0 ? rows : 1;
}

// A bijection in which each bit of the input changes each of the output's high bits.
PINION_HOST_DEVICE inline uint32_t scramble(uint32_t word) {
  word = (word ^ (word >> 16U)) * 0x85EBCA6BU;
  return (word ^ (word >> 13U)) * 0xC2B2AE35U;
}

template <class Element, PinionStepRule kRule>
struct Stepper {
  using Real = RealOf<Element>;

  Stepper() = default;
  explicit Stepper(const PinionEmbeddingStep& step)
      : weight(static_cast<Element*>(step.weight)),
        squares(static_cast<Real*>(step.squares)),
        averages(static_cast<Real*>(step.averages)),
        rate(static_cast<Real>(step.learning_rate)),
        decay(static_cast<Real>(step.decay)),
        eps(static_cast<Real>(step.eps)),
        share1(static_cast<Real>(1 - step.beta1)),
        share2(static_cast<Real>(1 - step.beta2)),
        rounding_seed(step.struct_size >= sizeof(step) ? step.rounding_seed : 0) {}

  // What row-wise Adagrad multiplies a row's gradient by, given that row's new `squares`.
  [[nodiscard]] PINION_HOST_DEVICE Real row_scale(Real sum) const {
    return 1 / (std::sqrt(sum) + eps);
  }

  // Updates one element of the weight. For row-wise Adagrad, `gradient` is scaled already. `place`
  // is the element's index in the whole weight, of which this may be a part.
  PINION_HOST_DEVICE void update(uint64_t element, uint64_t place, Real gradient) const {
    Real direction = gradient;
    if constexpr (kRule == PINION_STEP_ADAGRAD) {
      const Real sum = squares[element] += gradient * gradient;
      direction = gradient / (std::sqrt(sum) + eps);
    } else if constexpr (kRule == PINION_STEP_ADAM) {
      const Real average = averages[element] += share1 * (gradient - averages[element]);
      const Real square = squares[element] += share2 * ((gradient * gradient) - squares[element]);
      direction = average / (std::sqrt(square) + eps);
    }
    const Real result = (decay * widen(weight[element])) - (rate * direction);
    if constexpr (std::is_floating_point_v<Element>) {
      weight[element] = result;
    } else {
      const auto folded = static_cast<uint32_t>(place ^ (place >> 32U));
      const uint32_t noise = scramble((folded * 0x9E3779B9U) + (rounding_seed * 0x7F4A7C15U));
      weight[element].bits = rounding_seed != 0 ? narrow_stochastically<Element>(result, noise).bits
                                                : narrow<Element>(result).bits;
    }
  }

  Element* weight;
  Real* squares;
  Real* averages;
  Real rate;
  Real decay;
  Real eps;
  Real share1;
  Real share2;
  uint32_t rounding_seed;
};

// Calls body(std::integral_constant<PinionStepRule, rule>()). Returns false for an unknown rule.
template <class Body>
bool with_rule(PinionStepRule rule, const Body& body) {
  return [&]<PinionStepRule... kRules>(std::integer_sequence<PinionStepRule, kRules...>) {
    return ((rule == kRules && (body(std::integral_constant<PinionStepRule, kRules>()), true)) ||
            ...);
  }(std::make_integer_sequence<PinionStepRule, PINION_STEP_ADAM + 1>());
}

}  // namespace pinion::embedding
