#include <pinion/threads.hpp>

#include <array>
#include <memory>
#include <numeric>

#include "backend/embedding/cpu_kernels.h"
#include "backend/embedding/cpu_sums.h"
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

// Stepping a row costs about as much as adding so many to its gradient.
constexpr uint64_t kStepCost = 3;

// The place of a row in the work, which is the cost of those before it.
uint64_t work_before(const CpuStep& job, uint64_t row) {
  return (kStepCost * row) + (job.sums.bags > 0 ? job.sums.offsets[row] : 0);
}

uint64_t row_at(const CpuStep& job, uint64_t work) {
  uint64_t row = 0;
  for (uint64_t after = job.step.count; row < after;) {
    const uint64_t middle = (row + after) / 2;
    work_before(job, middle) < work ? row = middle + 1 : after = middle;
  }
  return row;
}

// As a pool sums a bag. `spare` has room for two rows.
template <class Element, class Shape>
void sum_bag(const RowSums<Element, Shape>& rows, uint64_t first, uint64_t last, uint64_t width,
             Element* out, RealOf<Element>* spare) {
  if (last - first <= kChunk) [[likely]] {
    rows.sum(first, last, 1, out);
    return;
  }
  RealOf<Element>* total = spare + width;
  for (uint64_t chunk = first; chunk < last; chunk += kChunk) {
    rows.sum(chunk, std::min(chunk + kChunk, last), 1, chunk == first ? total : spare);
    std::transform(total, total + (chunk == first ? 0 : width), spare, total, std::plus());
  }
  std::transform(total, total + width, out, narrow<Element>);
}

// `spare` has room for three rows.
template <class Element, PinionStepRule kRule, class Shape>
void step_rows(const CpuStep& job, Shape shape, uint64_t begin, uint64_t end,
               RealOf<Element>* spare) {
  using Real = RealOf<Element>;
  const Stepper<Element, kRule> stepper(job.step);
  const RowSums<Element, Shape> sums(job.sums, shape, kBytesAhead);
  const uint64_t width = shape.width();
  const uint64_t ahead = rows_in(kBytesAhead, width * sizeof(Element));
  const int64_t* rows = job.step.rows;
  const int64_t* offsets = job.sums.bags > 0 ? job.sums.offsets : nullptr;
  const int64_t* places = job.places;
  const auto* gradients = static_cast<const Element*>(job.step.gradient);
  const auto prefetch = [&](uint64_t row) {
    prefetch_row<true>(stepper.weight + (row * width), width * sizeof(Element));
    if constexpr (kRule == PINION_STEP_ROW_WISE_ADAGRAD) {
      prefetch_row<true>(stepper.squares + row, 1);
    } else if constexpr (kRule != PINION_STEP_SGD) {
      prefetch_row<true>(stepper.squares + (row * width), width * sizeof(Real));
    }
    if constexpr (kRule == PINION_STEP_ADAM) {
      prefetch_row<true>(stepper.averages + (row * width), width * sizeof(Real));
    }
  };
  for (uint64_t i = begin; rows != nullptr && i < std::min(begin + ahead, end); ++i) {
    prefetch(rows[i]);
  }
  alignas(hash::kLineBytes) std::array<Element, Shape::kWidth> in_registers;
  Element* summed = Shape::kWidth != 0 ? in_registers.data() : reinterpret_cast<Element*>(spare);
  for (uint64_t i = begin; i < end; ++i) {
    if (rows != nullptr && i + ahead < end) {
      prefetch(rows[i + ahead]);
    }
    if (offsets != nullptr) {
      sum_bag(sums, offsets[i], offsets[i + 1], width, summed, spare + width);
    }
    const Element* gradient = offsets != nullptr ? summed : gradients + (i * width);
    const uint64_t row = rows != nullptr ? rows[i] : i;
    const uint64_t place = (places != nullptr ? places[i] : row) * width;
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

void cpu_step(std::span<const CpuStep> steps, const PinionThreads& threads, VectorPath path) {
  uint64_t lines = 1;  // of each thread's spare rows
  const SharedWork work(threads, steps, kElementsPerThread, [&](const CpuStep& job) {
    const uint64_t bytes = job.sums.bags > 0 ? 3 * job.step.width * sizeof(double) : 0;
    lines = std::max(lines, (bytes / hash::kLineBytes) + 1);
    return SharedWork::Size{work_before(job, job.step.count), row_cost(job.step.width)};
  });
  struct alignas(hash::kLineBytes) Line {
    std::byte bytes[hash::kLineBytes];
  };
  const auto spare = std::make_unique_for_overwrite<Line[]>(lines * work.parts());
  work.run([&](const SharedWork::Piece& piece) {
    const CpuStep& job = steps[piece.job];
    const uint64_t begin = row_at(job, piece.begin);
    const uint64_t end = row_at(job, piece.end);
    with_cpu_element(job.step.type, [&]<class Element>(Element) {
      auto* own = reinterpret_cast<RealOf<Element>*>(&spare[lines * piece.part]);
      with_rule(job.step.rule, [&](auto rule) {
        run_on_rows<Element>(path, job.step.width, [&](auto shape) {
          step_rows<Element, decltype(rule)::value>(job, shape, begin, end, own);
        });
      });
    });
  });
}

}  // namespace pinion::embedding
