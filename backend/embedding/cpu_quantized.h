// Makes and expands quantised rows, in memory that the CPU can address.
#pragma once

#include <pinion/embedding_extension.h>
#include <pinion/hash_extension.h>

#include <cstdint>

#include "backend/hash/vector_path.h"

namespace pinion::embedding {

struct Quantize {
  const float* rows;
  uint64_t count;
  uint64_t width;
  uint32_t bits;
  uint8_t* out;
};

// Returns the first row that has no finite form, or -1.
int64_t cpu_quantize(const Quantize& request, const PinionThreads& threads);

void cpu_expand(const PinionEmbeddingExpand& expand, const PinionThreads& threads,
                hash::VectorPath path = hash::best_vector_path());

// The same for the rows that `lookup` finds, in one pass. Neither request has `rows`.
void cpu_find_and_expand(const PinionHashLookup& lookup, const PinionEmbeddingExpand& expand,
                         const PinionThreads& threads);

}  // namespace pinion::embedding
