// Sums of one node's edge weights, as a binary tree over its edges.
//
// A block is 2^k edges that start at a multiple of 2^k. The sum of a block of several edges is kept
// at the last edge of its first half. Any range of edges is a few blocks, so no sum is ever
// subtracted from another, and the weights outside a range cannot round those inside it.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

namespace pinion::graph {

struct Weight {
  double own;
  double sum;  // of a block, once the node has all the block's edges
};

struct Block {
  uint32_t first;
  uint32_t size;

  [[nodiscard]] Block left() const { return {first, size / 2}; }
  [[nodiscard]] Block right() const { return {first + (size / 2), size / 2}; }
};

inline constexpr size_t kMostBlocks = 64;  // in one range

// In both functions, `weights` starts at the node's first edge.
inline double sum_of(const Weight* weights, Block block) {
  return block.size == 1 ? weights[block.first].own
                         : weights[block.first + (block.size / 2) - 1].sum;
}

// Computes the sums of the blocks that end with this edge.
inline void sum_blocks_up_to(Weight* weights, uint32_t edge) {
  const uint64_t end = uint64_t{edge} + 1;
  for (uint64_t size = 2; (end & (size - 1)) == 0; size *= 2) {
    const Block block{static_cast<uint32_t>(end - size), static_cast<uint32_t>(size)};
    weights[end - (size / 2) - 1].sum =
        sum_of(weights, block.left()) + sum_of(weights, block.right());
  }
}

// Calls visit(block) for the fewest blocks that make up the range, in order.
template <class Visit>
void for_blocks(uint32_t first, uint32_t end, const Visit& visit) {
  while (first < end) {
    const uint32_t largest = std::bit_floor(end - first);
    const uint32_t size = 1U << static_cast<uint32_t>(std::countr_zero(first | largest));
    visit(Block{first, size});
    first += size;
  }
}

}  // namespace pinion::graph
