#include <pinion/threads.hpp>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <ranges>

#include "backend/embedding/cpu_kernels.h"
#include "backend/embedding/cpu_sums.h"
#include "backend/embedding/rules.h"

namespace pinion::embedding {
namespace {

template <class Element, class Shape>
class Pooler {
 public:
  using Real = RealOf<Element>;

  Pooler(const PinionEmbeddingPool& pool, uint64_t out_stride, Shape shape)
      : pool_(pool),
        rows_(pool, shape, kBytesAheadOfPool),
        out_stride_(out_stride != 0 ? out_stride : pool.width) {}

  void copy_rows(uint64_t begin, uint64_t end) const {
    rows_.start_at(begin);
    for (uint64_t position = begin; position < end; ++position) {
      rows_.prefetch_after(position);
      Element* out = out_row(position);
      if (!has_row(pool_, position)) {
        std::fill_n(out, pool_.width, Element());
        continue;
      }
      const Element* row = rows_.row_at(position);
      rows_.by_blocks([&](auto size, uint64_t column) {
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
    uint64_t bag = std::ranges::partition_point(bags, ends_before) - bags.begin();
    rows_.start_at(begin - std::min(begin, bag));
    for (; bag < pool_.bags && start_of(bag) + bag < end; ++bag) {
      const uint64_t first = start_of(bag);
      const uint64_t last = start_of(bag + 1);
      if (last - first <= kChunk) {
        if (first + bag >= begin) {
          rows_.sum(first, last, divisor_of(bag), out_row(bag));
        }
        continue;
      }
      met_long_bag = true;
      for (uint64_t chunk = first; chunk < last; chunk += kChunk) {
        if (chunk + bag >= begin && chunk + bag < end) {
          rows_.sum(chunk, std::min(chunk + kChunk, last), 1, partial(chunk, first));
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

  [[nodiscard]] Element* out_row(uint64_t bag) const {
    return static_cast<Element*>(pool_.out) + (bag * out_stride_);
  }

  [[nodiscard]] Real* partial(uint64_t chunk, uint64_t first) const {
    return static_cast<Real*>(pool_.scratch) + (scratch_row(chunk, first) * pool_.width);
  }

  // Also reports it to the caller.
  [[nodiscard]] Real divisor_of(uint64_t bag) const {
    if (pool_.divisors == nullptr) {
      return 1;
    }
    return static_cast<Real*>(pool_.divisors)[bag] =
               static_cast<Real>(mean_divisor(pool_, start_of(bag), start_of(bag + 1)));
  }

  PinionEmbeddingPool pool_;
  RowSums<Element, Shape> rows_;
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
    run_on_rows<Element>(path, pool.width, [&]<class Shape>(Shape shape) {
      const Pooler<Element, Shape> pooler(pool, out_stride, shape);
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
      using Shape = RowShape<0, decltype(bytes)::value>;
      Pooler<Element, Shape>(pool, out_stride, {pool.width}).finish_long_bags(begin, end);
    });
  });
}

}  // namespace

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
  const uint64_t ahead = rows_in(kBytesAhead, row_bytes);
  Partition(threads, rows.size(), grain_for(row_bytes / sizeof(float)))
      .run([&](int32_t, uint64_t begin, uint64_t end) {
        for (uint64_t i = begin; i < end; ++i) {
          prefetch_row<true>(table + (rows[std::min(i + ahead, end - 1)] * row_bytes), row_bytes);
          std::memcpy(table + (rows[i] * row_bytes), from + (i * from_stride), row_bytes);
        }
      });
}

}  // namespace pinion::embedding
