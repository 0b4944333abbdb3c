#pragma once

#include <ATen/core/Tensor.h>
#include <pinion/keys.h>

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

namespace pinion {

namespace graph {
class Graph;
}

// The source type, relation and target type. In a graph without types, all three are empty.
using EdgeType = std::tuple<std::string, std::string, std::string>;

// Vectors of one length. Times are numbers.
struct Edges {
  Keys sources;
  Keys targets;
  std::optional<at::Tensor> weight{};
  std::optional<at::Tensor> time{};
  EdgeType type{};
};

struct SamplerOptions {
  std::vector<int64_t> num_neighbors{};                              // for each hop; -1 takes all
  std::map<EdgeType, std::vector<int64_t>> num_neighbors_by_type{};  // for the types that differ
  bool replace = false;
  bool disjoint = false;                    // times imply it
  bool last = false;                        // of edges with times, take the latest
  bool strictly_before = false;             // leaves out an edge at the seed's own time
  std::optional<at::Scalar> time_window{};  // leaves out edges that are more than this much earlier
};

// The fields are those of Python's Subgraph.
struct Subgraph {
  struct Nodes {
    Keys keys;
    std::optional<at::Tensor> batch;
    std::vector<int64_t> counts;
  };
  struct Edges {
    at::Tensor edge_index;
    at::Tensor ids;
    std::vector<int64_t> counts;
  };

  std::map<std::string, Nodes> nodes;
  std::map<EdgeType, Edges> edges;
};

// Follows edges backwards from seed nodes, which are numbers or strings. Copies share one graph.
// Any member may be called from several threads at once. A call that throws changes nothing.
class PINION_API NeighborSampler {
 public:
  // Each type is given once, and may have no edges yet.
  NeighborSampler(const std::vector<Edges>& edges, const SamplerOptions& options);

  // The edges must have weights and times exactly if the constructor's edges of that type did.
  void add_edges(const Edges& edges);

  // The result depends only on the graph and the arguments, so give each call another `seed`.
  [[nodiscard]] Subgraph sample(const Keys& seeds, uint64_t seed, const std::string& node_type = "",
                                const std::optional<at::Tensor>& time = std::nullopt) const;

 private:
  std::vector<std::string> node_types_;
  std::vector<EdgeType> edge_types_;
  SamplerOptions options_;
  std::shared_ptr<graph::Graph> core_;
};

}  // namespace pinion
