#include <ATen/ops/full.h>
#include <pinion/neighbor_sampler.h>

#include <algorithm>

#include "backend/graph/choice.h"
#include "ops/graph/graph.h"

namespace pinion {
namespace {

using graph::Graph;

hash::Column column_on_cpu(const Keys& keys) {
  return hash::column_of(Keys(keys.items.detach(), keys.text).to(at::kCPU),
                         keys.text ? hash::kStrKind : hash::kNumberKind);
}

Graph::MaybeColumn maybe_column(const std::optional<at::Tensor>& values) {
  return values ? std::optional(column_on_cpu(*values)) : std::nullopt;
}

Graph::MaybeColumn window_of(const SamplerOptions& options) {
  const std::optional<at::Scalar>& window = options.time_window;
  return window ? maybe_column(at::full({1}, *window, window->type())) : std::nullopt;
}

Graph::Edges columns_of(size_t type, const Edges& edges) {
  return {type, column_on_cpu(edges.sources), column_on_cpu(edges.targets),
          maybe_column(edges.weight), maybe_column(edges.time)};
}

std::string name_of(const EdgeType& type) {
  const auto& [source, relation, target] = type;
  return c10::str("('", source, "', '", relation, "', '", target, "')");
}

size_t index_of(const std::vector<EdgeType>& types, const EdgeType& type) {
  const auto found = std::ranges::find(types, type);
  TORCH_CHECK_VALUE(found != types.end(), "the graph has no edge type ", name_of(type));
  return found - types.begin();
}

}  // namespace

NeighborSampler::NeighborSampler(const std::vector<Edges>& edges, const SamplerOptions& options)
    : options_(options) {
  const auto node_type = [&](const std::string& name) {
    const size_t index = std::ranges::find(node_types_, name) - node_types_.begin();
    node_types_.resize(std::max(node_types_.size(), index + 1), name);
    return index;
  };
  std::vector<Graph::EdgeType> types;
  std::vector<Graph::Edges> columns;
  for (const Edges& each : edges) {
    TORCH_CHECK_VALUE(std::ranges::count(edge_types_, each.type) == 0, "the edge type ",
                      name_of(each.type), " is given twice; use add_edges() for more of its edges");
    const auto& [source, relation, target] = each.type;
    types.push_back({.suffix = each.type == EdgeType() ? "" : " of " + name_of(each.type),
                     .source = node_type(source),
                     .target = node_type(target),
                     .weighted = each.weight.has_value(),
                     .timed = each.time.has_value()});
    columns.push_back(columns_of(edge_types_.size(), each));
    edge_types_.push_back(each.type);
    options_.num_neighbors_by_type.emplace(each.type, options.num_neighbors);
  }
  for (const auto& [type, fanouts] : options.num_neighbors_by_type) {
    index_of(edge_types_, type);
  }
  TORCH_CHECK_VALUE(std::ranges::any_of(types, &Graph::EdgeType::timed) ||
                        !(options.strictly_before || options.time_window),
                    "strictly_before and time_window need edges with times");
  if (const Graph::MaybeColumn window = window_of(options)) {
    graph::check_window(*window);
  }
  core_ = Graph::create(node_types_.size(), types);
  core_->add(columns);
}

void NeighborSampler::add_edges(const Edges& edges) {
  core_->add({columns_of(index_of(edge_types_, edges.type), edges)});
}

Subgraph NeighborSampler::sample(const Keys& seeds, uint64_t seed, const std::string& node_type,
                                 const std::optional<at::Tensor>& time) const {
  const auto type = std::ranges::find(node_types_, node_type);
  TORCH_CHECK_VALUE(type != node_types_.end(), "the graph has no node type '", node_type, "'");
  std::vector<Graph::Counts> fanouts;
  std::vector<uint64_t> draws;
  graph::Draws source(seed, 0);
  for (const EdgeType& each : edge_types_) {
    fanouts.push_back(options_.num_neighbors_by_type.at(each));
    draws.push_back(source.bits());
  }
  const auto [nodes, edges] = core_->sample(
      {{static_cast<size_t>(type - node_types_.begin()), column_on_cpu(seeds), maybe_column(time)}},
      fanouts, draws,
      {.rules = {.replace = options_.replace, .disjoint = options_.disjoint, .last = options_.last},
       .strictly_before = options_.strictly_before,
       .time_window = window_of(options_)});

  Subgraph result;
  for (size_t i = 0; i < nodes.size(); ++i) {
    const auto& [found, batch, counts] = nodes[i];
    result.nodes.emplace(node_types_[i], Subgraph::Nodes{found.keys, batch, counts});
  }
  for (size_t i = 0; i < edges.size(); ++i) {
    result.edges.emplace(edge_types_[i], edges[i]);
  }
  return result;
}

}  // namespace pinion
