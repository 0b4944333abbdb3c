#include <pinion/threads.hpp>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <ranges>

#include "backend/embedding/cpu_kernels.h"
#include "backend/embedding/cpu_parts.h"
#include "backend/embedding/rules.h"

namespace pinion::embedding {
namespace {

template <class Real, uint64_t kLanes>
struct VectorOf {
  using Type [[gnu::vector_size(kLanes * sizeof(Real))]] = Real;
};

template <class Element, uint64_t kVectorBytes>
class Pooler {
 public:
  using Real = RealOf<Element>;

  Pooler(const PinionEmbeddingPool& pool, uint64_t out_stride)
      : pool_(pool), out_stride_(out_stride != 0 ? out_stride : pool.width) {}

  void copy_rows(uint64_t begin, uint64_t end) const {
    for (uint64_t position = begin; position < end; ++position) {
      prefetch(position + kRowsAhead);
      Element* out = out_row(position);
      if (!has_row(pool_, position)) {
        std::fill_n(out, pool_.width, Element());
        continue;
      }
      const Element* row = row_at(position);
      by_blocks([&](auto size, uint64_t column) {
        std::memcpy(out + column, row + column, size * sizeof(Element));
      });
    }
  }

  // Reading a row costs about as much as writing one, so a chunk's place in the work is its first
  // position plus its bag. Does those in [begin, end), and returns whether it met a long bag.
  [[nodiscard]] bool sum_chunks(uint64_t begin, uint64_t end) const {
    const auto bags = std::views::iota(uint32_t{0}, static_cast<uint32_t>(pool_.bags));
    const auto ends_before = [&](uint32_t bag) { return start_of(bag + 1) + bag < begin; };
    bool met_long_bag = false;
    for (uint64_t bag = std::ranges::partition_point(bags, ends_before) - bags.begin();
         bag < pool_.bags && start_of(bag) + bag < end; ++bag) {
      const uint64_t first = start_of(bag);
      const uint64_t last = start_of(bag + 1);
      if (last - first <= kChunk) {
        if (first + bag >= begin) {
          sum(first, last, divisor_of(bag), out_row(bag));
        }
        continue;
      }
      met_long_bag = true;
      for (uint64_t chunk = first; chunk < last; chunk += kChunk) {
        if (chunk + bag >= begin && chunk + bag < end) {
          sum(chunk, std::min(chunk + kChunk, last), 1, partial(chunk, first));
        }
      }
    }
    return met_long_bag;
  }

  void finish_long_bags(uint64_t begin, uint64_t end) const {
    for (uint64_t bag = begin; bag < end; ++bag) {
      const uint64_t first = start_of(bag);
      const uint64_t last = start_of(bag + 1);
      if (last - first <= kChunk) {
        continue;
      }
      Real* total = partial(first, first);
      for (uint64_t chunk = first + kChunk; chunk < last; chunk += kChunk) {
        std::transform(total, total + pool_.width, partial(chunk, first), total, std::plus());
      }
      std::transform(
          total, total + pool_.width, out_row(bag),
          [divisor = divisor_of(bag)](Real sum) { return narrow<Element>(sum / divisor); });
    }
  }

 private:
  [[nodiscard]] uint64_t start_of(uint64_t bag) const { return pool_.offsets[bag]; }

  [[nodiscard]] const Element* row_at(uint64_t position) const {
    return static_cast<const Element*>(pool_.table) + (pool_.rows[position] * pool_.row_stride);
  }

  [[nodiscard]] Element* out_row(uint64_t bag) const {
    return static_cast<Element*>(pool_.out) + (bag * out_stride_);
  }

  [[nodiscard]] Real* partial(uint64_t chunk, uint64_t first) const {
    return static_cast<Real*>(pool_.scratch) + (scratch_row(chunk, first) * pool_.width);
  }

  void prefetch(uint64_t position) const {
    if (position < pool_.count && has_row(pool_, position)) {
      prefetch_row(row_at(position), pool_.width * sizeof(Element));
    }
  }

  // Also reports it to the caller.
  [[nodiscard]] Real divisor_of(uint64_t bag) const {
    if (pool_.divisors == nullptr) {
      return 1;
    }
    return static_cast<Real*>(pool_.divisors)[bag] =
               static_cast<Real>(mean_divisor(pool_, start_of(bag), start_of(bag + 1)));
  }

