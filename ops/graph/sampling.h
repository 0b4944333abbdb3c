// Uniform sampling of a graph's edges.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <tuple>

namespace pinion {

// Node n has the edges from starts[n] up to starts[n + 1]. Picks `fanout` distinct ones for each of
// `nodes`, or all if it has no more or `fanout` is negative. A node of -1 has none.
//
// Returns the edges, and for each its node's position in `nodes`. They depend on the arguments
// alone, and not on the number of threads. All tensors are int64 vectors on the CPU.
std::tuple<at::Tensor, at::Tensor> sample_edges(const at::Tensor& starts, const at::Tensor& nodes,
                                                int64_t fanout, uint64_t seed);

}  // namespace pinion
