// The core of a neighbour sampler: a graph whose nodes are keys. Types are numbered from 0.
#pragma once

#include <ATen/core/Tensor.h>
#include <pinion/keys.h>
#include <pinion/neighbor_sampler.h>

#include <cstdint>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "backend/graph/adjacency.h"
#include "backend/graph/sample.h"
#include "backend/runtime/internal_api.h"
#include "backend/runtime/use_lock.h"
#include "ops/graph/timestamp_encoding.h"
#include "ops/hash/columns.h"
#include "ops/hash/map.h"

namespace pinion::graph {

// Any member may be called from any thread, even during a fork. Samples run concurrently, and see
// all of an add() or none. An add() that throws has changed nothing. Columns are on the CPU.
class Graph {
 public:
  using MaybeColumn = std::optional<hash::Column>;
  using MaybeTensor = std::optional<at::Tensor>;
  using Counts = std::vector<int64_t>;

  struct EdgeType {
    std::string suffix;  // names the type in messages, as in "edge_index" + suffix; may be empty
    size_t source = 0;   // `source` and `target` are node types
    size_t target = 0;
    bool weighted = false;
    bool timed = false;
  };
  struct Edges {
    size_t type = 0;
    hash::Column sources;
    hash::Column targets;
    MaybeColumn weights;
    MaybeColumn times;
  };
  struct Seeds {
    size_t type = 0;
    hash::Column ids;
    MaybeColumn times;
  };
  // No edge of this type is sampled from one of the sources to the target at the same position.
  struct Excluded {
    size_t type = 0;
    hash::Column sources;
    hash::Column targets;
  };
  struct Options {
    Rules rules;
    bool strictly_before = false;
    MaybeColumn time_window{};  // one number or duration
    std::vector<Excluded> excluded{};
  };
  struct Nodes {
    Keys keys;
    std::string kind;
  };

  struct SampledNodes {
    Nodes nodes;
    MaybeTensor batch;  // each node's seed, in a disjoint sample
    Counts counts;      // for each hop
  };
  using SampledEdges = Subgraph::Edges;
  struct Sampled {
    std::vector<SampledNodes> nodes;
    std::vector<SampledEdges> edges;
  };

  // In order of id. An edge of weight 0 has arbitrary ends and an arbitrary time.
  struct ListedEdges {
    at::Tensor ends;  // positions among the nodes, as uint32
    MaybeTensor weights;
    MaybeTensor times;
    std::string time_kind;
  };
  struct Listed {
    std::vector<Nodes> nodes;
    std::vector<ListedEdges> edges;
  };

  struct SentEdges {
    uint64_t count = 0;
    hash::KeyType time_type;
    std::vector<at::Tensor> parts;  // the bytes of Adjacency::parts()
  };
  // All the state, for another process of this build.
  struct Sent {
    std::vector<hash::TypedTable> nodes;
    std::vector<EdgeType> types;
    std::vector<SentEdges> edges;
  };

  PINION_INTERNAL static std::shared_ptr<Graph> create(size_t node_types,
                                                       std::vector<EdgeType> edge_types);

  // Each edge type may occur at most once here, and each node type once in sample()'s `seeds`.
  PINION_INTERNAL void add(const std::vector<Edges>& edges);
  // Each edge type has a fan-out per hop, and a random seed in `draws`. Times imply `disjoint`.
  PINION_INTERNAL Sampled sample(const std::vector<Seeds>& seeds,
                                 const std::vector<Counts>& fanouts,
                                 const std::vector<uint64_t>& draws, const Options& options);

  PINION_INTERNAL Nodes nodes(size_t type);
  PINION_INTERNAL Listed list();

  // Moves the graph to shared memory. Whichever process adds edges later copies it first.
  PINION_INTERNAL Sent send(const hash::Map::Share& share);
  PINION_INTERNAL static std::shared_ptr<Graph> receive(const Sent& sent);

 private:
  class Workspace;

  Graph() = default;
  void check(const Edges& edges) const;
  [[nodiscard]] Exclusions exclusions_of(size_t type, const std::vector<Excluded>& excluded) const;
  void borrow(const Sent& sent);

  std::vector<EdgeType> types_;
  std::shared_ptr<void> recycling_;
  std::list<Sample> idle_;  // fork_safe_mutex() guards it

  std::shared_ptr<UseLock> lock_ = std::make_shared<UseLock>();  // guards the members below
  std::vector<hash::TypedTable> nodes_;
  std::vector<Adjacency> edges_;
  std::vector<TimestampEncoding> encodings_;
  std::optional<Sent> sent_;  // set while the graph is unchanged in shared memory
};

}  // namespace pinion::graph
