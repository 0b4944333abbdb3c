// Finds keys in a table in opaque memory, downloading only the buckets and strings that they need.
#pragma once

#include <pinion/hash_extension.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "backend/runtime/device.h"
#include "backend/runtime/stream.h"

namespace pinion {

// Returns each query's row or -1. `queries`, `valid` and `query_text` are in host memory.
//
// Returns nothing if downloading the whole table and its strings is cheaper, by PartialDownload's
// costs. If it finds that out midway, as in a damaged table, it has spent at most that cost.
std::optional<std::vector<int64_t>> find_by_partial_download(Device& device, const Stream& stream,
                                                             const PinionHashLookup& lookup);

}  // namespace pinion
