#include <pinion/threads.hpp>

#include <array>
#include <numeric>

#include "backend/embedding/cpu_kernels.h"
#include "backend/embedding/cpu_parts.h"
#include "backend/embedding/rules.h"

namespace pinion::embedding {
namespace {

// In lanes, so that it vectorises and yet has one order.
template <class Element>
RealOf<Element> mean_square(const Element* row, uint64_t width) {
  using Real = RealOf<Element>;
  std::array<Real, 8> lanes{};
  uint64_t column = 0;
  for (; column + lanes.size() <= width; column += lanes.size()) {
#pragma omp simd
    for (uint64_t lane = 0; lane < lanes.size(); ++lane) {
      lanes[lane] += widen(row[column + lane]) * widen(row[column + lane]);
    }
  }
  Real sum = std::accumulate(lanes.begin(), lanes.end(), Real());
  for (; column < width; ++column) {
    sum += widen(row[column]) * widen(row[column]);
  }
  return sum / static_cast<Real>(width);
}

template <class Element, PinionStepRule kRule>
void step_rows(const PinionEmbeddingStep& step, const int64_t* places, uint64_t begin,
               uint64_t end) {
  using Real = RealOf<Element>;
  const Stepper<Element, kRule> stepper(step);
  const uint64_t width = step.width;
  for (uint64_t i = begin; i < end; ++i) {
    if (step.rows != nullptr && i + kRowsAhead < end) {
      const uint64_t next = step.rows[i + kRowsAhead];
      prefetch_row(stepper.weight + (next * width), width * sizeof(Element));
      if constexpr (kRule == PINION_STEP_ROW_WISE_ADAGRAD) {
        prefetch_row(stepper.squares + next, 1);
      } else if constexpr (kRule != PINION_STEP_SGD) {
        prefetch_row(stepper.squares + (next * width), width * sizeof(Real));
      }
      if constexpr (kRule == PINION_STEP_ADAM) {
        prefetch_row(stepper.averages + (next * width), width * sizeof(Real));
      }
    }
    const uint64_t row = step.rows != nullptr ? step.rows[i] : i;
    const uint64_t place = (places != nullptr ? places[i] : row) * width;
    const Element* gradient = static_cast<const Element*>(step.gradient) + (i * width);
    Real scale = 1;
    if constexpr (kRule == PINION_STEP_ROW_WISE_ADAGRAD) {
      scale = stepper.row_scale(stepper.squares[row] += mean_square(gradient, width));
    }
#pragma omp simd
    for (uint64_t column = 0; column < width; ++column) {
      stepper.update((row * width) + column, place + column, scale * widen(gradient[column]));
    }
  }
}

}  // namespace

void cpu_step(const PinionEmbeddingStep& step, const PinionThreads& threads, VectorPath path,
              const int64_t* places) {
  const Partition parts(threads, step.count, grain_for(step.width));
  with_cpu_element(step.type, [&]<class Element>(Element) {
    with_rule(step.rule, [&]<PinionStepRule kRule>(std::integral_constant<PinionStepRule, kRule>) {
      parts.run([&](int32_t, uint64_t begin, uint64_t end) {
        hash::run_on(path, [&](auto) { step_rows<Element, kRule>(step, places, begin, end); });
      });
    });
  });
}

}  // namespace pinion::embedding
