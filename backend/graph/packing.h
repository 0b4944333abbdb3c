// Groups the first edges of a graph by target, faster than an Addition's random writes would.
#pragma once

#include <pinion/driver.h>

#include <optional>

#include "backend/graph/adjacency.h"

namespace pinion::graph {

// Nothing if the edges have times or weights, are few, or have most of their targets in one place.
std::optional<Adjacency> pack(const NewEdges& edges, const PinionThreads& threads);

}  // namespace pinion::graph
