#include <pinion/threads.hpp>

#include <array>
#include <memory>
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

// `gradient` starts with that of the step's row `begin`. Rows are prefetched up to `last`.
template <class Element, PinionStepRule kRule>
void step_rows(const CpuStep& job, const Element* gradient, uint64_t begin, uint64_t end,
               uint64_t last) {
  using Real = RealOf<Element>;
  const Stepper<Element, kRule> stepper(job.step);
  const uint64_t width = job.step.width;
  const int64_t* rows = job.step.rows;
  for (uint64_t i = begin; i < end; ++i, gradient += width) {
    if (rows != nullptr && i + kRowsAhead < last) {
      const uint64_t next = rows[i + kRowsAhead];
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
    const uint64_t row = rows != nullptr ? rows[i] : i;
    const uint64_t place = (job.places != nullptr ? job.places[i] : row) * width;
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

// A fused step sums so many rows at a time, which then are in the first cache.
uint64_t block_rows(uint64_t width) {
  constexpr uint64_t kElements = 2048;
  return std::max<uint64_t>(kElements / row_cost(width), 1);
}

// Stepping a row costs about as much as adding so many to its gradient.
constexpr uint64_t kStepCost = 3;

// The place of a row in the work, which is the cost of those before it.
uint64_t work_before(const CpuStep& job, uint64_t row) {
  return (kStepCost * row) + (job.sums.bags > 0 ? job.sums.offsets[row] : 0);
}

template <class Element, PinionStepRule kRule>
void step_piece(const CpuStep& job, const SharedWork::Piece& piece, Element* block,
                VectorPath path) {
  const auto row_at = [&](uint64_t work) {
    uint64_t row = 0;
    for (uint64_t after = job.step.count; row < after;) {
      const uint64_t middle = (row + after) / 2;
      work_before(job, middle) < work ? row = middle + 1 : after = middle;
    }
    return row;
  };
  const uint64_t width = job.step.width;
  const uint64_t last = row_at(piece.end);
  PinionEmbeddingPool sums = job.sums;
  sums.out = block;
  for (uint64_t begin = row_at(piece.begin), end = last; begin < last; begin = end) {
    const Element* gradient = block;
    if (job.sums.bags > 0) {
      end = std::min(begin + block_rows(width), last);
      sums.offsets = job.sums.offsets + begin;
      sums.bags = end - begin;
      pool_alone(sums, path);
    } else {
      gradient = static_cast<const Element*>(job.step.gradient) + (begin * width);
    }
    run_vectorised(path, [&](auto) { step_rows<Element, kRule>(job, gradient, begin, end, last); });
  }
}

}  // namespace

void cpu_step(std::span<const CpuStep> steps, const PinionThreads& threads, VectorPath path) {
  uint64_t lines = 0;  // of each thread's block
  const SharedWork work(threads, steps, kElementsPerThread, [&](const CpuStep& job) {
    const uint64_t width = job.step.width;
    const uint64_t bytes = job.sums.bags > 0 ? block_rows(width) * width * sizeof(double) : 0;
    lines = std::max(lines, (bytes / hash::kLineBytes) + 1);
    return SharedWork::Size{work_before(job, job.step.count), row_cost(width)};
  });
  struct alignas(hash::kLineBytes) Line {
    std::byte bytes[hash::kLineBytes];
  };
  const auto blocks = std::make_unique_for_overwrite<Line[]>(lines * work.parts());
  work.run([&](const SharedWork::Piece& piece) {
    const CpuStep& job = steps[piece.job];
    with_cpu_element(job.step.type, [&]<class Element>(Element) {
      with_rule(job.step.rule, [&](auto rule) {
        auto* block = reinterpret_cast<Element*>(&blocks[lines * piece.part]);
        step_piece<Element, decltype(rule)::value>(job, piece, block, path);
      });
    });
  });
}

}  // namespace pinion::embedding
