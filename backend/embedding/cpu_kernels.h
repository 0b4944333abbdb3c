// The embedding extension's operations and the steps round them, for memory that the CPU can
// address. They also take FLOAT64, and then have doubles wherever the extension has floats. No
// result depends on the number of threads or on the vector path.
#pragma once

#include <pinion/embedding_extension.h>

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <span>

#include "backend/hash/vector_path.h"

namespace pinion::embedding {

using hash::best_vector_path;
using hash::VectorPath;

void cpu_pool(const PinionEmbeddingPool& pool, const PinionThreads& threads,
              VectorPath path = best_vector_path());

// A bijection in which each bit of the input changes each bit of the output.
inline uint64_t mix64(uint64_t word) {
  word = (word ^ (word >> 30U)) * 0xBF58476D1CE4E5B9;
  word = (word ^ (word >> 27U)) * 0x94D049BB133111EB;
  return word ^ (word >> 31U);
}

// If the step is on a copy of some rows of a weight, `places` has their numbers there.
void cpu_step(const PinionEmbeddingStep& step, const PinionThreads& threads,
              VectorPath path = best_vector_path(), const int64_t* places = nullptr);

// The distribution of a new row's elements: shift + scale * x. Here x is uniform in [0, 1), or else
// standard normal and truncated to [low, high].
struct Initializer {
  bool uniform = false;
  double scale = 1;
  double shift = 0;
  double low = -INFINITY;
  double high = INFINITY;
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
                                      uint64_t limit, const PinionThreads& threads);

// Turns the rows of a forward pass into the bags of its backward pass.
struct Grouping {
  std::span<const int64_t> rows;         // fewer than 2^32
  uint64_t row_count;                    // below 2^32; rows out of bounds are left out
  std::span<const int64_t> bag_offsets;  // or empty, if each position is a bag
  uint64_t* scratch;                     // two for each position

  // Each has room for one more element than there are positions.
  int64_t* distinct;   // receives the rows, sorted
  int64_t* offsets;    // where each one's positions start in the two arrays below, and the end
  int64_t* positions;  // or null
  int64_t* bags;
};

// Returns the number of distinct rows.
uint64_t cpu_group(const Grouping& grouping, const PinionThreads& threads);

}  // namespace pinion::embedding
