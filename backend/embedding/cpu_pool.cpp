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

template <class Element>
class Pooler {
 public:
  using Real = RealOf<Element>;

  explicit Pooler(const PinionEmbeddingPool& pool) : pool_(pool) {}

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
    return static_cast<Element*>(pool_.out) + (bag * pool_.width);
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
      constexpr uint64_t kLanes = std::min<uint64_t>(size, 32 / sizeof(Real));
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
};

}  // namespace

void cpu_pool(const PinionEmbeddingPool& pool, const PinionThreads& threads, VectorPath path) {
  with_cpu_element(pool.type, [&]<class Element>(Element) {
    const auto run = [&](uint64_t size, const auto& body) {
      Partition(threads, size, grain_for(pool.width))
          .run([&](int32_t, uint64_t begin, uint64_t end) {
            hash::run_on(path, [&](auto) { body(Pooler<Element>(pool), begin, end); });
          });
    };
    if (pool.offsets == nullptr) {
      run(pool.bags, [](const auto& pooler, auto... range) { pooler.copy_rows(range...); });
      return;
    }
    std::atomic<bool> has_long_bag = false;
    run(pool.offsets[pool.bags] + pool.bags, [&](const auto& pooler, auto... range) {
      if (pooler.sum_chunks(range...)) {
        has_long_bag = true;
      }
    });
    if (has_long_bag) {
      run(pool.bags, [](const auto& pooler, auto... range) { pooler.finish_long_bags(range...); });
    }
  });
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
