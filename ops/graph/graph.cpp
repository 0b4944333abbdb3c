// Adding a graph's edges, listing them, and sharing them. Sampling is in sampling.cpp.
#include "ops/graph/graph.h"

#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>
#include <c10/core/InferenceMode.h>

#include <deque>
#include <mutex>

#include "backend/torch/process_state.h"
#include "backend/torch/threads.h"
#include "ops/graph/node_ids.h"
#include "ops/hash/updates.h"
#include "ops/memory/recycled.h"

namespace pinion::graph {
namespace {

at::Tensor read_weights(const hash::Column& column, const std::string& name) {
  TORCH_CHECK_TYPE(column.category.empty() || column.category == hash::kNumberKind, name,
                   " must hold numbers, not ", hash::describe_category(column.category));
  const at::Tensor given = hash::encode_keys(column, std::nullopt).first.items;
  TORCH_CHECK_TYPE(!given.is_complex(), name, " must be real");
  at::Tensor weights = given.to(at::kDouble).contiguous();
  const int64_t bad = hash::first_true(weights.lt(0).logical_or_(weights.gt(kMaxWeight)));
  TORCH_CHECK_VALUE(bad < 0, name, " must be non-negative and at most ", kMaxWeight, ", but is ",
                    weights[bad].item<double>(), " at position ", bad);
  return weights;
}

template <class T>
std::span<const T> span_of(const at::Tensor& vector) {
  return vector.defined() ? std::span(vector.const_data_ptr<T>(), vector.numel())
                          : std::span<const T>();
}

Graph::Nodes copy_of(const hash::TypedTable& nodes) {
  const Keys keys = nodes.table.keys(static_cast<int64_t>(nodes.table.header().rows));
  return {Keys(keys.items.clone(), keys.text ? std::optional(keys.text->clone()) : std::nullopt),
          nodes.kind};
}

Graph::ListedEdges list_edges(const Adjacency& edges, const TimestampEncoding& encoding) {
  const auto count = static_cast<int64_t>(edges.edges);
  const at::Tensor ends = at::zeros({2, count}, at::kUInt32);
  const at::Tensor weights = at::zeros({edges.weighted ? count : 0}, at::kDouble);
  const at::Tensor ticks = at::zeros({edges.timed ? count : 0}, at::kLong);
  auto* end = ends.mutable_data_ptr<uint32_t>();
  auto* weight = weights.mutable_data_ptr<double>();
  auto* tick = ticks.mutable_data_ptr<int64_t>();
  for (uint32_t target = 0; target < edges.lists.size(); ++target) {
    const EdgeList& list = edges.lists[target];
    for (uint64_t place = list.start; place < list.start + list.count; ++place) {
      const auto [source, id] = edges.links[place];
      end[id] = source;
      end[count + id] = target;
      if (edges.weighted) {
        weight[id] = edges.weights[place].own;
      }
      if (edges.timed) {
        tick[id] = edges.times[place];
      }
    }
  }
  return {ends, edges.weighted ? std::optional(weights) : std::nullopt,
          edges.timed ? std::optional(encoding.times_of(ticks)) : std::nullopt, encoding.type.kind};
}

at::Tensor shared_bytes(std::span<std::byte> bytes, const hash::Map::Share& share) {
  if (bytes.empty()) {
    return at::zeros({0}, at::kByte);
  }
  at::Tensor alias = at::from_blob(bytes.data(), {std::ssize(bytes)}, at::kByte);
  share(alias.storage());
  return alias;
}

}  // namespace

std::shared_ptr<Graph> Graph::create(size_t node_types, std::vector<EdgeType> edge_types) {
  watch_forks();
  std::shared_ptr<Graph> graph(new Graph);
  graph->recycling_ = keep_recycling();
  for (size_t type = 0; type < node_types; ++type) {
    graph->nodes_.push_back(no_nodes());
  }
  for (const auto& [name, source, target, weighted, timed] : edge_types) {
    TORCH_CHECK_INDEX(source < node_types && target < node_types, "there is no such node type");
    graph->edges_.push_back({.timed = timed, .weighted = weighted});
  }
  graph->encodings_.resize(edge_types.size());
  graph->types_ = std::move(edge_types);
  return graph;
}

void Graph::check(const Edges& edges) const {
  const auto& [type, sources, targets, weights, times] = edges;
  const std::string& of = types_.at(type).suffix;
  const uint64_t count = sources.shape.empty() ? 0 : sources.shape[0];
  TORCH_CHECK_VALUE(count <= kMaxEdges - edges_[type].edges, "a graph holds at most ", kMaxEdges,
                    " edges of one type");
  check_ids(sources, "the sources" + of);
  const uint64_t target_count = check_ids(targets, "the targets" + of);
  TORCH_CHECK_VALUE(target_count == count, "edge_index", of,
                    " must have columns of one length, but has ", count, " sources and ",
                    target_count, " targets");
  const auto check_values = [&](const MaybeColumn& values, bool wanted, const std::string& name) {
    TORCH_CHECK_VALUE(values.has_value() == wanted, name, wanted ? " is needed" : " cannot be used",
                      ", as the sampler was made ", wanted ? "with" : "without", " it");
    const uint64_t length = values ? check_column(*values, name) : count;
    TORCH_CHECK_VALUE(length == count, name, " must have the length of the edges, ", count,
                      ", not ", length);
  };
  check_values(weights, edges_[type].weighted, "edge_weight" + of);
  check_values(times, edges_[type].timed, "edge_time" + of);
}

void Graph::add(const std::vector<Edges>& edges) {
  const std::scoped_lock lock(*lock_);
  std::vector<hash::TypedTable> nodes = nodes_;
  for (const Edges& each : edges) {
    check(each);
    widen_for_ids(each.sources, nodes[types_[each.type].source]);
    widen_for_ids(each.targets, nodes[types_[each.type].target]);
  }
  if (sent_) {
    for (size_t type = 0; type < nodes.size(); ++type) {
      const bool is_wider = !nodes[type].table.lines().is_same(nodes_[type].table.lines());
      nodes_[type].table = nodes_[type].table.clone();
      nodes[type].table = is_wider ? nodes[type].table : nodes_[type].table;
    }
    sent_.reset();
  }

  struct Checked {
    size_t type;
    std::array<Keys, 2> keys;
    at::Tensor weights;
    at::Tensor ticks;
    std::array<Array<uint32_t>, 2> ends{};
  };
  std::vector<Checked> all;
  for (const auto& [type, sources, targets, weights, times] : edges) {
    const auto& [of, source, target, weighted, timed] = types_[type];
    all.push_back({.type = type,
                   .keys = {fitted_ids(sources, nodes[source]), fitted_ids(targets, nodes[target])},
                   .weights = weights ? read_weights(*weights, "edge_weight" + of) : at::Tensor(),
                   .ticks = times
                                ? encodings_[type].ticks_for(*times, edges_[type], "edge_time" + of)
                                : at::Tensor()});
  }

  // From here on, only allocation can fail. That may leave new nodes without edges, which does not
  // affect any sample.
  for (Checked& each : all) {
    each.ends[0] = number(each.keys[0], nodes[types_[each.type].source].table);
    each.ends[1] = number(each.keys[1], nodes[types_[each.type].target].table);
  }
  for (size_t type = 0; type < nodes.size(); ++type) {
    // Doubling may have left half of a new graph's table unused.
    const auto count = static_cast<int64_t>(nodes[type].table.header().rows);
    const bool is_new = std::ranges::all_of(edges_, [](const auto& own) { return own.edges == 0; });
    if (is_new && nodes[type].table.capacity() > count + (count / 8) + 1024) {
      hash::compact(nodes[type].table, count + (count / 16));
    }
  }
  std::deque<Addition> additions;
  for (Checked& each : all) {
    additions.emplace_back(edges_[each.type],
                           NewEdges{.sources = each.ends[0],
                                    .targets = each.ends[1],
                                    .times = span_of<int64_t>(each.ticks),
                                    .weights = span_of<double>(each.weights),
                                    .nodes = nodes[types_[each.type].target].table.header().rows,
                                    .free_ends = [&each] { each.ends = {}; }},
                           torch_threads());
  }
  nodes_.swap(nodes);
  for (Addition& addition : additions) {
    addition.commit();
  }
}

Graph::Nodes Graph::nodes(size_t type) {
  const auto guard = lock_->read_guard(false);
  return copy_of(nodes_.at(type));
}

Graph::Listed Graph::list() {
  const auto guard = lock_->read_guard(false);
  Listed listed;
  std::ranges::transform(nodes_, std::back_inserter(listed.nodes), copy_of);
  std::ranges::transform(edges_, encodings_, std::back_inserter(listed.edges), list_edges);
  return listed;
}

void Graph::borrow(const Sent& sent) {
  const auto& [nodes, types, edges] = sent;
  sent_ = sent;
  nodes_ = nodes;
  for (size_t type = 0; type < edges.size(); ++type) {
    const auto& [count, time_type, parts] = edges[type];
    edges_[type].edges = count;
    encodings_[type].type = time_type;
    auto part = parts.begin();
    for (Memory* memory : edges_[type].parts()) {
      const at::Tensor& bytes = *part++;
      memory->borrow({static_cast<std::byte*>(bytes.mutable_data_ptr()), bytes.nbytes()},
                     std::make_shared<at::Tensor>(bytes));
    }
  }
}

Graph::Sent Graph::send(const hash::Map::Share& share) {
  const std::scoped_lock lock(*lock_);
  if (sent_) {
    return *sent_;
  }
  const c10::InferenceMode normal_tensors(false);
  Sent sent;
  sent.types = types_;
  for (hash::TypedTable nodes : nodes_) {
    nodes.table = hash::shared_copy(nodes.table, share);
    sent.nodes.push_back(std::move(nodes));
  }
  for (size_t type = 0; type < edges_.size(); ++type) {
    std::vector<at::Tensor> parts;
    for (const Memory* memory : edges_[type].parts()) {
      parts.push_back(shared_bytes(memory->bytes(), share));
    }
    sent.edges.push_back({.count = edges_[type].edges,
                          .time_type = encodings_[type].type,
                          .parts = std::move(parts)});
  }
  borrow(sent);
  return sent;
}

std::shared_ptr<Graph> Graph::receive(const Sent& sent) {
  std::shared_ptr<Graph> graph = create(sent.nodes.size(), sent.types);
  graph->borrow(sent);
  return graph;
}

}  // namespace pinion::graph
