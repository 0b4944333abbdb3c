#include "backend/graph/adjacency.h"

#include <pinion/threads.hpp>

#include <algorithm>
#include <utility>

#include "backend/graph/packing.h"

namespace pinion::graph {
namespace {

constexpr uint64_t kEdgesPerThread = 4096;
constexpr uint64_t kMostShares = 16;  // each share's thread scans all the targets
constexpr uint64_t kMostSpare = (uint64_t{1} << 24U) - 1;
constexpr uint64_t kListsAhead = 16;

// Lists that share a cache line belong to the same thread.
uint64_t owner_of(uint32_t node, uint64_t shares) {
  const uint32_t hash = (node >> 2U) * 0x9E3779B1U;
  return (hash * shares) >> 32U;
}

}  // namespace

template <class Work>
void Addition::for_shares(const Work& work) {
  Partition(threads_, shares_.size(), 1).run([&](int32_t /*part*/, uint64_t begin, uint64_t end) {
    for (uint64_t share = begin; share < end; ++share) {
      work(share);
    }
  });
}

// Calls visit(edges) with the share's edges, a block at a time. They are selected without a branch.
template <class Visit>
void Addition::for_edges_of(uint64_t share, const Visit& visit) const {
  constexpr uint64_t kBlock = 4096;
  std::array<uint32_t, kBlock> own{};
  const uint64_t shares = shares_.size();
  for (uint64_t first = 0; first < edges_.targets.size(); first += kBlock) {
    uint64_t count = 0;
    for (uint64_t i = first; i < std::min(first + kBlock, edges_.targets.size()); ++i) {
      own[count] = i;
      const bool is_stored = edges_.weights.empty() || edges_.weights[i] > 0;
      count += static_cast<uint64_t>(owner_of(edges_.targets[i], shares) == share) &
               static_cast<uint64_t>(is_stored);
    }
    visit(std::span<const uint32_t>(own).first(count));
  }
}

Addition::Addition(Adjacency& graph, const NewEdges& edges, const PinionThreads& threads)
    : graph_(graph),
      edges_(edges),
      threads_(threads),
      packed_(graph.edges == 0 ? pack(edges, threads) : std::nullopt),
      shares_(std::min<uint64_t>(Partition(threads, edges.targets.size(), kEdgesPerThread).parts(),
                                 kMostShares)) {
  if (packed_) {
    return;
  }
  const uint64_t known = graph.lists.size();
  graph.lists.resize(std::max(known, edges.nodes));
  std::fill(graph.lists.begin() + known, graph.lists.end(), EdgeList{});
  for (Share& share : shares_) {
    share.touched.resize(std::min<uint64_t>(edges.targets.size(), edges.nodes) + 1);
  }
  for_shares([&](uint64_t share) { count(share); });
  try {
    reserve();
  } catch (...) {
    forget_counts();
    throw;
  }
}

uint64_t Addition::spare_for(uint64_t count) const {
  return graph_.edges == 0 ? 0 : std::min(count + 2, kMostSpare);
}

void Addition::count(uint64_t share) {
  EdgeList* lists = graph_.lists.begin();
  uint32_t* touched = shares_[share].touched.begin();
  uint64_t count = 0;
  for_edges_of(share, [&](std::span<const uint32_t> own) {
    for (uint64_t i = 0; i < own.size(); ++i) {
      __builtin_prefetch(
          lists + edges_.targets[own[std::min(i + (2 * kListsAhead), own.size() - 1)]], 1);
      const uint32_t target = touched[count] = edges_.targets[own[i]];
      count += lists[target].pending++ == 0 ? 1 : 0;
    }
  });
  uint64_t new_capacity = 0;
  uint64_t longest = 0;
  for (uint64_t i = 0; i < count; ++i) {
    __builtin_prefetch(lists + touched[std::min(i + kListsAhead, count - 1)]);
    const EdgeList& list = lists[touched[i]];
    const uint64_t size = uint64_t{list.count} + list.pending;
    new_capacity += list.pending > list.spare ? size + spare_for(size) : 0;
    longest = std::max(longest, size);
  }
  shares_[share].count = count;
  shares_[share].new_capacity = new_capacity;
  shares_[share].longest = longest;
}

void Addition::reserve() {
  const uint64_t used = end_ = graph_.links.size();
  for (Share& share : shares_) {
    end_ += std::exchange(share.new_capacity, end_);
    share.unsorted.resize(graph_.timed ? share.longest : 0);
  }
  graph_.times.resize(graph_.timed ? end_ : 0);
  graph_.weights.resize(graph_.weighted ? end_ : 0);
  graph_.links.resize(end_);
  graph_.links.resize(used);
}

void Addition::forget_counts() {
  for (const Share& share : shares_) {
    for (const uint32_t node : std::span(share.touched.begin(), share.count)) {
      graph_.lists[node].pending = 0;
    }
  }
}

void Addition::grow_lists(Share& share) {
  EdgeList* lists = graph_.lists.begin();
  const std::span touched(share.touched.begin(), share.count);
  uint64_t next = share.new_capacity;
  for (uint64_t i = 0; i < touched.size(); ++i) {
    __builtin_prefetch(lists + touched[std::min(i + (2 * kListsAhead), touched.size() - 1)]);
    const EdgeList& later = lists[touched[std::min(i + kListsAhead, touched.size() - 1)]];
    __builtin_prefetch(graph_.links.begin() + later.start + later.count);
    if (later.pending > later.spare) {
      __builtin_prefetch(graph_.links.begin() + later.start);
    }
    EdgeList& list = lists[touched[i]];
    if (list.pending <= list.spare) {
      list.spare -= list.pending;
      continue;
    }
    const auto move = [&](const auto& array) {
      if (array.size() > 0) {
        std::copy_n(array.begin() + list.start, list.count, array.begin() + next);
      }
    };
    move(graph_.links);
    move(graph_.times);
    move(graph_.weights);
    const uint64_t size = uint64_t{list.count} + list.pending;
    list.start = next;
    list.spare = spare_for(size);
    next += size + list.spare;
  }
}

void Addition::place(uint64_t share) {
  EdgeList* lists = graph_.lists.begin();
  Link* links = graph_.links.begin();
  const uint64_t first_id = graph_.edges;
  for_edges_of(share, [&](std::span<const uint32_t> own) {
    const auto list_of = [&](uint64_t i) -> EdgeList& {
      return lists[edges_.targets[own[std::min(i, own.size() - 1)]]];
    };
    for (uint64_t i = 0; i < own.size(); ++i) {
      __builtin_prefetch(&list_of(i + (3 * kListsAhead)), 1);
      const uint64_t later = list_of(i + kListsAhead).start + list_of(i + kListsAhead).count;
      __builtin_prefetch(links + later, 1);
      const uint64_t place = list_of(i).start + list_of(i).count++;
      links[place] = {.source = edges_.sources[own[i]],
                      .id = static_cast<uint32_t>(first_id + own[i])};
      if (graph_.timed) {
        __builtin_prefetch(graph_.times.begin() + later, 1);
        graph_.times[place] = edges_.times[own[i]];
      }
      if (graph_.weighted) {
        __builtin_prefetch(graph_.weights.begin() + later, 1);
        graph_.weights[place].own = edges_.weights[own[i]];
      }
    }
  });
}

// Merges the new edges into the list by time, and recomputes the weights' sums from there on.
void Addition::finish(const Share& share, EdgeList& list) {
  const uint64_t end = list.start + list.count;
  uint64_t first = end - std::exchange(list.pending, 0);
  int64_t* times = graph_.times.begin();
  if (graph_.timed && !std::is_sorted(times + first - (first > list.start ? 1 : 0), times + end)) {
    const int64_t earliest = *std::min_element(times + first, times + end);
    first = std::upper_bound(times + list.start, times + first, earliest) - times;
    const std::span entries(share.unsorted.begin(), end - first);
    for (uint64_t i = first; i < end; ++i) {
      entries[i - first] = {times[i], graph_.links[i], graph_.weighted ? graph_.weights[i].own : 0};
    }
    std::ranges::sort(entries, {},
                      [](const Entry& entry) { return std::pair(entry.time, entry.link.id); });
    for (uint64_t i = first; i < end; ++i) {
      times[i] = entries[i - first].time;
      graph_.links[i] = entries[i - first].link;
      if (graph_.weighted) {
        graph_.weights[i].own = entries[i - first].weight;
      }
    }
  }
  for (uint64_t i = first; graph_.weighted && i < end; ++i) {
    sum_blocks_up_to(&graph_.weights[list.start], i - list.start);
  }
}

void Addition::commit() noexcept {
  if (packed_) {
    graph_ = std::move(*packed_);
    return;
  }
  graph_.links.resize(end_);  // within its capacity
  for_shares([&](uint64_t index) {
    Share& share = shares_[index];
    grow_lists(share);
    place(index);
    for (uint64_t i = 0; i < share.count; ++i) {
      __builtin_prefetch(&graph_.lists[share.touched[std::min(i + kListsAhead, share.count - 1)]],
                         1);
      finish(share, graph_.lists[share.touched[i]]);
    }
  });
  shares_.clear();
  graph_.edges += edges_.targets.size();
}

}  // namespace pinion::graph
