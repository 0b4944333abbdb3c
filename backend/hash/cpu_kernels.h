// The hash extension's operations, for memory that the CPU can address.
#pragma once

#include <pinion/hash_extension.h>

#include <cstdint>

#include "backend/hash/vector_path.h"

namespace pinion::hash {

// Returns the first position whose key also stands earlier, or -1.
int64_t cpu_build(const PinionHashBuild& build, const PinionThreads& threads,
                  VectorPath path = best_vector_path());

void cpu_lookup(const PinionHashLookup& lookup, const PinionThreads& threads,
                VectorPath path = best_vector_path());

}  // namespace pinion::hash