  // Calls body(size, column) for blocks of columns whose constant size fits the registers.
  template <class Body>
  void by_blocks(const Body& body) const {
    uint64_t column = 0;
    const auto take = [&](auto size) {
      for (; column + size <= pool_.width; column += size) {
        body(size, column);
      }
    };
    take(std::integral_constant<uint64_t, 64>());
    take(std::integral_constant<uint64_t, 16>());
    take(std::integral_constant<uint64_t, 4>());
    take(std::integral_constant<uint64_t, 1>());
  }

  template <class Out>
  void sum(uint64_t begin, uint64_t end, Real divisor, Out* out) const {
    const auto* weights = static_cast<const Real*>(pool_.weights);
    by_blocks([&](auto size, uint64_t column) {
      // An array of vectors stays in registers, and one of numbers would not.
      constexpr uint64_t kLanes = std::min<uint64_t>(size, kVectorBytes / sizeof(Real));
      // NOLINTNEXTLINE(readability-redundant-typename): Clang needs it before version 16.
      using Lanes = typename VectorOf<Real, kLanes>::Type;
      Lanes sums[size / kLanes] = {};
      for (uint64_t position = begin; position < end; ++position) {
        if (column == 0) {
          prefetch(position + kRowsAhead);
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

  PinionEmbeddingPool pool_;
  uint64_t out_stride_;
};

// See sum_chunks().
uint64_t items_of(const PinionEmbeddingPool& pool) {
  return pool.bags + (pool.offsets != nullptr ? pool.offsets[pool.bags] : 0);
}

// Returns whether it has left a long bag to finish.
bool pool_items(const PinionEmbeddingPool& pool, uint64_t out_stride, uint64_t begin, uint64_t end,
                VectorPath path) {
  bool met_long_bag = false;
  with_cpu_element(pool.type, [&]<class Element>(Element) {
    run_vectorised(path, [&](auto bytes) {
      const Pooler<Element, decltype(bytes)::value> pooler(pool, out_stride);
      if (pool.offsets == nullptr) {
        pooler.copy_rows(begin, end);
      } else {
        met_long_bag = pooler.sum_chunks(begin, end);
      }
    });
  });
  return met_long_bag;
}

void finish_bags(const PinionEmbeddingPool& pool, uint64_t out_stride, uint64_t begin, uint64_t end,
                 VectorPath path) {
  with_cpu_element(pool.type, [&]<class Element>(Element) {
    run_vectorised(path, [&](auto bytes) {
      Pooler<Element, decltype(bytes)::value>(pool, out_stride).finish_long_bags(begin, end);
    });
  });
}

}  // namespace

void pool_alone(const PinionEmbeddingPool& pool, VectorPath path) {
  if (pool_items(pool, 0, 0, items_of(pool), path)) {
    finish_bags(pool, 0, 0, pool.bags, path);
  }
}

void cpu_pool(std::span<const PinionEmbeddingPool> pools, uint64_t out_stride,
              const PinionThreads& threads, VectorPath path) {
  std::atomic<bool> has_long_bag = false;
  SharedWork(threads, pools, kElementsPerThread, [](const PinionEmbeddingPool& pool) {
    return SharedWork::Size{items_of(pool), row_cost(pool.width)};
  }).run([&](const SharedWork::Piece& piece) {
    if (pool_items(pools[piece.job], out_stride, piece.begin, piece.end, path)) {
      has_long_bag = true;
    }
  });
  if (has_long_bag) {
    SharedWork(threads, pools, kElementsPerThread, [](const PinionEmbeddingPool& pool) {
      return SharedWork::Size{pool.offsets != nullptr ? pool.bags : 0, row_cost(pool.width)};
    }).run([&](const SharedWork::Piece& piece) {
      finish_bags(pools[piece.job], out_stride, piece.begin, piece.end, path);
    });
  }
}

void cpu_scatter(const Scatter& scatter, const PinionThreads& threads) {
  const auto& [table, rows, from, from_stride, row_bytes] = scatter;
  Partition(threads, rows.size(), grain_for(row_bytes / sizeof(float)))
      .run([&](int32_t, uint64_t begin, uint64_t end) {
        for (uint64_t i = begin; i < end; ++i) {
          prefetch_row(table + (rows[std::min(i + kRowsAhead, end - 1)] * row_bytes), row_bytes);
          std::memcpy(table + (rows[i] * row_bytes), from + (i * from_stride), row_bytes);
        }
      });
}

}  // namespace pinion::embedding
