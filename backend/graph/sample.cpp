#include "backend/graph/sample.h"

#include <pinion/threads.hpp>

#include <algorithm>
#include <array>
#include <atomic>
#include <new>
#include <stdexcept>
#include <string>

#include "backend/graph/choice.h"

namespace pinion::graph {
namespace {

constexpr uint64_t kNodesPerThread = 512;
constexpr uint64_t kTargetsAhead = 12;
constexpr uint64_t kSearchedTogether = 32;

// A branchless binary search that counts the sorted timestamps up to `limit`.
struct Search {
  const int64_t* first;
  uint32_t count;
  int64_t limit;

  [[nodiscard]] uint32_t result(const int64_t* start) const {
    return count == 0 ? 0 : (first - start) + (*first <= limit ? 1 : 0);
  }
};

// Each step in a long list misses the cache, so the searches take turns and their misses overlap.
void run_together(std::span<Search> searches) {
  uint32_t longest = 0;
  for (const Search& each : searches) {
    longest = std::max(longest, each.count);
  }
  for (; longest > 1; longest -= longest / 2) {
    for (Search& each : searches) {
      const uint32_t half = each.count / 2;
      each.first += each.first[half] <= each.limit ? half : 0;
      each.count -= half;
      __builtin_prefetch(each.first + (each.count / 2));
    }
  }
}

// The number of edges at the end of `links` that hold its last `wanted` candidates.
uint32_t count_last(std::span<const Link> links, uint64_t wanted, Exclusions::Sources excluded) {
  if (excluded.empty()) {
    return std::min<uint64_t>(wanted, links.size());
  }
  uint32_t count = 0;
  for (; wanted > 0 && count < links.size(); ++count) {
    wanted -= excluded.contains(links[links.size() - 1 - count].source) ? 0 : 1;
  }
  return count;
}

void resize(Sample::Edges& edges, uint64_t size) {
  edges.sources.resize(size);
  edges.targets.resize(size);
  edges.ids.resize(size);
}

}  // namespace

void Sample::start(std::span<const uint64_t> known, const Rules& rules) {
  rules_ = rules;
  spent_ = 0;
  nodes_.resize(known.size());
  for (size_t type = 0; type < known.size(); ++type) {
    nodes_[type].set.reset(known[type], rules.disjoint);
    nodes_[type].counts.clear();
  }
}

void Sample::spend(uint64_t count) {
  if (count > kMaxSampled - spent_) {
    throw std::length_error("a sample holds at most " + std::to_string(kMaxSampled) +
                            " seeds and edges; use fewer seeds or smaller fan-outs");
  }
  spent_ += count;
}

void Sample::add_seeds(uint64_t type, std::span<const int64_t> nodes) {
  auto origin = static_cast<uint32_t>(spent_);
  spend(nodes.size());
  for (const int64_t node : nodes) {
    nodes_[type].set.add_seed(node < 0 ? kNoNode : static_cast<uint32_t>(node), origin++);
  }
}

void Sample::find_ranges(const Step& step, const PinionThreads& threads) {
  const Adjacency& graph = *step.relation.edges;
  const std::span targets =
      nodes_[step.relation.target_type].set.nodes().subspan(step.begin, step.end - step.begin);
  ranges_.resize(targets.size() + 1);
  Partition(threads, targets.size(), kNodesPerThread)
      .run([&](int32_t /*part*/, uint64_t begin, uint64_t end) {
        static constexpr EdgeList kNone{};
        const auto list_at = [&](uint64_t i) -> const EdgeList& {
          const uint32_t node = targets[std::min(i, end - 1)];
          return node < graph.lists.size() ? graph.lists[node] : kNone;
        };
        const bool timed = graph.timed && graph.edges > 0;
        uint64_t narrowed = begin;
        for (uint64_t i = begin; i < end; ++i) {
          __builtin_prefetch(&list_at(i + (3 * kTargetsAhead)));
          const EdgeList& list = list_at(i);
          ranges_[i] = {.start = list.start, .skipped = 0, .degree = list.count, .offset = 0};
          if (timed) {
            for (const uint32_t edge : {0U, list.count / 2, list.count}) {
              __builtin_prefetch(graph.times.begin() + list.start + edge);
            }
            if (i == narrowed + kSearchedTogether + kTargetsAhead) {
              narrowed = narrow_to_times(step, narrowed, end);
            }
          }
        }
        while (timed && narrowed < end) {
          narrowed = narrow_to_times(step, narrowed, end);
        }
      });
}

// Narrows the first kSearchedTogether of these ranges, which are whole lists, to what their seeds'
// times allow. Returns the next range.
uint64_t Sample::narrow_to_times(const Step& step, uint64_t begin, uint64_t end) {
  const Relation& relation = step.relation;
  const Adjacency& graph = *relation.edges;
  const NodeSet& set = nodes_[relation.target_type].set;
  const std::span ranges(ranges_.begin() + begin, std::min(end - begin, kSearchedTogether));
  const size_t count = ranges.size();
  const bool has_window = !relation.floors.empty();

  std::array<Search, 2 * kSearchedTogether> searches;  // for the limits, and then the floors
  for (size_t i = 0; i < count; ++i) {
    const Range& range = ranges[i];
    const uint32_t origin = set.origins()[step.begin + begin + i];
    // A search reads one timestamp even of an empty list, which may start at the array's end.
    const int64_t* times = graph.times.begin() + (range.degree > 0 ? range.start : 0);
    searches[i] = {.first = times, .count = range.degree, .limit = relation.limits[origin]};
    if (has_window) {
      searches[count + i] = {
          .first = times, .count = range.degree, .limit = relation.floors[origin]};
    }
  }
  run_together(std::span(searches).first(has_window ? 2 * count : count));

  for (size_t i = 0; i < count; ++i) {
    Range& range = ranges[i];
    const int64_t* times = graph.times.begin() + range.start;
    const uint32_t stop = searches[i].result(times);
    if (rules_.last && step.fanout >= 0) {
      range.skipped = stop - count_last({graph.links.begin() + range.start, stop}, step.fanout,
                                        relation.excluded.of(set.nodes()[step.begin + begin + i]));
    }
    if (has_window) {
      range.skipped = std::clamp(searches[count + i].result(times), range.skipped, stop);
    }
    range.degree = stop - range.skipped;
  }
  return begin + count;
}

void Sample::assign_offsets(const Step& step) {
  const uint64_t fanout = std::min(static_cast<uint64_t>(step.fanout), kMaxSampled + 1);
  const bool repeats = rules_.replace && step.fanout >= 0;
  uint64_t total = 0;
  for (Range& range : std::span(ranges_.begin(), ranges_.size() - 1)) {
    const uint64_t count =
        repeats && range.degree > 0 ? fanout : std::min<uint64_t>(range.degree, fanout);
    range.offset = total;
    total += count;
  }
  spend(total);
  ranges_.end()[-1].offset = total;
}

// Fills the end of `edges`. Its sources are still node numbers, not positions. A node's picks are
// kept in `ids` while their links are prefetched. Returns whether exclusion has left gaps, whose
// sources are kNoNode.
bool Sample::pick(const Step& step, const Edges& edges, const PinionThreads& threads) {
  const Adjacency& graph = *step.relation.edges;
  const NodeSet& set = nodes_[step.relation.target_type].set;
  const Range* ranges = ranges_.begin();
  const uint64_t start = edges.ids.size() - ranges_.end()[-1].offset;
  uint32_t* sources = edges.sources.begin() + start;
  uint32_t* targets = edges.targets.begin() + start;
  uint32_t* ids = edges.ids.begin() + start;
  const bool repeats = rules_.replace && step.fanout >= 0;
  const Partition partition(threads, step.end - step.begin, kNodesPerThread);
  std::atomic<bool> has_gaps = false;
  std::atomic<bool> lacks_memory = false;

  const auto draw = [&](uint64_t i, Chooser& chooser) {
    const Range& range = ranges[i];
    const std::span picks(ids + range.offset, ids + ranges[i + 1].offset);
    if (picks.empty()) {
      return;
    }
    const Candidates candidates{.links = &graph.links[range.start + range.skipped],
                                .weights = graph.weighted ? &graph.weights[range.start] : nullptr,
                                .first = range.skipped,
                                .count = range.degree,
                                .excluded = step.relation.excluded.of(set.nodes()[step.begin + i])};
    const size_t filled = chooser.choose(picks, candidates, repeats, Draws(step.seed, i));
    if (filled < picks.size()) {
      std::ranges::fill(picks.subspan(filled), kNoNode);
      has_gaps = true;
    }
    for (const uint32_t pick : picks.first(filled)) {
      __builtin_prefetch(candidates.links + pick);
    }
  };
  const auto follow = [&](uint64_t i) {
    const Link* links = graph.links.begin() + ranges[i].start + ranges[i].skipped;
    const uint32_t end = ranges[i + 1].offset;
    for (uint32_t edge = ranges[i].offset; edge < end; ++edge) {
      const Link link = ids[edge] != kNoNode ? links[ids[edge]] : Link{.source = kNoNode, .id = 0};
      sources[edge] = link.source;
      targets[edge] = step.begin + i;
      ids[edge] = link.id;
    }
    if (rules_.disjoint) {
      std::fill(origins_.begin() + ranges[i].offset, origins_.begin() + end,
                set.origins()[step.begin + i]);
    }
  };
  const auto run_part = [&](uint64_t begin, uint64_t end) {
    Chooser chooser;
    for (uint64_t i = begin; i < end + kTargetsAhead; ++i) {
      if (graph.weighted && i + kTargetsAhead < end) {
        const Range& later = ranges[i + kTargetsAhead];
        const Weight* weights = graph.weights.begin() + later.start + later.skipped;
        for (uint64_t quarter = 0; quarter <= 4; ++quarter) {
          __builtin_prefetch(weights + (later.degree * quarter / 4));
        }
      }
      if (i < end) {
        draw(i, chooser);
      }
      if (i >= begin + kTargetsAhead) {
        follow(i - kTargetsAhead);
      }
    }
  };
  partition.run([&](int32_t /*part*/, uint64_t begin, uint64_t end) {
    try {
      run_part(begin, end);
    } catch (const std::bad_alloc&) {
      lacks_memory = true;
    }
  });
  if (lacks_memory) {
    throw std::bad_alloc();
  }
  return has_gaps;
}

// The current step's edges begin at `start`.
void Sample::close_gaps(Edges& edges, uint64_t start) {
  uint64_t kept = start;
  for (uint64_t edge = start; edge < edges.ids.size(); ++edge) {
    edges.sources[kept] = edges.sources[edge];
    edges.targets[kept] = edges.targets[edge];
    edges.ids[kept] = edges.ids[edge];
    if (rules_.disjoint) {
      origins_[kept - start] = origins_[edge - start];
    }
    kept += edges.sources[kept] != kNoNode ? 1 : 0;
  }
  spent_ -= edges.ids.size() - kept;
  resize(edges, kept);
}

void Sample::induce(const Relation& relation, Edges& edges, const PinionThreads& threads) {
  NodeSet& sources = nodes_[relation.source_type].set;
  const NodeSet& targets = nodes_[relation.target_type].set;
  const uint64_t count = targets.nodes().size();
  sources.reserve(0);
  find_ranges({.relation = relation, .fanout = -1, .seed = 0, .begin = 0, .end = count}, threads);
  spent_ -= edges.ids.size();
  resize(edges, 0);
  edges.counts.clear();
  const Link* links = relation.edges->links.begin();
  for (uint32_t target = 0; target < count; ++target) {
    __builtin_prefetch(links + ranges_[std::min(target + kTargetsAhead, count - 1)].start);
    const uint32_t origin = rules_.disjoint ? targets.origins()[target] : 0;
    const Range& range = ranges_[target];
    const Exclusions::Sources excluded = relation.excluded.of(targets.nodes()[target]);
    for (const Link link : std::span(links + range.start + range.skipped, range.degree)) {
      const uint32_t source = sources.find(link.source, origin);
      if (source != kNoNode && !excluded.contains(link.source)) {
        spend(1);
        edges.sources.push_back(source);
        edges.targets.push_back(target);
        edges.ids.push_back(link.id);
      }
    }
  }
}

void Sample::run(std::span<const Relation> relations, uint64_t hops, const PinionThreads& threads) {
  edges_.resize(relations.size());
  for (Edges& edges : edges_) {
    resize(edges, 0);
    edges.counts.clear();
  }
  std::vector<uint64_t> ends(nodes_.size());  // of the last hop's nodes
  const auto end_hop = [&] {
    for (size_t type = 0; type < nodes_.size(); ++type) {
      const uint64_t size = nodes_[type].set.nodes().size();
      nodes_[type].counts.push_back(static_cast<int64_t>(size - std::exchange(ends[type], size)));
    }
  };
  end_hop();
  for (uint64_t hop = 0; hop < hops; ++hop) {
    for (size_t index = 0; index < relations.size(); ++index) {
      const Relation& relation = relations[index];
      const uint64_t end = ends[relation.target_type];
      const Step step{.relation = relation,
                      .fanout = relation.fanouts[hop],
                      .seed = relation.seed + hop,
                      .begin = end - nodes_[relation.target_type].counts.back(),
                      .end = end};
      find_ranges(step, threads);
      assign_offsets(step);
      Edges& edges = edges_[index];
      const uint64_t start = edges.ids.size();
      if (const uint64_t count = ranges_.end()[-1].offset; count > 0) {
        resize(edges, start + count);
        origins_.resize(rules_.disjoint ? count : 0);
        if (pick(step, edges, threads)) {
          close_gaps(edges, start);
        }
        nodes_[relation.source_type].set.add({edges.sources.begin() + start, edges.sources.end()},
                                             origins_.begin());
      }
      edges.counts.push_back(static_cast<int64_t>(edges.ids.size() - start));
    }
    end_hop();
  }
  for (size_t index = 0; rules_.induced && index < relations.size(); ++index) {
    induce(relations[index], edges_[index], threads);
  }
}

}  // namespace pinion::graph
