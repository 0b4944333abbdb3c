// The first pass scatters edges into one region per block of targets. Blocks are few, so the writes
// are sequential. The second pass sorts each region while it is cached. Both passes are stable.
#include "backend/graph/packing.h"

#include <pinion/threads.hpp>

#include <algorithm>
#include <bit>
#include <vector>

namespace pinion::graph {
namespace {

constexpr uint64_t kFewestPacked = uint64_t{1} << 16U;
constexpr uint64_t kBlocks = 256;

struct Region {
  uint64_t begin;
  uint64_t end;
};

// `offsets` gives each link's target among `lists`, and `scratch` is as large as the region.
void sort_region(std::span<EdgeList> lists, Region region, Link* links, const uint16_t* offsets,
                 Link* scratch) {
  std::ranges::fill(lists, EdgeList{});
  for (uint64_t i = region.begin; i < region.end; ++i) {
    ++lists[offsets[i]].count;
  }
  uint64_t start = region.begin;
  for (EdgeList& list : lists) {
    list.start = start;
    start += std::exchange(list.count, 0);
  }
  std::copy(links + region.begin, links + region.end, scratch);
  for (uint64_t i = region.begin; i < region.end; ++i) {
    EdgeList& list = lists[offsets[i]];
    links[list.start + list.count++] = scratch[i - region.begin];
  }
}

}  // namespace

std::optional<Adjacency> pack(const NewEdges& edges, const PinionThreads& threads) {
  const uint64_t count = edges.targets.size();
  if (count < kFewestPacked || !edges.times.empty() || !edges.weights.empty()) {
    return std::nullopt;
  }
  const uint64_t shift = std::min<uint64_t>(std::bit_width(edges.nodes / kBlocks), 16);
  const uint64_t blocks = (edges.nodes >> shift) + 1;
  const Partition by_edges(threads, count, kFewestPacked / 2);
  std::vector<std::vector<uint32_t>> places(by_edges.parts(), std::vector<uint32_t>(blocks));
  by_edges.run([&](int32_t part, uint64_t begin, uint64_t end) {
    for (const uint32_t target : edges.targets.subspan(begin, end - begin)) {
      ++places[part][target >> shift];
    }
  });
  std::vector<Region> regions(blocks);
  uint64_t largest = 0;
  for (uint64_t block = 0, next = 0; block < blocks; ++block) {
    regions[block].begin = next;
    for (std::vector<uint32_t>& own : places) {
      next += std::exchange(own[block], next);
    }
    regions[block].end = next;
    largest = std::max(largest, next - regions[block].begin);
  }
  const Partition by_blocks(threads, blocks, 1);
  if (largest * by_blocks.parts() > count / 4) {  // the scratch memory would be too much
    return std::nullopt;
  }

  Adjacency graph{
      .edges = count, .lists = Array<EdgeList>(edges.nodes), .links = Array<Link>(count)};
  const Array<uint16_t> offsets(count);
  const Array<Link> scratch(largest * by_blocks.parts());
  by_edges.run([&](int32_t part, uint64_t begin, uint64_t end) {
    uint32_t* next = places[part].data();
    Link* links = graph.links.begin();
    uint16_t* offset = offsets.begin();
    for (uint64_t i = begin; i < end; ++i) {
      const uint64_t place = next[edges.targets[i] >> shift]++;
      __builtin_prefetch(links + place + 8, 1);
      __builtin_prefetch(offset + place + 32, 1);
      links[place] = {.source = edges.sources[i], .id = static_cast<uint32_t>(i)};
      offset[place] = edges.targets[i] & ((1U << shift) - 1);
    }
  });
  if (edges.free_ends) {
    edges.free_ends();
  }
  by_blocks.run([&](int32_t part, uint64_t /*begin*/, uint64_t /*end*/) {
    // Round-robin for balance: high-degree nodes appear early, and so cluster in the first blocks.
    for (uint64_t block = part; block < blocks; block += by_blocks.parts()) {
      const std::span lists(graph.lists.begin() + (block << shift),
                            graph.lists.begin() + std::min((block + 1) << shift, edges.nodes));
      sort_region(lists, regions[block], graph.links.begin(), offsets.begin(),
                  scratch.begin() + (largest * part));
    }
  });
  return graph;
}

}  // namespace pinion::graph
