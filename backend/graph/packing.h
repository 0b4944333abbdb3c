// Groups the first edges of a graph by target, faster than an Addition's random writes would.
#pragma once

#include <pinion/driver.h>

#include <optional>

#include "backend/graph/adjacency.h"

namespace pinion::graph {

// Returns nullopt if the edges have times or weights, are few, or crowd into one block of targets.
std::optional<Adjacency> pack(const NewEdges& edges, const PinionThreads& threads);

}  // namespace pinion::graph
