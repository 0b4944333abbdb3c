// The edges of one type, grouped by target. Nodes are numbered from 0.
//
// Each node's edges are contiguous, in order of time and then of id. The first edges are packed
// without gaps. A list that later outgrows its capacity moves to the end, with twice the capacity.
#pragma once

#include <pinion/driver.h>

#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "backend/graph/array.h"
#include "backend/graph/weight_tree.h"

namespace pinion::graph {

inline constexpr uint64_t kMaxEdges = UINT32_MAX;  // of one type
inline constexpr double kMaxWeight = 1e290;        // so that no sum overflows

struct EdgeList {
  uint64_t start : 40;
  uint64_t spare : 24;  // unused capacity after the last edge
  uint32_t count;
  uint32_t pending;  // 0, except during an Addition
};

// Stored together, so that reading an edge takes one memory access.
struct Link {
  uint32_t source;
  uint32_t id;
};

struct Adjacency {
  std::array<Memory*, 4> parts() {
    return {&lists.memory(), &links.memory(), &times.memory(), &weights.memory()};
  }

  bool timed = false;
  bool weighted = false;
  uint64_t edges = 0;       // ids assigned. An edge of weight 0 gets an id, but is not stored
  Array<EdgeList> lists{};  // by node; nodes past the end have no edges
  Array<Link> links{};
  Array<int64_t> times{};  // these two are parallel to `links`, or empty
  Array<Weight> weights{};
};

// The spans have equal lengths, but `times` and `weights` are empty if the adjacency has none.
struct NewEdges {
  std::span<const uint32_t> sources;
  std::span<const uint32_t> targets;  // less than `nodes`
  std::span<const int64_t> times;
  std::span<const double> weights;  // from 0 to kMaxWeight
  uint64_t nodes;
  std::function<void()> free_ends{};  // may be called once the sources and targets have been read
};

// The constructor does all that can fail. Without commit(), no edge has changed.
class Addition {
 public:
  Addition(Adjacency& graph, const NewEdges& edges, const PinionThreads& threads);
  Addition(const Addition&) = delete;
  Addition& operator=(const Addition&) = delete;
  ~Addition() { forget_counts(); }

  void commit() noexcept;

 private:
  struct Entry {
    int64_t time;
    Link link;
    double weight;
  };

  // The target nodes that one thread updates.
  struct Share {
    Array<uint32_t> touched;
    uint64_t count = 0;         // entries used in `touched`
    uint64_t new_capacity = 0;  // needed by lists that move; after reserve(), its offset
    uint64_t longest = 0;       // length of the longest touched list
    Array<Entry> unsorted;
  };

  template <class Visit>
  void for_edges_of(uint64_t share, const Visit& visit) const;
  template <class Work>
  void for_shares(const Work& work);
  [[nodiscard]] uint64_t spare_for(uint64_t count) const;
  void count(uint64_t share);
  void reserve();
  void grow_lists(Share& share);
  void place(uint64_t share);
  void finish(const Share& share, EdgeList& list);
  void forget_counts();

  Adjacency& graph_;
  NewEdges edges_;
  PinionThreads threads_;
  std::optional<Adjacency> packed_;  // replaces an empty graph
  std::vector<Share> shares_;
  uint64_t end_ = 0;  // size of `links` once these edges are added
};

}  // namespace pinion::graph
