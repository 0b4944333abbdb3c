#include "backend/graph/sample.h"

#include <pinion/threads.hpp>

#include <algorithm>
#include <numeric>
#include <stdexcept>
#include <string>

#include "backend/graph/choice.h"

namespace pinion::graph {
namespace {

constexpr uint64_t kNodesPerThread = 512;
constexpr uint64_t kTargetsAhead = 12;

// Counts the sorted timestamps that are at most `limit`, by branchless binary search.
uint32_t count_up_to(const int64_t* times, uint32_t count, int64_t limit) {
  const int64_t* first = times;
  for (; count > 1; count -= count / 2) {
    first += first[count / 2] <= limit ? count / 2 : 0;
  }
  return (first - times) + (count > 0 && *first <= limit ? 1 : 0);
}

// The candidates are `degree` edges from `first`. `before` sums the node's earlier edges' weights.
void choose(std::span<uint32_t> picks, const Weight* first, uint32_t degree, double before,
            bool replace, Draws draws, Candidate* scratch) {
  if (!replace && picks.size() == degree) {
    std::iota(picks.begin(), picks.end(), 0);
  } else if (first != nullptr && replace) {
    choose_weighted(picks, {first, degree}, before, draws);
  } else if (first != nullptr) {
    choose_weighted_distinct(picks, {first, degree}, before, draws, scratch);
  } else if (replace) {
    std::ranges::generate(picks, [&] { return draws.below(degree); });
  } else {
    choose_distinct(picks, degree, draws);
  }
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
  const NodeSet& set = nodes_[step.relation.target_type].set;
  const std::span targets = set.nodes().subspan(step.begin, step.end - step.begin);
  ranges_.resize(targets.size() + 1);
  Partition(threads, targets.size(), kNodesPerThread)
      .run([&](int32_t /*part*/, uint64_t begin, uint64_t end) {
        static constexpr EdgeList kNone{};
        const auto list_at = [&](uint64_t i) -> const EdgeList& {
          const uint32_t node = targets[std::min(i, end - 1)];
          return node < graph.lists.size() ? graph.lists[node] : kNone;
        };
        for (uint64_t i = begin; i < end; ++i) {
          __builtin_prefetch(&list_at(i + (3 * kTargetsAhead)));
          Range range{.first = list_at(i).start, .degree = list_at(i).count, .offset = 0};
          if (graph.timed && graph.edges > 0) {
            const EdgeList& later = list_at(i + kTargetsAhead);
            for (const uint32_t edge : {0U, later.count / 2, later.count}) {
              __builtin_prefetch(graph.times.begin() + later.start + edge);
            }
            range.degree = count_up_to(graph.times.begin() + range.first, range.degree,
                                       step.relation.limits[set.origins()[step.begin + i]]);
            if (rules_.last && step.fanout >= 0 && step.fanout < range.degree) {
              range.first += range.degree - step.fanout;
              range.degree = step.fanout;
            }
          }
          ranges_[i] = range;
        }
      });
}

// Returns the largest number of edges that any one node samples.
uint64_t Sample::assign_offsets(const Step& step) {
  const uint64_t fanout = std::min(static_cast<uint64_t>(step.fanout), kMaxSampled + 1);
  const bool repeats = rules_.replace && step.fanout >= 0;
  uint64_t total = 0;
  uint64_t most = 0;
  for (Range& range : std::span(ranges_.begin(), ranges_.size() - 1)) {
    const uint64_t count =
        repeats && range.degree > 0 ? fanout : std::min<uint64_t>(range.degree, fanout);
    range.offset = total;
    total += count;
    most = std::max(most, count);
  }
  spend(total);
  ranges_.end()[-1].offset = total;
  return most;
}

// Fills the end of `edges`. Its sources are still node numbers, not positions. A node's picks are
// kept in `ids` while their links are prefetched.
void Sample::pick(const Step& step, const Edges& edges, uint64_t most,
                  const PinionThreads& threads) {
  const Adjacency& graph = *step.relation.edges;
  const NodeSet& set = nodes_[step.relation.target_type].set;
  const Range* ranges = ranges_.begin();
  const uint64_t start = edges.ids.size() - ranges_.end()[-1].offset;
  uint32_t* sources = edges.sources.begin() + start;
  uint32_t* targets = edges.targets.begin() + start;
  uint32_t* ids = edges.ids.begin() + start;
  const bool repeats = rules_.replace && step.fanout >= 0;
  const Partition partition(threads, step.end - step.begin, kNodesPerThread);
  const uint64_t heap = graph.weighted && !repeats && step.fanout >= 0 ? most : 0;
  std::vector<Candidate> scratch(heap * partition.parts());

  const auto draw = [&](uint64_t i, int32_t part) {
    const auto [first, degree, offset] = ranges[i];
    const std::span picks(ids + offset, ids + ranges[i + 1].offset);
    if (picks.empty()) {
      return;
    }
    const Weight* weights = graph.weighted ? &graph.weights[first] : nullptr;
    const bool has_earlier =
        graph.weighted && rules_.last && first > graph.lists[set.nodes()[step.begin + i]].start;
    choose(picks, weights, degree, has_earlier ? weights[-1].sum : 0, repeats, Draws(step.seed, i),
           scratch.data() + (heap * part));
    for (const uint32_t pick : picks) {
      __builtin_prefetch(graph.links.begin() + first + pick);
    }
  };
  const auto follow = [&](uint64_t i) {
    const Link* links = graph.links.begin() + ranges[i].first;
    const uint32_t end = ranges[i + 1].offset;
    for (uint32_t edge = ranges[i].offset; edge < end; ++edge) {
      const Link link = links[ids[edge]];
      sources[edge] = link.source;
      targets[edge] = step.begin + i;
      ids[edge] = link.id;
    }
    if (rules_.disjoint) {
      std::fill(origins_.begin() + ranges[i].offset, origins_.begin() + end,
                set.origins()[step.begin + i]);
    }
  };
  partition.run([&](int32_t part, uint64_t begin, uint64_t end) {
    for (uint64_t i = begin; i < end + kTargetsAhead; ++i) {
      if (graph.weighted && i + kTargetsAhead < end) {
        const Range& later = ranges[i + kTargetsAhead];
        for (uint64_t quarter = 0; quarter <= 4; ++quarter) {
          __builtin_prefetch(graph.weights.begin() + later.first + (later.degree * quarter / 4));
        }
      }
      if (i < end) {
        draw(i, part);
      }
      if (i >= begin + kTargetsAhead) {
        follow(i - kTargetsAhead);
      }
    }
  });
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
    __builtin_prefetch(links + ranges_[std::min(target + kTargetsAhead, count - 1)].first);
    const uint32_t origin = rules_.disjoint ? targets.origins()[target] : 0;
    for (const Link link : std::span(links + ranges_[target].first, ranges_[target].degree)) {
      if (const uint32_t source = sources.find(link.source, origin); source != kNoNode) {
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
      const uint64_t most = assign_offsets(step);
      const uint64_t count = ranges_.end()[-1].offset;
      Edges& edges = edges_[index];
      edges.counts.push_back(static_cast<int64_t>(count));
      if (count > 0) {
        resize(edges, edges.ids.size() + count);
        origins_.resize(rules_.disjoint ? count : 0);
        pick(step, edges, most, threads);
        nodes_[relation.source_type].set.add({edges.sources.end() - count, count},
                                             origins_.begin());
      }
    }
    end_hop();
  }
  for (size_t index = 0; rules_.induced && index < relations.size(); ++index) {
    induce(relations[index], edges_[index], threads);
  }
}

}  // namespace pinion::graph
