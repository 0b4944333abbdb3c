// The embedding extension's operations and the steps round them, for memory that the CPU can
// address. They also take FLOAT64, and then have doubles wherever the extension has floats. No
// result depends on the number of threads or on the vector path.
#pragma once

#include <pinion/embedding_extension.h>
#include <pinion/embedding_initializer.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <span>

#include "backend/hash/vector_path.h"

namespace pinion::embedding {

using hash::best_vector_path;
using hash::VectorPath;

// `out_stride` is as in PinionEmbeddingPools. Here the pools may differ in type.
void cpu_pool(std::span<const PinionEmbeddingPool> pools, uint64_t out_stride,
              const PinionThreads& threads, VectorPath path = best_vector_path());

inline uint64_t mix64(uint64_t word) {
  return pinion_mix64(word);
}

struct CpuStep {
  PinionEmbeddingStep step;
  // If this has bags, they are the gradient's rows, and each is applied as soon as it is summed.
  // Neither its `out` nor the step's `gradient` is used.
  PinionEmbeddingPool sums{};
  // If the step is on a copy of some rows of a weight, this has their numbers there.
  const int64_t* places = nullptr;
};

// The steps may differ in type and rule.
void cpu_step(std::span<const CpuStep> steps, const PinionThreads& threads,
              VectorPath path = best_vector_path());

// The distribution of a new row's elements: shift + scale * x. Here x is uniform in [0, 1), or else
// standard normal and truncated to [low, high].
struct Initializer {
  bool uniform = false;
  double scale = 1;
  double shift = 0;
  double low = -INFINITY;
  double high = INFINITY;

  // No normal number is drawn further out than this.
  [[nodiscard]] bool is_truncated() const { return !uniform && (low > -7 || high < 7); }
};

struct Initialize {
  std::span<const uint64_t> keys;  // each stands for a key's value
  uint64_t seed;
  Initializer initializer;
  PinionType type;
  uint64_t width;
  void* out;  // receives a row for each key
};

// Draws numbers that depend only on the seed, the initializer, the key and the column.
void cpu_initialize(const Initialize& request, const PinionThreads& threads,
                    VectorPath path = best_vector_path());

struct Scatter {
  std::byte* table;  // contiguous
  std::span<const int64_t> rows;
  const std::byte* from;
  uint64_t from_stride;  // in bytes; may be 0
  uint64_t row_bytes;
};

void cpu_scatter(const Scatter& scatter, const PinionThreads& threads);

// Sorts by the high halves, which are all below `limit`, and keeps the order of equals. Returns the
// one of the two equally long buffers that has the result.
std::span<uint64_t> sort_by_high_half(std::span<uint64_t> items, std::span<uint64_t> spare,
                                      uint64_t limit);

// Turns the rows of a forward pass into the bags of its backward pass.
struct Grouping {
  std::span<const int64_t> rows;           // fewer than 2^32
  uint64_t row_count;                      // below 2^32; rows out of bounds are left out
  std::span<const int64_t> bag_offsets{};  // or empty, if each position is a bag
  // At most one of these is set, and has an element for each position. The first has the per-sample
  // weights. The second is for a mean, and is negative where that did not count the position.
  const void* weights = nullptr;
  const int64_t* counted = nullptr;
  bool has_doubles = false;     // in place of floats
  uint64_t* scratch = nullptr;  // scratch_size() elements

  // Each has room for one more element than there are positions.
  int64_t* distinct = nullptr;  // receives the rows, sorted
  int64_t* offsets = nullptr;   // where each one's positions start in the next two, and the end
  int64_t* bags = nullptr;
  void* factors = nullptr;  // of the bags' gradients; only with `weights` or `counted`

  uint64_t groups = 0;  // receives the number of distinct rows

  [[nodiscard]] bool has_factors() const { return weights != nullptr || counted != nullptr; }
  [[nodiscard]] uint64_t scratch_size() const {
    return (2 * rows.size()) + (has_factors() ? std::max(rows.size(), bag_offsets.size()) : 0);
  }
};

void cpu_group(std::span<Grouping> groupings, const PinionThreads& threads);

}  // namespace pinion::embedding
