// Sums rows of a pool in registers, for the forward pass and for the fused step.
#pragma once

#include <pinion/embedding_extension.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "backend/embedding/cpu_parts.h"
#include "backend/embedding/rules.h"

namespace pinion::embedding {

template <class Real, uint64_t kLanes>
struct VectorOf {
  using Type [[gnu::vector_size(kLanes * sizeof(Real))]] = Real;
};

template <class Element, class Shape>
class RowSums {
 public:
  using Real = RealOf<Element>;

  RowSums(const PinionEmbeddingPool& pool, Shape shape, uint64_t bytes_ahead)
      : pool_(pool), shape_(shape), ahead_(rows_in(bytes_ahead, shape.width() * sizeof(Element))) {}

  [[nodiscard]] const Element* row_at(uint64_t position) const {
    return static_cast<const Element*>(pool_.table) + (pool_.rows[position] * pool_.row_stride);
  }

  void prefetch_after(uint64_t position) const {
    if (const uint64_t next = position + ahead_; next < pool_.count && has_row(pool_, next)) {
      prefetch_row(row_at(next), shape_.width() * sizeof(Element));
    }
  }

  // Asks for the rows that prefetch_after() would pass over.
  void start_at(uint64_t position) const {
    for (uint64_t earlier = position - ahead_; earlier != position; ++earlier) {
      prefetch_after(earlier);
    }
  }

  // Calls body(size, column) for blocks of columns whose constant size fits the registers.
  template <class Body>
  void by_blocks(const Body& body) const {
    uint64_t column = 0;
    const auto take = [&](auto size) {
      for (; column + size <= shape_.width(); column += size) {
        body(size, column);
      }
    };
    if constexpr (Shape::kWidth != 0) {
      take(std::integral_constant<uint64_t, std::min(Shape::kWidth, 2 * Shape::kVectorBytes)>());
    } else {
      take(std::integral_constant<uint64_t, 64>());
      take(std::integral_constant<uint64_t, 16>());
      take(std::integral_constant<uint64_t, 4>());
      take(std::integral_constant<uint64_t, 1>());
    }
  }

  // Of the positions in [begin, end), in order.
  template <class Out>
  void sum(uint64_t begin, uint64_t end, Real divisor, Out* out) const {
    const auto* weights = static_cast<const Real*>(pool_.weights);
    by_blocks([&](auto size, uint64_t column) {
      // An array of vectors stays in registers, and one of numbers would not.
      constexpr uint64_t kLanes = std::min<uint64_t>(size, Shape::kVectorBytes / sizeof(Real));
      // NOLINTNEXTLINE(readability-redundant-typename): Clang needs it before version 16.
      using Lanes = typename VectorOf<Real, kLanes>::Type;
      Lanes sums[size / kLanes] = {};
      for (uint64_t position = begin; position < end; ++position) {
        if (column == 0) {
          prefetch_after(position);
        }
        if (has_row(pool_, position)) {
          const Element* row = row_at(position) + column;
          const Real weight = weights != nullptr ? weights[position] : 1;
          std::array<Real, size> widened;
          const Real* numbers = widened.data();
          if constexpr (std::is_same_v<Element, Real>) {
            numbers = row;
          } else {
            std::transform(row, row + size, widened.begin(), widen<Element>);
          }
#pragma GCC unroll 16
          for (Lanes& lanes : sums) {
            Lanes next;
            std::memcpy(&next, numbers, sizeof(next));
            lanes += weight * next;
            numbers += kLanes;
          }
        }
      }
      std::array<Real, size> totals;
      Real* numbers = totals.data();
      if constexpr (std::is_same_v<Out, Real>) {
        numbers = out + column;
      }
#pragma GCC unroll 16
      for (const Lanes& lanes : sums) {
        const Lanes total = divisor != 1 ? lanes / divisor : lanes;
        std::memcpy(numbers, &total, sizeof(total));
        numbers += kLanes;
      }
      if constexpr (!std::is_same_v<Out, Real>) {
        std::ranges::transform(totals, out + column, narrow<Out>);
      }
    });
  }

 private:
  PinionEmbeddingPool pool_;
  Shape shape_;
  uint64_t ahead_;
};

}  // namespace pinion::embedding
