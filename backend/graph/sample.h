// Samples the neighbourhoods of seed nodes, hop by hop, along edges of several types.
#pragma once

#include <pinion/driver.h>

#include <cstdint>
#include <span>
#include <vector>

#include "backend/graph/adjacency.h"
#include "backend/graph/array.h"
#include "backend/graph/exclusions.h"
#include "backend/graph/node_set.h"

namespace pinion::graph {

inline constexpr uint64_t kMaxSampled = INT32_MAX;  // seeds and edges together

struct Rules {
  bool replace = false;
  bool disjoint = false;  // needed if any edges have times
  bool last = false;      // of timed edges, only the latest are candidates
  bool induced = false;   // the result has all edges between its nodes, and no counts of edges
};

struct Relation {
  const Adjacency* edges;
  uint64_t source_type;
  uint64_t target_type;
  std::span<const int64_t> fanouts;  // for each hop; -1 takes all
  uint64_t seed;
  std::span<const int64_t> limits;    // for timed edges: each seed's latest allowed time, if any
  std::span<const int64_t> floors{};  // with a window: each seed's latest time that is too early
  Exclusions excluded{};
};

// The result depends on the arguments alone, and not on the threads. One object may serve for many
// samples, and then reuses its memory.
class Sample {
 public:
  struct Nodes {
    NodeSet set;
    std::vector<int64_t> counts;  // the seeds, and the new nodes of each hop
  };

  struct Edges {
    Array<uint32_t> sources;  // positions among the nodes of their type
    Array<uint32_t> targets;
    Array<uint32_t> ids;
    std::vector<int64_t> counts;
  };

  // `known` is the number of nodes of each type.
  void start(std::span<const uint64_t> known, const Rules& rules);
  // A negative node has no edges. The seeds of all types are numbered in the order of these calls.
  void add_seeds(uint64_t type, std::span<const int64_t> nodes);
  // This and add_seeds() throw std::length_error beyond kMaxSampled.
  void run(std::span<const Relation> relations, uint64_t hops, const PinionThreads& threads);

  [[nodiscard]] const Nodes& nodes(uint64_t type) const { return nodes_[type]; }
  [[nodiscard]] const Edges& edges(uint64_t relation) const { return edges_[relation]; }

 private:
  // One node's candidate edges, and the output offset of the edges sampled from them.
  struct Range {
    uint64_t start;    // of the node's list
    uint32_t skipped;  // edges of the list that come before the range
    uint32_t degree;
    uint32_t offset;
  };

  // One hop along one type of edges, from the targets at positions `begin` to `end`.
  struct Step {
    const Relation& relation;
    int64_t fanout;
    uint64_t seed;
    uint64_t begin;
    uint64_t end;
  };

  void spend(uint64_t count);
  void find_ranges(const Step& step, const PinionThreads& threads);
  uint64_t narrow_to_times(const Step& step, uint64_t begin, uint64_t end);
  void assign_offsets(const Step& step);
  bool pick(const Step& step, const Edges& edges, const PinionThreads& threads);
  void close_gaps(Edges& edges, uint64_t start);
  void induce(const Relation& relation, Edges& edges, const PinionThreads& threads);

  Rules rules_;
  uint64_t spent_ = 0;
  std::vector<Nodes> nodes_;
  std::vector<Edges> edges_;
  Array<Range> ranges_;      // of the current step, plus an end sentinel
  Array<uint32_t> origins_;  // of the current step's edges
};

}  // namespace pinion::graph
