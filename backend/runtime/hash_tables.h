// Hash tables in device memory: through the driver's extension, or else by the CPU's kernels.
#pragma once

#include <pinion/hash_extension.h>

#include <cstdint>

#include "backend/runtime/runtime.h"
#include "backend/runtime/stream.h"

namespace pinion {

// Returns the first position whose key also occurs earlier, or -1.
int64_t build_table(Runtime& runtime, const Stream& stream, const PinionHashBuild& build);

void look_up(Runtime& runtime, const Stream& stream, const PinionHashLookup& lookup);

void append_keys(Runtime& runtime, const Stream& stream, const PinionHashUpdate& update);

void erase_keys(Runtime& runtime, const Stream& stream, const PinionHashUpdate& update);

void rehash_table(Runtime& runtime, const Stream& stream, const PinionHashRehash& rehash);

}  // namespace pinion
