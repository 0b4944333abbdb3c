// The core of a neighbour sampler: a graph whose nodes are keys. Types are numbered from 0.
#pragma once

#include <ATen/core/Tensor.h>
#include <pinion/keys.h>

#include <cstdint>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "backend/graph/adjacency.h"
#include "backend/graph/sample.h"
#include "backend/runtime/use_lock.h"
#include "ops/graph/timestamp_encoding.h"
#include "ops/hash/columns.h"
#include "ops/hash/map.h"

namespace pinion::graph {

// Any member may be called from any thread, and beside a fork. Samples run side by side, and see
// all of an addition or none. An addition that throws has changed nothing. Columns are on the CPU.
class Graph {
 public:
  using MaybeColumn = std::optional<hash::Column>;
  using MaybeTensor = std::optional<at::Tensor>;
  using Counts = std::vector<int64_t>;

  // A name for messages, which may be empty; the types of the sources and targets; and whether the
  // edges have weights, and times.
  using EdgeType = std::tuple<std::string, size_t, size_t, bool, bool>;
  // The type, sources, targets, weights and times.
  using Edges = std::tuple<size_t, hash::Column, hash::Column, MaybeColumn, MaybeColumn>;
  // The type, keys and times.
  using Seeds = std::tuple<size_t, hash::Column, MaybeColumn>;
  // Keys and their kind.
  using Nodes = std::tuple<Keys, std::string>;
  // The nodes, the seed of each in a disjoint sample, and the count of each hop.
  using SampledNodes = std::tuple<Nodes, MaybeTensor, Counts>;
  // The positions of both ends, the ids, and the count of each hop.
  using SampledEdges = std::tuple<at::Tensor, at::Tensor, Counts>;
  using Sampled = std::tuple<std::vector<SampledNodes>, std::vector<SampledEdges>>;
  // In order of id: the positions of both ends among the nodes, as uint32; weights; times and their
  // kind. An edge of weight 0 has arbitrary ends and an arbitrary time.
  using ListedEdges = std::tuple<at::Tensor, MaybeTensor, MaybeTensor, std::string>;
  using Listed = std::tuple<std::vector<Nodes>, std::vector<ListedEdges>>;
  // All the state, for another process of this build.
  using SentEdges = std::tuple<uint64_t, hash::KeyType, std::vector<at::Tensor>>;
  using Sent =
      std::tuple<std::vector<hash::TypedTable>, std::vector<EdgeType>, std::vector<SentEdges>>;

  static std::shared_ptr<Graph> create(size_t node_types, std::vector<EdgeType> edge_types);

  // A type occurs at most once, here and among the seeds.
  void add(const std::vector<Edges>& edges);
  // Each edge type has a fan-out for each hop, and a seed for its draws. Times imply `disjoint`.
  Sampled sample(const std::vector<Seeds>& seeds, const std::vector<Counts>& fanouts,
                 const std::vector<uint64_t>& draws, Rules rules);

  Nodes nodes(size_t type);
  Listed list();

  // Moves the graph to shared memory. Whichever process adds edges later copies it first.
  Sent send(const hash::Map::Share& share);
  static std::shared_ptr<Graph> receive(const Sent& sent);

 private:
  class Workspace;

  Graph() = default;
  void check(const Edges& edges) const;
  void borrow(const Sent& sent);

  std::vector<EdgeType> types_;
  std::shared_ptr<void> recycling_;
  std::list<Sample> idle_;  // fork_safe_mutex() guards it

  std::shared_ptr<UseLock> lock_ = std::make_shared<UseLock>();  // guards the members below
  std::vector<hash::TypedTable> nodes_;
  std::vector<Adjacency> edges_;
  std::vector<TimestampEncoding> encodings_;
  std::optional<Sent> sent_;  // while nothing has changed since
};

}  // namespace pinion::graph
